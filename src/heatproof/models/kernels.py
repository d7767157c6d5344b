"""Faster CPU kernels for a frozen network's linear layers and attention, however the module spells them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SMALLEST_MATRIX = 2**15


class FrozenKernels(TorchFunctionMode):
    """No gradient reaches a weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and _is_large_product(*args):
            x, *weights = args
            return _Product.apply(x.reshape(-1, x.shape[-1]), *weights).view(*x.shape[:-1], -1)
        if func is F.scaled_dot_product_attention and _is_plain_attention(*args, **kwargs):
            return _attend(*args, kwargs.get("scale"))  # type: ignore[call-arg]
        return func(*args, **kwargs)


def can_speed_up(module: nn.Module) -> bool:
    sizes = (part.weight.numel() for part in module.modules() if isinstance(part, nn.Linear))
    return torch.backends.mkldnn.is_available() and any(size >= SMALLEST_MATRIX for size in sizes)


def _is_large_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """A weight that is computed in the pass may depend on the image, and then needs its gradient."""
    stored = all(type(each) is nn.Parameter for each in (weight, bias) if each is not None)
    return (
        stored and weight.ndim == 2 and weight.numel() >= SMALLEST_MATRIX and x.dtype == weight.dtype == torch.float32
    )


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
