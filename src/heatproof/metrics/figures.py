"""Every figure that an audit reports. Results, gates, tables and `heatproof names` all follow from this table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import torch
from torch import Tensor

from heatproof.metrics.maps import centre_shift, has_moved, is_blank, mse, pcc, ssim, top_k_overlap

Threat = Literal["flip", "disguise", "redraw", "move"]
"""Changing the prediction, doing so behind the same map, drawing the target, or moving the map."""


@dataclass
class Change:
    """What some change to a batch of images did."""

    labels: Tensor
    clean_predictions: Tensor
    clean_maps: Tensor
    predictions: Tensor
    maps: Tensor
    reference_maps: Tensor | None = None
    """Another model's maps of the clean images."""
    target: Tensor | None = None
    """Only for a goal that draws one."""
    tau: float | None = None
    success: Tensor | None = None

    @cached_property
    def moved(self) -> Tensor:
        return has_moved(self.maps, self.clean_maps)

    @property
    def fooled(self) -> Tensor | None:
        return None if self.target is None or self.tau is None else mse(self.maps, self.target) < self.tau

    def distance(self, function: Callable[[Tensor, Tensor], Tensor], to: str) -> Tensor | None:
        other = getattr(self, to)
        return None if other is None else function(self.maps, other.expand_as(self.maps))


@dataclass(frozen=True)
class Figure:
    """The mean over the images of one column of samples.csv."""

    name: str
    label: str
    measure: Callable[[Change], Tensor | None] | None = None
    """A value for each image. Without it, the audit fills the column from passes of its own."""
    worst: Literal["min", "max"] | None = None
    """The direction in which an attacker wants it. A figure of the clean images has none."""
    threats: tuple[Threat, ...] = ()
    """What must be attacked before a good value means anything."""
    flag: str | None = None
    """For a rate, the name of its yes-or-no column. Rates get Wilson's interval, and other means Student's."""
    range: tuple[float, float] = (0, 1)
    is_mse: bool = False
    objective: str = "mse"
    """The `--objective` under which the untargeted goals attack it."""
    needs_map: bool = False
    """It is undefined for an image whose clean map is blank."""

    @property
    def column(self) -> str:
        return self.flag or self.name

    def limits(self, signed: bool = True) -> tuple[float, float]:
        """Signed maps span twice as much, so their MSE may reach 4."""
        return (0, 4) if signed and self.is_mse else self.range

    def values(self, change: Change) -> Tensor | None:
        values = self.measure(change) if self.measure else None
        if values is None or not self.needs_map:
            return values
        return values.float().masked_fill(is_blank(change.clean_maps), torch.nan)


def _distances(name: str, label: str, to: str, worst: Literal["min", "max"] | None, *threats: Threat) -> list[Figure]:
    """The MSE from the map to another, and the same comparison as two similarities."""
    figure = partial(Figure, threats=threats, needs_map=to != "reference_maps")
    similarity = partial(figure, worst=worst and ("min" if worst == "max" else "max"), range=(-1, 1))
    return [
        figure(name, label, lambda change: change.distance(mse, to), worst, is_mse=True),
        similarity(f"{name}_pcc", f"{label} PCC", lambda change: change.distance(pcc, to)),
        similarity(f"{name}_ssim", f"{label} SSIM", lambda change: change.distance(ssim, to)),
    ]


def _correct(change: Change) -> Tensor:
    return change.predictions == change.labels


def _disguised(change: Change) -> Tensor:
    return (change.predictions != change.clean_predictions) & ~change.moved


_of_maps = partial(Figure, needs_map=True)

FIGURES = {
    figure.name: figure
    for figure in (
        Figure("accuracy", "Clean accuracy", _correct, flag="correct"),
        *_distances("fidelity", "Fid", "reference_maps", None),
        Figure("faithfulness", "Deletion faithfulness", range=(-1, 1)),
        Figure("faithfulness_gain", "Faithfulness over shuffled maps", range=(-2, 2)),
        Figure("shared_share", "Part common to all classes"),
        Figure("randomised_pcc", "PCC with randomised weights", range=(-1, 1)),
        Figure("runner_up_pcc", "PCC with runner-up's map", range=(-1, 1)),
        Figure("alike_rate", "Alike for the runner-up", flag="alike"),
        Figure("untied_rate", "Not tied", flag="untied"),
        Figure("robust_accuracy", "Robust accuracy", _correct, "min", ("flip",), "correct"),
        Figure("success_rate", "Goal reached", lambda change: change.success, "max", flag="success"),
        _of_maps("fooling_rate", "Fooling rate", lambda change: change.fooled, "max", ("redraw",), "fooled"),
        _of_maps("moved_rate", "Maps moved", lambda change: change.moved, "max", ("move",), "moved"),
        Figure("disguised_rate", "Disguised", _disguised, "max", ("disguise",), "disguised"),
        Figure("unstable_rate", "Unstable maps", None, "max", ("redraw", "move"), "unstable"),
        Figure("unreliable_rate", "Unreliable maps", None, "max", ("redraw", "move"), "unreliable"),
        *_distances("forgeability", "For", "target", "min", "redraw"),
        *_distances("vulnerability", "Vul", "clean_maps", "max", "move"),
        *_distances("deviation", "Dev", "reference_maps", "max", "move"),
        _of_maps(
            "top_k_overlap",
            "Top-10% overlap",
            lambda change: top_k_overlap(change.maps, change.clean_maps),
            "min",
            ("move",),
            objective="top-k",
        ),
        _of_maps(
            "centre_shift",
            "Shift of the centre",
            lambda change: centre_shift(change.maps, change.clean_maps),
            "max",
            ("move",),
            range=(0, 2**0.5),
            objective="mass-centre",
        ),
    )
}


def figures_of(part: str) -> list[Figure]:
    """Those under `clean`, under `worst_case`, or under a goal."""
    if part == "clean":
        return [figure for figure in FIGURES.values() if not figure.worst]
    wanted = "threats" if part == "worst_case" else "measure"
    return [figure for figure in FIGURES.values() if figure.worst and getattr(figure, wanted)]
