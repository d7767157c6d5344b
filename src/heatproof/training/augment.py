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
