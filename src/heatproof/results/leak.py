"""The results of a leak run, and what each figure in them can show."""

import math
from collections.abc import Iterable

from heatproof.metrics.intervals import Interval
from heatproof.results.record import Figures, Part, Results
from heatproof.results.validity import Estimate
from heatproof.settings.leak import MOST_SEEDS

STRONGEST = "joint"
POSITIVE_CONTROL, BACKBONE = "positive-control", "backbone"
"""The names of two checks."""
_CONTROLS = ("shuffled_agreement", "no_map_agreement")
OF_THE_BEST_COPY = {"agreement": ("agreement", *_CONTROLS), "control_agreement": _CONTROLS}
"""What a gate on each of these figures judges. A thief who is served maps is free to ignore them."""


class LeakTested(Part):
    """What was tested, and how."""

    served: str
    queries: int
    evaluation_images: int
    seeds: int
    min_gain: float = 0.02


class MethodFigures(Figures):
    agreement: float
    queries: int
    seeds: int
    curve: list[Figures]
    """The agreement with and without maps, by `queries`."""
    pretraining: list[Figures]
    """The agreement by `epochs` of pretraining."""


class Gain(Figures):
    """The agreement with real maps, less that of the better control. All are None if no maps were used."""

    method: str | None = None
    copy_name: str | None = None
    queries: int | None = None
    seeds: int | None = None
    gain: float | None = None
    interval: Interval | tuple[None, None] = (None, None)
    agreement: float | None = None
    control: str | None = None
    control_agreement: float | None = None
    queries_saved: int | None = None


class Served(Gain):
    """One way of serving the maps: what it gives away, and what it is still good for."""

    setting: str
    queries: int
    gain: float
    reduction_interval: Interval
    closeness: float
    faithfulness: float | None


class Planted(Gain):
    """The positive control: the gain from the maps of a copy that is known to be better."""

    size: float
    """By how much that copy's agreement exceeds the control's."""
    found: bool


class Price(Part):
    """The queries that buy a copy of some agreement. None where no budget that was tried does."""

    agreement: float
    with_maps: int | None
    without_maps: int | None
    rate_limit: int
    """The most queries, of the budgets tried, that were shown to buy less. 0 where even the fewest were not."""
    rate_limit_without_maps: int


class LeakResults(Results):
    settings: LeakTested
    methods: dict[str, MethodFigures]
    leak: Gain
    """At the budget where the maps give most."""
    positive_control: Planted | None = None
    """Run only where an all-clear depends on it."""
    prices: list[Price] = []
    copies: dict[str, Figures] = {}
    """Each copy that `joint` tried at the full budget."""
    serving: list[Served]
    """The raw map, then each setting."""
    recommendation: str | None
    pca: dict[str, list[list[float]]]

    def estimate(self, path: str) -> Estimate:
        """The figure at a path such as `leak.gain` or `methods.joint.agreement`."""
        part, *names = path.split(".")
        figures = self.leak if part == "leak" else self.methods[names[0]]
        seeds = figures["seeds"] or self.settings.seeds
        doubts = [
            f"The {check.name} check failed." for check in self.failed_checks if part in (check.bears_on or [part])
        ]
        if self.settings.seeds == 1:
            doubts.append("One seed says nothing of how much copies vary. Use --seeds 3 or more.")
        elif seeds == 1:
            doubts.append(f"Only one method is repeated over the seeds. Give {names[0]} alone as --methods.")
        if part == "leak" and self.leak.method not in (STRONGEST, None):
            doubts.append(f"Add {STRONGEST} to --methods, since a weaker copy may understate the leak.")
        value, interval = figures[names[-1]], figures.intervals.get(names[-1])
        if path == "leak.gain" and self.leak.interval[0] is not None:
            interval = self.leak.interval
        elif part == "leak" and self.leak.method and names[-1] in OF_THE_BEST_COPY:
            value, interval = self._highest(OF_THE_BEST_COPY[names[-1]])
        sizes = {"seeds": seeds, "evaluation images": self.settings.evaluation_images}
        return Estimate(value, interval, sizes, tuple(doubts), most_growth=MOST_SEEDS / seeds)

    def _highest(self, names: Iterable[str]) -> tuple[float, Interval | None]:
        """Over the whole curve. The budget where the maps give most is often a small one, with a poor copy."""
        curve = self.methods[str(self.leak.method)].curve
        found = [
            (point[name], point.intervals.get(name)) for point in curve for name in names if point[name] is not None
        ]
        ends = [interval for _, interval in found if interval]
        interval = (max(low for low, _ in ends), max(high for _, high in ends)) if ends else None
        return max(value for value, _ in found), interval


def figure_ranges(methods: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Where results.json will have a figure, the leak's first."""
    shares = ["leak.agreement", "leak.control_agreement", *(f"methods.{name}.agreement" for name in methods)]
    return {"leak.gain": (-1, 1), "leak.queries_saved": (0, math.inf)} | dict.fromkeys(shares, (0, 1))
