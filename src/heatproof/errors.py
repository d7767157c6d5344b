"""Errors that the user can mend, and the checks of names and numbers that raise them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """Bad input. The message names the cause and the mend; the command line prints it and exits with 2."""


class GateClosed(Exception):
    """A run did not rule out a --fail-if condition. This alone gives the command status 1."""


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


def require_counts(**values: int | None) -> None:
    """None stands for a default, and passes."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and value > 0):
            raise InputError(f"{name.capitalize()} must be a whole number above 0, but is {value!r}.")


def read_number(text: str) -> float:
    above, slash, below = text.partition("/")
    try:
        return float(above) / float(below if slash else 1)
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"Cannot read {text!r}. Write a number such as 0.03 or 8/255.") from error
