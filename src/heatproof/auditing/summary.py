"""A shard's per-image rows as the figures of results.json."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from heatproof.auditing.shard import Shard
from heatproof.auditing.tied import tied_tests
from heatproof.metrics.figures import figures_of
from heatproof.metrics.intervals import rate_interval, student
from heatproof.results.audit import Controls, Curve, RadiusCurve, Stop
from heatproof.results.record import Figures

CURVE_POINTS = 100
BY_CLASS = ["correct", "unstable", "disguised", "unreliable"]


@dataclass(frozen=True)
class Summary:
    shard: Shard
    goals: list[str]
    stop: Stop | None = None
    """Of a run that may stop early, whose intervals widen with each look at the figures."""

    def figures(self, rows: pd.DataFrame, part: str, **counts: int) -> Figures:
        """Means with their intervals. Undefined values are left out."""
        means, intervals, look = {}, {}, self.stop.look if self.stop else None
        for figure in figures_of(part):
            values = rows[figure.column].dropna().to_numpy(float) if figure.column in rows else np.empty(0)
            limits = figure.limits(signed="signed" in rows and bool(rows["signed"].any()))
            means[figure.name] = mean = float(np.clip(values.mean(), *limits)) if len(values) else None
            if mean is not None:
                interval = rate_interval(mean, len(values), look) if figure.flag else student(values, look)
                intervals[figure.name] = interval and np.clip(interval, *limits).tolist()
        return Figures.model_validate(means | counts | {"intervals": intervals})

    @cached_property
    def clean_rows(self) -> pd.DataFrame:
        """If the maps as a whole fail a test of being tied, none of them counts as tied."""
        rows = self.shard.table("clean").set_index("row")
        if "untied" not in rows:
            return rows.assign(untied=np.nan)
        return rows.assign(untied=rows["untied"] | (False in tied_tests(self.figures(rows, "clean")).values()))

    @cached_property
    def worst_rows(self) -> pd.DataFrame:
        worst, clean = _worst(*map(self.shard.table, [*self.goals, "noise", "misclassified"])), self.clean_rows
        if len(hidden := self.shard.table("without_shared")):
            worst["unstable"] = np.fmax(worst["unstable"], _worst(hidden)["unstable"].reindex(worst.index))
        worst["correct"] *= clean["correct"].to_numpy()
        return worst.assign(unreliable=np.fmax(worst["unstable"], clean["untied"].to_numpy(float)))

    def changed(self, name: str) -> Figures:
        rows = self.shard.table(name)
        return self.figures(rows, "goals", blank_maps=int(rows["blank"].sum()))

    def without_shared(self) -> Figures | None:
        if not len(rows := self.shard.table("without_shared")):
            return None
        worst = _worst(rows).drop(columns=["correct", "disguised"])  # only the maps were attacked
        return self.figures(worst, "worst_case", images=len(worst))

    def by_class(self, names: list[str]) -> dict[str, Figures]:
        """The weakest first."""
        classes, found = self.worst_rows[BY_CLASS].join(self.clean_rows["label"]).groupby("label"), {}
        for number, rows in sorted(classes, key=lambda each: -each[1][["unreliable", "disguised"]].mean().sum()):
            figures = self.figures(rows, "worst_case", images=len(rows)).model_dump(exclude_none=True)
            found[names[number] + f" ({number})" * (names.count(names[number]) > 1)] = Figures.of(**figures)
        return found

    def controls(self) -> Controls:
        spread, reference = self.shard.spread, self.shard.reference_spread
        return Controls.of(
            noise=self.changed("noise"),
            spread=spread.value,
            reference_spread=reference.value,
            constant_map_fidelity=(reference if reference.count else spread).value,
            contrast=self.clean_rows["contrast"].mean(),
            blank_maps=self.clean_rows["blank"].sum(),
        )

    def convergence(self, goal: str) -> Curve:
        curves, rows = self.shard.curves[goal], self.shard.table(goal)
        steps = np.unique(np.linspace(0, curves.shape[1] - 1, CURVE_POINTS).round().astype(int))
        wanted, map_term = (curves[:, steps] / len(rows)).round(5).tolist()
        reached = np.sort(rows["steps"][rows["success"] == 1]).searchsorted(steps, "right") / len(rows)
        return Curve(steps=steps.tolist(), prediction_as_wanted=wanted, map_term=map_term, success=reached.tolist())

    def radius(self, levels: list[float]) -> dict[str, RadiusCurve]:
        curves = {}
        for answer in ("stable", "undisguised"):
            radii = np.sort(self.clean_rows[f"{answer}_radius"].fillna(np.inf).to_numpy())
            broken, median = (
                radii.searchsorted(np.multiply(levels, 1 + 1e-6)) / len(radii),
                radii[(len(radii) - 1) // 2],
            )
            curves[answer] = RadiusCurve(eps=levels, broken=broken.tolist(), median=median if median < np.inf else None)
        return curves


def _worst(*tables: pd.DataFrame) -> pd.DataFrame:
    """For each image, the worst that happened to it in any of the tables."""
    rows = pd.concat([table.astype(float) for table in tables if len(table)])
    wanted = {figure.column: figure.worst for figure in figures_of("worst_case") if figure.column in rows}
    worst = rows.groupby("row").agg(wanted | {"signed": "max"})
    # A blank map explains nothing, so it counts against the model.
    return worst.assign(unstable=worst.filter(["fooled", "moved"]).max(axis=1).fillna(1))
