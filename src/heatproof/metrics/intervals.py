"""Means with 95% confidence intervals."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit


def wilson(rate: float, count: int) -> list[float]:
    z = float(ndtri(0.975))
    centre = (rate + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * np.sqrt(rate * (1 - rate) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return [min(rate, max(0.0, centre - half)), max(rate, min(1.0, centre + half))]


def student(values: Any) -> list[float] | None:
    values = np.asarray(values, dtype=float)
    if len(values) < 2:
        return None
    half = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return [values.mean() - half, values.mean() + half]


def summarise(samples: pd.DataFrame, figures: dict[str, str]) -> dict[str, Any]:
    """The mean of each column under its figure's name, and all their intervals. Undefined values are left out."""
    means: dict[str, Any] = {}
    intervals = {}
    for figure, column in figures.items():
        values = samples[column].dropna().to_numpy(float) if column in samples else np.empty(0)
        means[figure] = values.mean() if len(values) else None
        if len(values):
            is_rate = figure.endswith(("accuracy", "rate"))
            intervals[figure] = wilson(values.mean(), len(values)) if is_rate else student(values)
    return means | {"intervals": intervals}
