"""Which trials a leak run needs, and the figures that they give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from heatproof.extraction.methods import METHODS, PRETRAINED
from heatproof.extraction.trials import Arm, Outcome, Trial
from heatproof.metrics.intervals import student

ARMS: tuple[Arm, ...] = ("real", "shuffled", "none")
Outcomes = Mapping[Trial, Outcome]


@dataclass(frozen=True)
class Design:
    methods: Sequence[str]
    queries: int
    seeds: Sequence[int]
    budgets: Sequence[int]
    """Smaller budgets, for the curves."""
    settings: Sequence[str]
    pretrain_epochs: Sequence[float]
    """Further values, for a sweep."""
    has_maps: bool

    @property
    def lead(self) -> str | None:
        """The method that the leak is measured with: the last in the table, so `joint` if it is there."""
        using = [name for name in METHODS if name in self.methods and METHODS[name].uses_maps]
        return using[-1] if using and self.has_maps else None

    @property
    def serving_budget(self) -> int:
        """Settings are compared at the smallest budget, where maps give most and training costs least."""
        return min(self.queries, *self.budgets) if self.budgets else self.queries

    def repeats(self, method: str, queries: int, maps: Arm = "real", setting: str | None = None) -> list[Trial]:
        compared = queries == self.queries or (bool(self.settings) and queries == self.serving_budget)
        seeds = self.seeds if method == self.lead and compared else self.seeds[:1]
        return [Trial(method, queries, seed, maps, setting) for seed in seeds]

    def arms(self, method: str, queries: int) -> Sequence[Arm]:
        if method == self.lead:
            whole = queries == self.queries or (self.settings and queries == self.serving_budget)
            return ARMS if whole else ("real", "none")
        return ARMS[:2] if self.has_maps and METHODS[method].uses_maps and queries == self.queries else ARMS[:1]

    def sweep(self, method: str) -> list[Trial]:
        chosen = self.pretrain_epochs if method in PRETRAINED else ()
        return [Trial(method, self.queries, self.seeds[0], pretrain_epochs=epochs) for epochs in chosen]

    def trials(self) -> list[Trial]:
        budgets = [self.queries, *self.budgets]
        main = [t for q in budgets for m in self.methods for arm in self.arms(m, q) for t in self.repeats(m, q, arm)]
        served = [t for s in self.settings for t in self.repeats(str(self.lead), self.serving_budget, "real", s)]
        return main + served + [trial for method in self.methods for trial in self.sweep(method)]


def agreement(outcomes: Outcomes, trials: list[Trial]) -> float:
    return float(np.mean([outcomes[trial].agrees for trial in trials]))


def method_figures(design: Design, outcomes: Outcomes, method: str) -> dict[str, Any]:
    def at(queries: int, arm: Arm) -> float | None:
        return (
            agreement(outcomes, design.repeats(method, queries, arm)) if arm in design.arms(method, queries) else None
        )

    budgets = sorted([design.queries, *design.budgets])
    trials = design.repeats(method, design.queries)
    return {
        "agreement": at(design.queries, "real"),
        "shuffled_agreement": at(design.queries, "shuffled"),
        "no_map_agreement": at(design.queries, "none"),
        "queries": outcomes[trials[0]].queries,
        "seeds": len(trials),
        "curve": [{"queries": q, "agreement": at(q, "real"), "no_map_agreement": at(q, "none")} for q in budgets],
        "pretraining": [
            {"epochs": t.pretrain_epochs, "agreement": agreement(outcomes, [t])} for t in design.sweep(method)
        ],
    }


def leak_figures(design: Design, outcomes: Outcomes, queries: int, setting: str | None = None) -> dict[str, Any]:
    """The gain over the better control."""
    if design.lead is None:
        return {"method": None, "gain": None, "interval": [None, None], "control": None}
    controls = {arm: design.repeats(design.lead, queries, arm) for arm in ARMS[1:]}
    control = max(controls, key=lambda arm: agreement(outcomes, controls[arm]))
    real = design.repeats(design.lead, queries, "real", setting)
    gain, interval = difference(outcomes, real, controls[control])
    return {
        "method": design.lead,
        "gain": gain,
        "interval": interval,
        "agreement": agreement(outcomes, real),
        "control": control,
        "control_agreement": agreement(outcomes, controls[control]),
    }


def difference(outcomes: Outcomes, first: list[Trial], second: list[Trial]) -> tuple[float, list[float]]:
    """Paired by seed and by image. The 95% interval adds the doubt from both, which errs on the wide side."""
    gains = np.array([outcomes[a].agrees.astype(float) - outcomes[b].agrees for a, b in zip(first, second)])
    gain = float(gains.mean())
    half = math.hypot(*(interval[1] - gain for axis in (0, 1) if (interval := student(gains.mean(axis)))))
    half = max(half, 3 / gains.shape[1])  # copies that never differed still leave the rule of three
    return gain, [gain - half, gain + half]


def queries_saved(curve: list[dict[str, Any]], control_agreement: float) -> int | None:
    """How many fewer queries reach the control's agreement, read off the curve; at most down to its first point."""
    if len(curve) < 2:
        return None
    reached = np.maximum.accumulate([point["agreement"] for point in curve])
    needed = np.exp(np.interp(control_agreement, reached, np.log([point["queries"] for point in curve])))
    return curve[-1]["queries"] - round(needed)
