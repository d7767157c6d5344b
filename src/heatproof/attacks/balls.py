"""The images that an attacker may choose from."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from heatproof.data.pixels import on_8_bit_grid
from heatproof.systems.base import PerImage


def per_pixel(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


class Ball(PerImage, ABC):
    """Within ε of the clean images and inside [0, 1]."""

    def __init__(self, centre: Tensor, eps: float | Tensor) -> None:
        self.centre, self.eps = centre, eps

    @cached_property
    def on_grid(self) -> Tensor:
        return on_8_bit_grid(self.centre)

    @cached_property
    def _all_on_grid(self) -> bool:
        return bool(self.on_grid.all())

    @abstractmethod
    def project(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that gains most."""

    @abstractmethod
    def _rounded(self, images: Tensor) -> Tensor: ...

    def snap(self, images: Tensor) -> Tensor:
        """Move 8-bit images back onto their grid without leaving the ball."""
        rounded = self._rounded(images)
        return rounded if self._all_on_grid else torch.where(per_pixel(self.on_grid), rounded, images)

    def around(self, noise: Tensor, radius: float = 1.0) -> Tensor:
        """A random point, from uniform noise in [-1, 1]."""
        return self.project(self.centre + radius * self.eps * noise)


class LInfinity(Ball):
    def __init__(self, centre: Tensor, eps: float | Tensor, whole_levels: bool = True) -> None:
        """An 8-bit image that must stay one can use only the whole levels of ε."""
        super().__init__(centre, eps)
        reach = per_pixel(torch.where(self.on_grid, int(eps * 255 + 1e-4) / 255, eps)) if whole_levels else eps
        self.low, self.high = (centre - reach).clamp_min(0), (centre + reach).clamp_max(1)

    def project(self, images: Tensor) -> Tensor:
        return images.clamp(self.low, self.high)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def _rounded(self, images: Tensor) -> Tensor:
        return (images * 255).round_().div_(255)


class L2(Ball):
    def project(self, images: Tensor) -> Tensor:
        change = images.clamp(0, 1) - self.centre
        return (self.centre + change * (self.eps / _length(change)).clamp_max(1)).clamp(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        gradient = gradient / per_pixel(gradient.abs().flatten(1).amax(1)).clamp_min(1e-30)
        return gradient / _length(gradient)

    def around(self, noise: Tensor, radius: float = 1.0) -> Tensor:
        return super().around(self.steepest(noise), radius)

    def _rounded(self, images: Tensor) -> Tensor:
        """Truncate, then spend what is left of ε on rounding up the pixels that lost most."""
        change = ((images - self.centre) * 255).flatten(1)
        levels = (change.abs() + 1e-3).floor()
        lost, order = (change.abs() - levels).sort(dim=1, descending=True, stable=True)
        spent = levels.square().sum(1, keepdim=True) + (2 * levels + 1).gather(1, order).cumsum(1)
        levels.scatter_add_(1, order, ((spent <= (self.eps * 255) ** 2) & (lost > 0.25)).to(levels))
        return ((self.centre * 255).round() + (levels * change.sign()).view_as(images)).clamp(0, 255) / 255


def typical_change(norm: str, eps: float, images: Tensor) -> float:
    """How far ε lets a typical pixel move."""
    return eps / (1 if norm == "linf" else math.sqrt(images[0].numel()))


def _length(change: Tensor) -> Tensor:
    return per_pixel(change.flatten(1).norm(dim=1)).clamp_min(1e-30)


NORMS: dict[str, type[Ball]] = {"linf": LInfinity, "l2": L2}
