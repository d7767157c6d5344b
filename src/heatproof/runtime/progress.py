"""How a long call reports its progress."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Told what is being done, and the fraction of it that is finished."""


def silent(task: str, done: float) -> None:
    """The `Progress` that shows nothing."""
