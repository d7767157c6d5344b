"""Intervals from tables of seeds × images, which say where a copy agreed with the victim."""

import math

import numpy as np

from heatproof.metrics.intervals import Interval, student, wilson


def agreement_interval(agrees: np.ndarray) -> Interval:
    """The doubt from the seeds is added to that from the images, which errs on the wide side."""
    mean, (first, last) = float(agrees.mean()), student(agrees.mean(1)) or (0, 0)
    low, high = (math.hypot(end - mean, (last - first) / 2) for end in wilson(mean, agrees.shape[1]))
    return max(0.0, mean - low), min(1.0, mean + high)


def gain_interval(first: np.ndarray, second: np.ndarray, comparisons: int = 1) -> Interval:
    """For a difference, paired by seed and by image, with Welch's degrees of freedom.

    As one of several `comparisons` its lower end is Bonferroni's, since any of them may raise an alarm. The upper end
    needs no such care, since an all-clear needs them all.
    """
    from scipy import stats

    gains = first.astype(float) - second
    means = [each for each in (gains.mean(0), gains.mean(1)) if len(each) > 1]
    variances = np.array([each.var(ddof=1) / len(each) for each in means]) + 1e-30
    freedom = variances.sum() ** 2 / sum(v**2 / (len(each) - 1) for v, each in zip(variances, means))
    halves = stats.t.isf([0.025 / comparisons, 0.025], freedom) * math.sqrt(variances.sum())
    below, above = np.maximum(halves, 3 / gains.shape[1])  # copies that never differed still leave the rule of three
    return max(-1.0, float(gains.mean() - below)), min(1.0, float(gains.mean() + above))


def clearly_beats(challenger: np.ndarray, holder: np.ndarray) -> bool:
    """By more than a standard error, on the queries that both held out. NaN marks the others."""
    lead = (challenger - holder)[~np.isnan(challenger - holder)]
    return bool(lead.sum() > math.sqrt(np.abs(lead).sum()))
