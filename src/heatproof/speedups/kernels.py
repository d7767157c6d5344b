"""Faster CPU kernels for the parts of a frozen network, however the module spells them."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from heatproof.speedups import stems, winograd

SMALLEST_MATRIX = 2**15
Purpose = Literal["search", "maps", "pooled maps", "samples"]
"""What a frozen copy serves: an attack, maps that must be the model's own, or scores whose errors average out.

Pooled maps take only a sum over each channel's gradient."""


class FrozenKernels(TorchFunctionMode):
    """No gradient reaches a weight."""

    def __init__(self, purpose: Purpose) -> None:
        super().__init__()
        self.purpose = purpose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and _are_stored(*args[1:]) and _is_large_product(*args[:2]):
            x, *weights = args
            return _Product.apply(x.reshape(-1, x.shape[-1]), *weights).view(*x.shape[:-1], -1)
        if func is F.conv2d and not kwargs and _are_stored(*args[1:3]):
            if stems.gains(*args):
                return stems.Stem.apply(*args[:5])
            if self._bears_winograd(args[0]) and winograd.gains(*args):
                return winograd.Convolution.apply(*args[:3], False)
        if func is F.scaled_dot_product_attention and _is_plain_attention(*args, **kwargs):
            return _attend(*args, kwargs.get("scale"))  # type: ignore[call-arg]
        return func(*args, **kwargs)

    def _bears_winograd(self, x: Tensor) -> bool:
        """It rounds more than a plain convolution does."""
        if self.purpose == "search":  # in bfloat16, that weakens the attack which must keep a map
            return x.requires_grad and x.dtype == torch.float32
        # It breaks the ties of a flat region, so max-pooling would send a map's gradient to other pixels.
        return self.purpose != "maps" and not x.requires_grad


def can_speed_up(module: nn.Module) -> bool:
    return torch.backends.mkldnn.is_available() and any(map(_has_faster_kernel, module.modules()))


def _has_faster_kernel(part: nn.Module) -> bool:
    if is_parametrized(part, "weight"):  # not stored, and reading it would advance a spectral norm in training mode
        return False
    if isinstance(part, nn.Conv2d):
        return winograd.is_wide(part.weight) or stems.is_strided_stem(part.weight, part.stride, part.groups)
    return isinstance(part, nn.Linear) and _is_large(part.weight)


def _are_stored(*weights: Tensor | None) -> bool:
    """A weight that is computed in the pass may depend on the image, and then needs its gradient."""
    return all(type(each) is nn.Parameter for each in weights if each is not None)


def _is_large(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.numel() >= SMALLEST_MATRIX


def _is_large_product(x: Tensor, weight: Tensor) -> bool:
    return _is_large(weight) and x.dtype == weight.dtype == torch.float32


class _Product(torch.autograd.Function):
    """Through oneDNN. PyTorch gives float32 products to MKL, which runs at half speed on AMD's processors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.weight = weight.detach()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Product.apply(gradient, ctx.weight.T, None), None, None


def _is_plain_attention(*tensors: Tensor, scale: float | None = None, **options: Any) -> bool:
    unmasked = len(tensors) == 3 and not any(isinstance(each, Tensor) or each for each in options.values())
    return unmasked and tensors[0].dtype == torch.bfloat16


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """PyTorch's own attention leaves bfloat16 for float32, and takes three times as long with its gradient."""
    return (query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT).softmax(-1) @ value
