"""Agreement by budget: the strongest copy at each, its controls, and as many seeds as it takes to decide."""

from dataclasses import dataclass, replace

import numpy as np

from heatproof.extraction.copies import Copy
from heatproof.extraction.statistics import agreement_interval, clearly_beats, gain_interval
from heatproof.extraction.trials import CONTROLS, Arm, Trial, Trials
from heatproof.results.leak import Gain
from heatproof.settings.leak import LeakSettings

MOST_TRAINING = 2
"""By default, a copy from nothing may spend on one budget this many times what its first seeds cost at the full one."""


@dataclass(frozen=True)
class Point:
    """One copy at one budget, over several seeds."""

    trials: Trials
    method: str
    copy: Copy
    queries: int
    seeds: range

    def runs(self, maps: Arm = "real", setting: str | None = None) -> list[Trial]:
        return [Trial(self.method, self.copy, self.queries, seed, maps, setting) for seed in self.seeds]

    def agrees(self, maps: Arm = "real", setting: str | None = None) -> np.ndarray:
        return np.array([self.trials.agrees(trial) for trial in self.runs(maps, setting)])

    def held_out(self, maps: Arm = "real", setting: str | None = None) -> np.ndarray:
        return np.array([self.trials.fitted(trial).held_out.numpy() for trial in self.runs(maps, setting)])

    def with_seeds(self, count: int) -> "Point":
        return replace(self, seeds=range(self.seeds.start, self.seeds.start + count))

    def rivals(self) -> list["Point"]:
        full = self.queries == self.trials.queries
        return [replace(self, copy=copy) for copy in self.trials.copies(self.method) if full or not copy.challenger]

    def strongest(self, maps: Arm = "real", setting: str | None = None) -> "Point":
        """By the adversary's own held-out queries, and never by the test set."""
        best, *others = self.rivals()
        for other in others:
            if other.copy.challenger and (maps, setting) != ("real", None) and other.copy != self.copy:
                continue  # it lost its one trial
            count = 1 if other.copy.challenger else len(self.seeds)
            if clearly_beats(*(each.with_seeds(count).held_out(maps, setting) for each in (other, best))):
                best = other
        return best

    def without_maps(self) -> "Point":
        """This copy stays on a tie, so that the luck of choosing twice is not taken for a gain from the maps."""
        best = self.strongest("none")
        if best == self or self.copy.challenger:
            return best
        lead = self.held_out("none") - best.held_out("none")
        return self if not np.isnan(lead).all() and np.nansum(lead) >= 0 else best

    def agrees_without_maps(self) -> np.ndarray:
        """Few queries can mislead a thief's choice, which must not make withholding the maps look safer than it is."""
        return max(self.agrees("none"), self.without_maps().agrees("none"), key=np.mean)

    def gain(self, maps: Arm = "real", setting: str | None = None, comparisons: int = 1) -> Gain:
        """Over the better of this copy's own controls."""
        real, controls = self.agrees(maps, setting), {arm: self.agrees(arm) for arm in CONTROLS}
        arm, control = max(controls.items(), key=lambda each: each[1].mean())
        return Gain(
            method=self.method,
            copy_name=self.copy.name,
            queries=self.queries,
            seeds=len(self.seeds),
            gain=(real.astype(float) - control).mean(),
            interval=gain_interval(real, control, comparisons),
            agreement=real.mean(),
            control=arm,
            control_agreement=control.mean(),
            queries_saved=None,
            intervals={"agreement": agreement_interval(real), "control_agreement": agreement_interval(control)},
        )


def largest_gain(points: list[Point], maps: Arm = "real") -> Gain:
    """The figures where the gain is surest, or else largest, with an interval for the largest gain of the curve."""
    gains = [point.gain(maps, comparisons=len(points)) for point in points]
    low, high = (max(each["interval"][end] for each in gains) for end in (0, 1))
    shown = [each for each in gains if each["interval"][0] > 0] or gains
    return max(shown, key=lambda each: each["gain"]).model_copy(update={"interval": (low, high)})


def until_decided(points: list[Point], settings: LeakSettings, maps: Arm = "real") -> list[Point]:
    """Double the seeds of each undecided budget, until one shows a gain, all rule out one that matters, or none may."""

    def grown(point: Point) -> Point:
        if maps == "real" and point.gain()["interval"][1] <= settings.min_gain:
            return point
        limit = settings.seed_limit
        if point.copy.trained and not settings.max_seeds:
            share = 1 if point.copy.challenger else MOST_TRAINING
            limit = min(limit, share * settings.seeds * point.trials.queries // point.queries)
        return point.with_seeds(min(2 * len(point.seeds), limit))

    while largest_gain(points, maps)["interval"][0] <= 0 and (more := list(map(grown, points))) != points:
        points = more
    return points
