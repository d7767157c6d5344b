"""Bringing pictures to the size and channels of a model's input."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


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

    def apply(self, images: Tensor) -> Tensor:
        if self.channels == 3 and images.shape[1] == 1:
            images = images.expand(-1, 3, -1, -1)
        elif self.channels == 1 and images.shape[1] == 3:
            images = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]))[:, None]
        if self.size is None or tuple(images.shape[2:]) == self.size:
            return images.contiguous()
        scaled = self.scaled_size(*images.shape[2:])
        images = F.interpolate(images, scaled, mode=self.interpolation, antialias=True).clamp(0, 1)
        top, left = (round((full - kept) / 2) for full, kept in zip(scaled, self.size))
        return images[..., top : top + self.size[0], left : left + self.size[1]].contiguous()

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        assert self.size
        if self.crop is None:
            return self.size
        scale = max(int(self.size[0] / self.crop) / height, int(self.size[1] / self.crop) / width)
        return max(self.size[0], int(height * scale + 1e-6)), max(self.size[1], int(width * scale + 1e-6))
