"""The maps that a targeted attack tries to draw."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from heatproof.data.pictures import decode
from heatproof.data.pixels import to_pixels
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, require_positive, unknown
from heatproof.explainers.base import to_maps

THRESHOLDS = {"square": 0.084, "left-half": 0.132, "right-half": 0.141}
"""τ: the MSE under which the first paper's annotators saw the target in a map."""


@dataclass(frozen=True)
class Target:
    name: str
    map: Tensor
    tau: float | None


def make_target(target: str | Path | Tensor, size: tuple[int, int], tau: float | None = None) -> Target:
    require_positive(tau=tau)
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


def _drawn(name: str, size: tuple[int, int]) -> Tensor:
    rows, columns = ((torch.arange(side) + 0.5) / side for side in size)
    if name != "square":
        return (columns < 0.5 if name == "left-half" else columns > 0.5).float().expand(size).clone()

    def box(inset: float) -> Tensor:
        ndtr = torch.special.ndtr
        down, across = (ndtr((u - inset) / 0.0245) - ndtr((u - 1 + inset) / 0.0245) for u in (rows, columns))
        return down[:, None] * across

    return box(0.115) - box(0.26)
