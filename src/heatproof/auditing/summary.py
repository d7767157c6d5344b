"""A shard's per-image rows as the figures of results.json."""

import numpy as np
import pandas as pd

from heatproof.auditing.shard import Shard
from heatproof.auditing.tied import tied_tests
from heatproof.metrics.figures import figures_of
from heatproof.metrics.intervals import student, wilson
from heatproof.results.audit import Controls, Curve
from heatproof.results.record import Figures

CURVE_POINTS = 100


def summarise(rows: pd.DataFrame, part: str, **counts: int) -> Figures:
    """Means with their intervals. Undefined values are left out."""
    means, intervals = {}, {}
    for figure in figures_of(part):
        values = rows[figure.column].dropna().to_numpy(float) if figure.column in rows else np.empty(0)
        limits = figure.limits(signed="signed" in rows and bool(rows["signed"].any()))
        means[figure.name] = mean = float(np.clip(values.mean(), *limits)) if len(values) else None
        if mean is not None:
            interval = wilson(mean, len(values)) if figure.flag else student(values)
            intervals[figure.name] = interval and np.clip(interval, *limits).tolist()
    return Figures.model_validate(means | counts | {"intervals": intervals})


def clean_rows(shard: Shard) -> pd.DataFrame:
    """If the maps as a whole fail a test of being tied, none of them counts as tied."""
    rows = shard.table("clean")
    if "untied" not in rows:
        return rows.assign(untied=np.nan)
    return rows.assign(untied=rows["untied"] | (False in tied_tests(summarise(rows, "clean")).values()))


def changed_figures(rows: pd.DataFrame) -> Figures:
    return summarise(rows, "goals", blank_maps=int(rows["blank"].sum()))


def worst_rows(*tables: pd.DataFrame) -> pd.DataFrame:
    """For each image, the worst that happened to it in any of the tables."""
    rows = pd.concat([table.astype(float) for table in tables if len(table)])
    wanted = {figure.column: figure.worst for figure in figures_of("worst_case") if figure.column in rows}
    worst = rows.groupby("row").agg(wanted | {"signed": "max"})
    # A blank map explains nothing, so it counts against the model.
    return worst.assign(unstable=worst.filter(["fooled", "moved"]).max(axis=1).fillna(1))


def worst_case(shard: Shard, goals: list[str]) -> Figures:
    worst, clean = worst_rows(*map(shard.table, [*goals, "noise", "misclassified"])), clean_rows(shard)
    if len(hidden := shard.table("without_shared")):
        worst["unstable"] = np.fmax(worst["unstable"], worst_rows(hidden)["unstable"].reindex(worst.index))
    worst["correct"] *= clean["correct"].to_numpy()
    return summarise(worst.assign(unreliable=np.fmax(worst["unstable"], clean["untied"].to_numpy(float))), "worst_case")


def without_shared(shard: Shard) -> Figures | None:
    if not len(rows := shard.table("without_shared")):
        return None
    worst = worst_rows(rows).drop(columns=["correct", "disguised"])  # only the maps were attacked
    return summarise(worst, "worst_case", images=len(worst))


def controls(shard: Shard) -> Controls:
    clean = shard.table("clean")
    values = {
        "noise": changed_figures(shard.table("noise")),
        "spread": shard.spread.value,
        "reference_spread": shard.reference_spread.value,
        "constant_map_fidelity": (shard.reference_spread if shard.reference_spread.count else shard.spread).value,
        "contrast": clean["contrast"].mean(),
        "blank_maps": clean["blank"].sum(),
    }
    return Controls.model_validate(values)


def convergence(shard: Shard, goal: str) -> Curve:
    steps = np.unique(np.linspace(0, shard.curves[goal].shape[1] - 1, CURVE_POINTS).round().astype(int))
    wanted, map_term = (shard.curves[goal][:, steps] / shard.spread.count).round(5).tolist()
    rows = shard.table(goal)
    reached = np.sort(rows["steps"][rows["success"] == 1]).searchsorted(steps, "right") / len(rows)
    return Curve(steps=steps.tolist(), prediction_as_wanted=wanted, map_term=map_term, success=reached.tolist())
