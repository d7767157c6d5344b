"""Keeps glibc from handing each pass's memory back to the system, only to fault it in again for the next."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEEPING = {M_MMAP_THRESHOLD: 2**28, M_TRIM_THRESHOLD: 2**30}
USUAL = {M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**26}
"""Where glibc's own rising thresholds end up under PyTorch. They cannot be read, nor set rising again."""

_tunable = platform.libc_ver()[0] == "glibc" and not any(
    name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ
)
_holders: list[None] = []


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Until the last of any nested or concurrent calls ends. A user's own tuning is left alone."""
    _holders.append(None)
    _tune(KEEPING)
    try:
        yield
    finally:
        _holders.pop()
        if not _holders:
            _tune(USUAL)


def _tune(thresholds: dict[int, int]) -> None:
    if _tunable:
        for setting in [*USUAL.items(), *thresholds.items()]:  # before 2.35, glibc refuses more than the usual
            ctypes.CDLL(None).mallopt(*setting)
