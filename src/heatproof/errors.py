"""Errors that the user can mend."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")
_COUNTS = ("steps", "attack_steps", "audit_steps", "audit_images", "batch_size", "limit", "queries", "samples", "seeds")


class InputError(ValueError):
    """Bad input. The message names the cause and the mend; the command line prints it and exits with 2."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> InputError:
    names = list(choices)
    nearest = get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {listing(names, 24) or '(there are none)'}.")


def choose(kind: str, name: str, table: Mapping[str, T]) -> T:
    if not isinstance(name, str) or name not in table:
        raise unknown(kind, name, table)
    return table[name]


def listing(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        whole = name in _COUNTS
        if value is not None and not (isinstance(value, Integral if whole else Real) and 0 < value < float("inf")):
            kind = "a whole number" if whole else "a number"
            raise InputError(f"{name.replace('_', ' ').capitalize()} must be {kind} above 0, but is {value!r}.")
