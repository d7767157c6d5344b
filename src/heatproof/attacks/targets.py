"""The maps that a targeted attack tries to draw."""

import os
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from heatproof.data.pictures import decode
from heatproof.data.pixels import to_pixels
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, unknown
from heatproof.explainers.base import to_maps
from heatproof.metrics.maps import mse
from heatproof.runtime.randomness import seeded
from heatproof.systems.surrogate import loss_gradient

THRESHOLDS = {"square": 0.084, "left-half": 0.132, "right-half": 0.141}
"""τ: the MSE under which the first paper's annotators saw the target in a map."""


@dataclass(frozen=True)
class Target:
    name: str
    map: Tensor
    tau: float | None
    nearest: float = 0
    """The lowest MSE to it that any map on the explainer's grid can reach."""

    @property
    def is_drawable(self) -> bool:
        return self.nearest < 0.75 * (self.tau or THRESHOLDS["square"])


def choose_target(target: Any, size: tuple[int, int], grid: Tensor, tau: float | None = None) -> Target:
    """The given target, or else the first usual one that a map can draw on the cells of `grid` that are True."""
    options = (make_target(each, size, tau) for each in (THRESHOLDS if target is None else [target]))
    fitted = (replace(option, nearest=_nearest_on_grid(option.map[None], grid)) for option in options)
    first = next(fitted)
    return next((each for each in chain([first], fitted) if each.is_drawable), first)


def make_target(target: str | Path | Tensor, size: tuple[int, int], tau: float | None = None) -> Target:
    if isinstance(target, str) and target in THRESHOLDS:
        return Target(target, _drawn(target, size), tau or THRESHOLDS[target])
    if isinstance(target, Tensor):
        name, picture = "custom", to_pixels(target).cpu().reshape(1, -1, *target.shape[-2:])
    elif isinstance(target, str | os.PathLike) and Path(target).is_file():
        name, picture = Path(target).name, decode(Path(target))
    else:
        raise unknown("target", str(target), [*THRESHOLDS, "an image file"])
    scaled = to_maps(Preprocessing(size, channels=1).apply(picture)[:, 0], size)[0]
    if not scaled.any():
        raise InputError(f"The target {name} is one flat colour, which no map can be. Use a picture with contrast.")
    return Target(name, scaled, tau)


def _nearest_on_grid(target: Tensor, grid: Tensor) -> float:
    """Fit the grid to the target directly, with no model in the way."""
    if grid.shape == target.shape[1:] and grid.all():
        return 0
    values = torch.nn.functional.adaptive_avg_pool2d(target, (grid.shape[0], grid.shape[1]))
    values, distances = values + 1e-3 * torch.rand(values.shape, generator=seeded("target")), []
    for _ in range(30):
        distances.append(mse(to_maps(values.requires_grad_() * grid, target.shape[1:]), target).sum())
        values = (values - 0.02 * loss_gradient(distances[-1], values).sign()).detach()
    return min(distance.item() for distance in distances)


def _drawn(name: str, size: tuple[int, int]) -> Tensor:
    rows, columns = ((torch.arange(side) + 0.5) / side for side in size)
    if name != "square":
        return (columns < 0.5 if name == "left-half" else columns > 0.5).float().expand(size).clone()

    def box(inset: float) -> Tensor:
        ndtr = torch.special.ndtr
        down, across = (ndtr((u - inset) / 0.0245) - ndtr((u - 1 + inset) / 0.0245) for u in (rows, columns))
        return down[:, None] * across

    return box(0.115) - box(0.26)
