"""Thin convolutions, computed on pairs of columns.

cuDNN's fast kernels need 32 channels. In channels-last memory, two neighbouring pixels of 16 channels already lie as
one pixel of 32, so twice the arithmetic on that view takes a fraction of the time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PairedConv(nn.Conv2d):
    """A frozen 3×3 convolution that keeps its size and its 16 channels."""

    forward_filters: Tensor
    backward_filters: Tensor
    paired_bias: Tensor | None

    @staticmethod
    def suits(part: nn.Module) -> bool:
        return (
            type(part) is nn.Conv2d
            and part.weight.shape == (16, 16, 3, 3)
            and (part.stride, part.padding, part.dilation, part.groups) == ((1, 1), (1, 1), (1, 1), 1)
            and part.padding_mode == "zeros"
        )

    @torch.no_grad()
    def refresh(self) -> None:
        """Call after the weights change."""
        taps = F.pad(self.weight, (2, 2))
        # Left and right output × channels × left and right input × channels × 3 × 3.
        blocks = torch.stack([taps[..., 1:], taps[..., :-1]]).unflatten(-1, (3, 2)).movedim(5, 2)
        filters = blocks.reshape(32, 32, 3, 3)
        self.forward_filters = filters.contiguous(memory_format=torch.channels_last)
        self.backward_filters = filters.transpose(0, 1).flip(2, 3).contiguous(memory_format=torch.channels_last)
        self.paired_bias = None if self.bias is None else self.bias.repeat(2)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[3] % 2:
            return super().forward(x)
        return _OnPairs.apply(x.to(self.weight.dtype), self.forward_filters, self.backward_filters, self.paired_bias)


class _OnPairs(torch.autograd.Function):
    """Plain views would do, but an in-place ReLU on a view makes autograd copy the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, transposed: Tensor, bias: Tensor | None) -> Tensor:
        ctx.filters = transposed, filters
        count, channels, height, width = x.shape
        pairs = x.movedim(1, 3).reshape(count, height, width // 2, 2 * channels).movedim(3, 1)
        result = F.conv2d(pairs, filters, bias, padding=1)
        return result.movedim(1, 3).reshape(count, height, width, channels).movedim(3, 1).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _OnPairs.apply(gradient, *ctx.filters, None), None, None, None
