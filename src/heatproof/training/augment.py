"""Random changes that leave an image's class alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

SHIFT = 1 / 16


def may_mirror(images: Tensor) -> bool:
    """Colour photographs may be mirrored. Grey images are often digits or X-rays, which may not."""
    return images.shape[1] == 3


def shift_and_mirror(images: Tensor, mirror: bool, reach: float) -> Tensor:
    """Move each image by up to `reach` of its size, in whole pixels. Maps move along as a further channel."""
    count, _, height, width = images.shape
    pad = round(min(height, width) * reach)
    windows = F.pad(images, [pad] * 4, "reflect").unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * pad + 1, (2, count), device=images.device)
    images = windows[torch.arange(count, device=images.device), :, down, across]
    if mirror:
        images = images.where(torch.rand(count, 1, 1, 1, device=images.device) >= 0.5, images.flip(3))
    return images.contiguous()


def warp(images: Tensor, mirror: bool) -> Tensor:
    """Zoom, turn, move and relight each image, so that a few hundred go a long way."""
    count, channels = images.shape[:2]

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return images.new_empty(count, *shape).uniform_(low, high)

    zoom, angle, side = uniform(0.6, 1.15), uniform(-0.25, 0.25), uniform(-1 if mirror else 0.5, 1).sign()
    across, down = uniform(-1, 1, 2).T * ((1 - zoom).abs() + 0.1)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    matrices = torch.stack([cos * side, -sin, across, sin * side, cos, down], 1).view(count, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    grey = images.mean((1, 2, 3), keepdim=True)
    light = uniform(-0.14, 0.14, 1, 1, 1) + uniform(-0.07, 0.07, channels, 1, 1)
    return ((images - grey) * uniform(0.7, 1.2, 1, 1, 1) + grey + light).clamp(0, 1)
