"""Per-image rows to the figures of results.json."""

from typing import Any

import pandas as pd

from heatproof.metrics.intervals import summarise
from heatproof.metrics.maps import DISTANCES


def _in_each_distance(*names: str) -> dict[str, str]:
    return {name + suffix: name + suffix for name in names for suffix in DISTANCES}


CLEAN = {"accuracy": "correct", "faithfulness": "faithfulness", "runner_up_pcc": "runner_up_pcc"} | _in_each_distance(
    "fidelity"
)
CHANGED = {
    "robust_accuracy": "correct",
    "success_rate": "success",
    "fooling_rate": "fooled",
    "moved_rate": "moved",
    "top_k_overlap": "top_k_overlap",
    "centre_shift": "centre_shift",
} | _in_each_distance("forgeability", "vulnerability", "deviation")
WORST = {
    "robust_accuracy": ("correct", "min"),
    "fooling_rate": ("fooled", "max"),
    "moved_rate": ("moved", "max"),
    "forgeability": ("forgeability", "min"),
    "vulnerability": ("vulnerability", "max"),
    "vulnerability_pcc": ("vulnerability_pcc", "min"),
    "vulnerability_ssim": ("vulnerability_ssim", "min"),
    "deviation": ("deviation", "max"),
    "top_k_overlap": ("top_k_overlap", "min"),
}


def figure_paths(goals: list[str]) -> list[str]:
    """Where results.json will have a figure, the worst case first."""
    parts = {
        "worst_case": [*WORST, "unreliable_rate"],
        "clean": list(CLEAN),
        "controls": ["spread", "blank_maps"],
    } | {f"goals.{goal}": list(CHANGED) for goal in goals}
    return [f"{part}.{figure}" for part, figures in parts.items() for figure in figures]


def clean_figures(rows: pd.DataFrame) -> dict[str, Any]:
    return summarise(rows, CLEAN)


def changed_figures(rows: pd.DataFrame) -> dict[str, Any]:
    return summarise(rows, CHANGED) | {"blank_maps": int(rows["blank"].sum())}


def worst_case(samples: pd.DataFrame, clean: pd.DataFrame, noise: pd.DataFrame) -> dict[str, Any]:
    """For each image, the worst that any goal, or plain noise, did to it."""
    both = pd.concat([samples, noise])
    worst = both.groupby("row").agg({column: how for column, how in WORST.values() if column in both})
    worst["correct"] &= clean["correct"].to_numpy()
    # A blank map explains nothing, so it counts against the model.
    worst["unreliable"] = worst.filter(["fooled", "moved"]).max(axis=1).fillna(1)
    return summarise(worst, {name: column for name, (column, _) in WORST.items()} | {"unreliable_rate": "unreliable"})
