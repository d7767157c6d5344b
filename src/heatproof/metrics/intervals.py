"""95% confidence intervals.

A run that may stop at any look at its figures gives the k-th look 5%/(k(k+1)) of error. Those sum to 5%, so the
interval at which it stops is as sure as one that was planned.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]


def wilson(rate: float, count: int) -> Interval:
    return rate_interval(rate, count)


@lru_cache(maxsize=4096)
def rate_interval(rate: float, count: int, look: int | None = None) -> Interval:
    """Wilson's or, far out in the tails where a later look needs it, Clopper and Pearson's."""
    from scipy import stats  # slow to import, and `explain` needs no interval

    test = stats.binomtest(round(rate * count), count)
    low, high = test.proportion_ci(1 - _error(look), method="exact" if look else "wilson")
    return float(low), float(high)


def student(values: ArrayLike, look: int | None = None) -> Interval | None:
    from scipy import stats

    values = np.asarray(values, dtype=float)
    if len(values) < 2:
        return None
    half = stats.t.isf(_error(look) / 2, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


def _error(look: int | None) -> float:
    return 0.05 / (look * (look + 1)) if look else 0.05
