"""The image's gradient through a frozen network's strided first convolution, on the CPU.

oneDNN spreads a convolution's outputs over 16 lanes, and this gradient has three. Treating each pixel of a
stride × stride cell as channels of its own fills the lanes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_CHANNELS = 4


def is_strided_stem(weight: Tensor, stride: tuple[int, ...], groups: int) -> bool:
    return weight.shape[1] <= MOST_CHANNELS and groups == 1 and len(stride) == 2 and stride[0] == stride[1] > 1


def gains(x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any) -> bool:
    """Takes the arguments of `conv2d`, as `nn.Conv2d` passes them."""
    if [type(each) for each in geometry] != [tuple, tuple, tuple, int] or not x.requires_grad or x.ndim != 4:
        return False
    stride, padding, dilation, groups = geometry
    return is_strided_stem(weight, stride, groups) and len(padding) == 2 and dilation == (1, 1)


class Stem(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
        ctx.weight, ctx.stride, ctx.padding, ctx.size = weight.detach(), stride[0], padding, x.shape[2:]
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cell, (top, left), (height, width) = ctx.stride, ctx.padding, ctx.size
        whole_cells = F.pad(ctx.weight, (0, -ctx.weight.shape[3] % cell, 0, -ctx.weight.shape[2] % cell))
        filters = F.pixel_unshuffle(whole_cells.contiguous(), cell).transpose(0, 1).flip(2, 3).to(gradient.dtype)
        cells = F.conv2d(gradient, filters, padding=(filters.shape[2] - 1, filters.shape[3] - 1))
        padded = F.pixel_shuffle(cells, cell)
        crop = -left, left + width - padded.shape[3], -top, top + height - padded.shape[2]
        return F.pad(padded, crop), None, None, None, None
