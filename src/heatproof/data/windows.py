"""Intensity windows: which stored values of a scan become black and white."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from heatproof.data.pixels import ROUNDING_SLACK
from heatproof.errors import InputError

GIVEN = "as given"
BIT_DEPTH = "the range of the bit depth"
OWN_RANGE = "each image's lowest and highest value"
FITTED = "the smallest usual range that holds the values"


@dataclass(frozen=True)
class Window:
    low: float
    high: float
    origin: str

    def apply(self, values: np.ndarray) -> np.ndarray:
        return ((values.astype(np.float32) - self.low) / (self.high - self.low or 1)).clip(0, 1)

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"


def given_window(bounds: Sequence[float] | None) -> Window | None:
    if bounds is None:
        return None
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = 0
    if not -np.inf < low < high < np.inf:
        raise InputError(f"The window must be a low and a higher value, such as -1000,400, but is {bounds!r}.")
    return Window(low, high, GIVEN)


def own_range(values: np.ndarray) -> Window:
    return Window(float(values.min()), float(values.max()), OWN_RANGE)


def usual_window(values: np.ndarray, bits: int) -> Window:
    """For a file that states none. Wide types mostly hold 8-bit or 16-bit values, and never fill their own range."""
    if bits <= 16 and values.dtype.kind in "bu":
        return Window(0, 2**bits - 1, BIT_DEPTH)
    own = own_range(values)
    if bits <= 16 and values.dtype.kind == "i":
        return own
    if values.dtype.kind == "f":
        if own.low >= -ROUNDING_SLACK and own.high <= 1 + ROUNDING_SLACK:
            return Window(0, 1, FITTED)
        if (values != values.round()).any():
            raise ValueError(f"its floats run from {own}, not 0 to 1. Say which are black and white with --window.")
    return next((Window(0, top, FITTED) for top in (255, 65535) if own.low >= 0 and own.high <= top), own)


def describe_windows(windows: Iterable[Window]) -> str:
    by_origin = defaultdict(set)
    for window in windows:
        by_origin[window.origin].add(window)
    parts = []
    for origin, found in sorted(by_origin.items()):
        span = Window(min(window.low for window in found), max(window.high for window in found), origin)
        parts.append(f"{span} ({origin})" if len(found) == 1 else f"differs by image, within {span} ({origin})")
    return "; ".join(parts)
