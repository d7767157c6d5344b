"""The one rule of validity, for verdicts and gates alike.

A run rules a condition out only if the figure was attacked in full, no check that bears on it failed, and its whole
interval is on the safe side.
"""

import math
import operator
from dataclasses import dataclass

from heatproof.metrics.intervals import Interval, wilson

COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
MOST_ADVISED, MOST_GROWTH = 10**6, 100
"""Past these, in all and as a factor, more of the same is no advice."""
NO_SAMPLE_DECIDES = "The measured value is past that bound, or too near it for a larger run to clear it."


@dataclass(frozen=True)
class Estimate:
    """A figure, with all that is needed to say what it shows."""

    value: float | None
    interval: Interval | None
    sizes: dict[str, int]
    """What the interval narrows with, as in {"images": 40}."""
    doubts: tuple[str, ...] = ()
    """Why a good value would mean nothing: attacks that were not made, and checks that failed."""
    is_rate: bool = False
    most_growth: float = MOST_GROWTH

    def shows(self, comparison: str, bound: float) -> bool | None:
        """Whether the figure compares so with `bound`, or None where the run cannot tell.

        Attacks can only understate a weakness, so doubts do not take back one that they found.
        """
        ends = [COMPARISONS[comparison](end, bound) for end in self.interval or ()]
        if ends and all(ends):
            return True
        return False if ends and not any(ends) and not self.doubts else None

    def what_would_decide(self, comparison: str, bound: float, with_interval: bool = True) -> list[str]:
        """Sentences on why the run cannot rule the comparison out."""
        if self.value is None:
            return ["It is undefined in this run.", *self.doubts]
        if not self.interval:
            return [f"It has no interval. Use more {' and '.join(self.sizes)}.", *self.doubts]
        if not any(COMPARISONS[comparison](end, bound) for end in self.interval):
            return list(self.doubts)
        factor = self._growth_needed(comparison, bound)
        sizes = " and ".join(f"{math.ceil(size * (factor or 1) - 1e-9):,} {unit}" for unit, size in self.sizes.items())
        advice = f"About {sizes} with the same result would decide." if factor else NO_SAMPLE_DECIDES
        interval = f"Its 95% interval is {self.interval[0]:.3g} to {self.interval[1]:.3g}. " * with_interval
        return [interval + advice, *self.doubts]

    def _growth_needed(self, comparison: str, bound: float) -> float | None:
        assert self.value is not None and self.interval
        count, holds = max(self.sizes.values()), COMPARISONS[comparison]
        if holds(self.value, bound) or self.value == bound:
            return None
        if not self.is_rate:
            factor = ((self.interval[">" in comparison] - self.value) / (bound - self.value)) ** 2
            return factor if factor < min(MOST_GROWTH, self.most_growth) and factor * count < MOST_ADVISED else None
        needed = count + 1
        while needed < MOST_ADVISED and any(holds(end, bound) for end in wilson(self.value, needed)):
            needed += 1 + needed // 100
        return needed / count if needed < MOST_ADVISED else None
