"""95% confidence intervals."""

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]


def wilson(rate: float, count: int) -> Interval:
    from scipy import stats  # slow to import, and `explain` needs no interval

    low, high = stats.binomtest(round(rate * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


def student(values: ArrayLike) -> Interval | None:
    from scipy import stats

    values = np.asarray(values, dtype=float)
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return float(values.mean() - half), float(values.mean() + half)
