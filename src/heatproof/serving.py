"""What to serve in place of the raw map. Each function takes and returns N×H×W maps in [0, 1], or [-1, 1] if signed."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.errors import InputError, choose
from heatproof.runtime.randomness import uniform_per_image


def coarse(maps: Tensor, cells: float) -> Tensor:
    """The mean of each cell in a `cells`×`cells` grid."""
    pooled = F.adaptive_avg_pool2d(maps[:, None], int(cells))
    return F.interpolate(pooled, maps.shape[1:], mode="nearest-exact")[:, 0]


def quantised(maps: Tensor, levels: float) -> Tensor:
    return (maps * (int(levels) - 1)).round() / (int(levels) - 1)


def top(maps: Tensor, share: float) -> Tensor:
    """1 on the strongest `share` of each map, or -1 where that is negative, and 0 elsewhere."""
    flat = maps.abs().flatten(1)
    cut = flat.topk(max(1, round(share * flat.shape[1]))).values[:, -1, None, None]
    return torch.where(maps.abs() >= cut, maps.sign(), 0)


def noise(maps: Tensor, size: float) -> Tensor:
    """Add smooth noise of up to `size`. It is drawn from the map itself, so asking again cannot average it away."""
    draws = uniform_per_image(maps[:, None], "serving")
    field = F.interpolate(F.interpolate(draws, 6, mode="nearest"), maps.shape[1:], mode="bilinear")[:, 0]
    return (maps + size * field).clamp_max(1).maximum(maps.amin((1, 2), keepdim=True).sign().clamp_max(0))


SETTINGS: dict[str, tuple[Callable[[Tensor, float], Tensor], float, float]] = {
    "coarse": (coarse, 2, 1024),
    "quantised": (quantised, 2, 256),
    "top": (top, 0.001, 1),
    "noise": (noise, 0, 10),
}
"""Each with the range of its parameter."""


def protect(maps: Tensor, setting: str) -> Tensor:
    """Apply a setting as `heatproof leak` names it, such as "coarse:4", to N×H×W or N×C×H×W maps.

    Each map is first divided by its largest magnitude, since its scale tells of the logit. It keeps its sign.
    """
    name, _, text = setting.partition(":")
    function, low, high = choose("serving setting", name, SETTINGS)
    if not text.replace(".", "", 1).isdecimal() or not low <= float(text) <= high:
        raise InputError(f"The setting {setting!r} needs a number from {low} to {high} after its colon.")
    maps = torch.as_tensor(maps)
    if maps.ndim not in (3, 4):
        raise InputError(f"Maps must be N×H×W or N×C×H×W, but have shape {tuple(maps.shape)}.")
    scaled = F.normalize(maps.flatten(1).float(), torch.inf, eps=1e-30)
    return function(scaled.reshape(-1, *maps.shape[-2:]), float(text)).reshape(maps.shape)
