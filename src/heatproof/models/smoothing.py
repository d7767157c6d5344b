"""Softplus in place of ReLU, however the module spells it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SmoothReLUs(TorchFunctionMode):
    """Gives ReLU the curvature of softplus, without which an input-gradient map has no derivative.

    With `exact`, values and slopes stay ReLU's own, so logits and maps are the real model's and only second
    derivatives come from the stand-in. Without, it is softplus throughout: the papers' "β smoothing".
    """

    def __init__(self, beta: float, exact: bool = True) -> None:
        super().__init__()
        self.beta, self.exact = beta, exact

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        kind = name.removesuffix("_")
        if kind not in ("relu", "relu6", "hardtanh", "leaky_relu", "hardsigmoid") or not args:
            return func(*args, **kwargs)
        in_place = kwargs.get("inplace") or kind != name
        x = args[0].clone() if in_place else args[0]
        if kind == "relu":
            result = self._relu(x)
        elif kind == "leaky_relu":
            slope = args[1] if len(args) > 1 else kwargs.get("negative_slope", 0.01)
            result = slope * x + (1 - slope) * self._relu(x)
        elif kind == "hardsigmoid":
            result = self._clamp(x + 3, 0, 6) / 6
        else:
            limits = args[1:3] or (kwargs.get("min_val", -1), kwargs.get("max_val", 1))
            result = self._clamp(x, *((0, 6) if kind == "relu6" else limits))
        return args[0].copy_(result) if in_place else result

    def _relu(self, x: Tensor) -> Tensor:
        return _CurvedReLU.apply(x, self.beta) if self.exact else F.softplus(x, self.beta)

    def _clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return low + self._relu(x - low) - self._relu(x - high)


class _CurvedReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, beta: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.beta = beta
        return x.clamp_min(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Gate.apply(gradient, *ctx.saved_tensors, ctx.beta), None


class _Gate(torch.autograd.Function):
    """ReLU's backward pass, differentiated as softplus's would be."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, x: Tensor, beta: float) -> Tensor:
        ctx.save_for_backward(gradient, x)
        ctx.beta = beta
        return torch.ops.aten.threshold_backward(gradient, x, 0)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
        gradient, x = ctx.saved_tensors
        by_x = torch.ops.aten.sigmoid_backward(outer * gradient, (x * ctx.beta).sigmoid()) * ctx.beta
        return torch.ops.aten.threshold_backward(outer, x, 0), by_x, None
