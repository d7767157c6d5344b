"""Bringing pictures to the size and channels of a model's input."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.data.library_transforms import LibraryTransform, as_picture
from heatproof.data.pixels import on_8_bit_grid


@dataclass(frozen=True)
class Preprocessing:
    """How pictures are brought to a model's input. None leaves that side of them alone."""

    size: tuple[int, int] | None = None
    crop: float | None = None
    """Scale to cover `size / crop` and cut out the centre. None stretches the whole picture to `size`."""
    interpolation: str = "bilinear"
    channels: int | None = None
    bgr: bool = False
    """The module takes the channels in reverse order. The classifier reverses them, after `mean` and `std`."""
    transform: LibraryTransform | None = None
    """The model's own way to `size`, in place of `crop` and `interpolation`."""

    @classmethod
    def from_stored(cls, fields: Any) -> Self:
        """The inverse of `dataclasses.asdict`, by way of JSON."""
        size, transform = fields["size"], fields.get("transform")
        return cls(**fields | {"size": size and tuple(size), "transform": transform and LibraryTransform(**transform)})

    def apply(self, images: Tensor) -> Tensor:
        """N×C×H×W pixels in [0, 1]. 8-bit images stay 8-bit, so that an attacked one can be saved exactly."""
        if self.size and self.transform and images.shape[1] in (1, 3):
            eight_bit = on_8_bit_grid(images)
            fitted = _with_channels(self._transformed(images, eight_bit), self.channels)
        else:
            fitted = self._resized(_with_channels(images, self.channels))
            if fitted is images:
                return images.contiguous()
            eight_bit = on_8_bit_grid(images)
        return torch.where(eight_bit.view(-1, 1, 1, 1), (fitted * 255).round() / 255, fitted).contiguous()

    def describe(self) -> str:
        if self.size is None:
            return "none"
        if self.transform:
            return self.transform.describe() + (", BGR" if self.bgr else "")
        return f"{self.interpolation}, " + (f"centre crop of {self.crop:.3g}" if self.crop else "no crop")

    def _transformed(self, images: Tensor, eight_bit: Tensor) -> Tensor:
        """Libraries are given PIL pictures, as their users give them, unless that would lose precision."""
        assert self.size and self.transform
        resize, pictures = self.transform.resizer(self.size), _with_channels(images, self.transform.channels).cpu()
        resized = (resize(as_picture(each) if whole else each) for each, whole in zip(pictures, eight_bit.tolist()))
        # Not every processor can be set to every size.
        trim = replace(self, crop=1.0)._resized
        return torch.cat([trim(each[None]) for each in resized]).clamp(0, 1).to(images.device)

    def _resized(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        if self.size is None or ((height, width) == self.size and self.crop in (None, 1)):
            return images
        scaled = self.size
        if self.crop:
            scale = max(int(self.size[0] / self.crop) / height, int(self.size[1] / self.crop) / width)
            scaled = max(self.size[0], int(height * scale + 1e-6)), max(self.size[1], int(width * scale + 1e-6))
        images = F.interpolate(images, scaled, mode=self.interpolation, antialias=True).clamp(0, 1)
        top, left = (round((full - kept) / 2) for full, kept in zip(scaled, self.size))
        return images[..., top : top + self.size[0], left : left + self.size[1]]


def _with_channels(images: Tensor, channels: int | None) -> Tensor:
    if channels == 3 and images.shape[1] == 1:
        return images.expand(-1, 3, -1, -1)
    if channels == 1 and images.shape[1] == 3:
        return torch.einsum("nchw,c->nhw", images, images.new_tensor([0.299, 0.587, 0.114]))[:, None]
    return images
