"""What every explainer takes and gives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError
from heatproof.models.classifier import Classifier
from heatproof.runtime.devices import in_halves
from heatproof.runtime.state import unfused_attention

PIXELS_PER_PASS = 2**17


@dataclass
class Explained:
    logits: Tensor
    attributions: Tensor
    """N×h×w, signed and at the explainer's own resolution."""
    size: tuple[int, ...]
    signed: bool = False

    @cached_property
    def maps(self) -> Tensor:
        return self.scaled(self.attributions)

    def scaled(self, attributions: Tensor, leak: float = 0) -> Tensor:
        """As a served map. An unsigned one is the positive part, through which `leak` lets a little of the rest."""
        if self.signed:
            return to_signed_maps(attributions, self.size)
        return to_maps(F.leaky_relu(attributions, leak), self.size)


@dataclass(frozen=True)
class Explainer:
    name: str
    compute: Callable[..., tuple[Tensor, Tensor]]
    """(model, images, classes or None, differentiable, **options) to logits and attributions."""
    options: dict[str, Any] = field(default_factory=dict)
    gradient: Literal["direct", "curved", "unknown"] | None = None
    """How the map depends on the pixels: by first derivatives, by second ones, as found by trial, or by none."""
    uses_layer: bool = False
    """It reads the explained layer, and keeps no graph below it."""
    foreign: bool = False
    """It is a user's own code, which may hold on to parts of the real module."""
    random: bool = False
    """It samples, from the seed among its options."""
    fewest_samples: int = 1
    signed: bool = False
    """Its maps keep their negative part, and lie in [-1, 1]."""
    masking: Callable[..., Any] | None = None
    """For a weighted sum of scores under masks: an image and the options to its `Masking`."""
    module: nn.Module | None = None
    """The model that another library's object was built on."""
    layer: str | None = None
    """The part of that model which it explains."""

    @property
    def passes(self) -> int:
        """What one map costs."""
        return self.options.get("samples", self.options.get("cells", 1) ** 2)

    @property
    def is_slow(self) -> bool:
        return self.foreign or self.passes > 1

    def __call__(
        self, model: Classifier, images: Tensor, classes: Tensor | None = None, differentiable: bool = False
    ) -> Explained:
        """Explain `classes`, or else the predictions."""
        if differentiable:
            with unfused_attention():
                logits, attributions = self.compute(model, images, classes, True, **self.options)
        else:

            def plainly(rows: slice) -> list[Tensor]:
                wanted = None if classes is None else classes[rows]
                return [part.detach() for part in self.compute(model, images[rows], wanted, False, **self.options)]

            logits, attributions = map(torch.cat, zip(*in_halves(plainly, len(images))))
        signed = self.signed or (self.foreign and bool((attributions < 0).any()))
        return Explained(logits, attributions, tuple(images.shape[2:]), signed)


class NotFinite(InputError):
    """Holds the image, by which `naming_images` finds its name."""

    def __str__(self) -> str:
        return "The model or its explainer gives NaN or infinity for an image."


def require_finite(found: Explained, images: Tensor) -> Explained:
    broken = ~(found.logits.isfinite().all(1) & found.attributions.flatten(1).isfinite().all(1))
    if broken.any():
        raise NotFinite(images[broken][0].cpu())
    return found


@contextmanager
def naming_images(data: ImageSet, rows: Tensor, images: Tensor) -> Iterator[None]:
    """Say which of these images the model broke down on, even if an attack had changed it."""
    try:
        yield
    except NotFinite as error:
        gap, at = (images.cpu() - error.args[0]).abs().flatten(1).mean(1).min(0)
        which = f"{'a slightly changed copy of ' if gap else ''}image {data.name(int(rows[int(at)]))}"
        raise InputError(
            f"The model or its explainer gives NaN or infinity for {which}. Check the weights, mean and std, and any "
            "division or logarithm in the forward pass."
        ) from error


def explained_classes(logits: Tensor, classes: Tensor | None) -> Tensor:
    return logits.argmax(1) if classes is None else classes


def to_maps(attributions: Tensor, size: tuple[int, ...]) -> Tensor:
    """Upsample, and scale each map to [0, 1]. A map without contrast becomes all zeros: blank."""
    maps = resize(attributions, size)
    low, high = maps.amin((1, 2), keepdim=True), maps.amax((1, 2), keepdim=True)
    contrast = high - low
    visible = contrast > 1e-6 * high.abs() + 1e-30
    return (maps - low) / torch.where(visible, contrast, torch.inf)


def to_signed_maps(attributions: Tensor, size: tuple[int, ...]) -> Tensor:
    """Upsample, and scale each map by its largest magnitude to [-1, 1]."""
    maps = resize(attributions, size)
    return maps / maps.abs().amax((1, 2), keepdim=True).clamp_min(1e-30)


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    if maps.shape[1:] == size:
        return maps
    rows, columns = (_upsampling(old, new, maps.dtype, maps.device) for old, new in zip(maps.shape[1:], size))
    return rows.T @ (maps @ columns)


@cache
@torch.inference_mode(False)
def _upsampling(old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Bilinear upsampling is one matrix per axis, and several times faster so than through `interpolate`."""
    return F.interpolate(torch.eye(old, dtype=dtype, device=device)[None], new, mode="linear")[0]


def with_sharper_gradient(attributions: Tensor, size: tuple[int, ...]) -> Tensor:
    """The same values. Upsampling blurs the gradient by a coarse grid, so that fine detail would be fitted last."""
    if attributions.shape[1:] == size:
        return attributions
    rows, columns = (
        _sharpening(*sides, attributions.dtype, attributions.device) for sides in zip(attributions.shape[1:], size)
    )
    return attributions.detach() + rows @ (attributions - attributions.detach()) @ columns


@cache
@torch.inference_mode(False)
def _sharpening(old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    upsampling = _upsampling(old, new, torch.float64, torch.device("cpu"))
    strengths, patterns = torch.linalg.eigh(upsampling @ upsampling.T * (old / new))
    return (patterns * strengths.clamp_min(0.2) ** -0.75 @ patterns.T).to(device, dtype)


def copies_per_pass(images: Tensor) -> int:
    """How many variants of this batch a sampling explainer may put through the model at once."""
    budget = PIXELS_PER_PASS * (16 if images.is_cuda else 1)
    return max(1, budget // images[:, 0].numel())
