"""Logits, from whatever a module returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heatproof.errors import InputError

Reader = Callable[[Callable[[Tensor], Any], Tensor], Tensor]
"""Calls a module on a batch and returns N×K scores."""


def find_reader(module: Callable[[Tensor], Any], inputs: Tensor) -> Reader:
    """Probabilities saturate and hide gradients, so a module that returns them is read before its softmax."""
    with _Squashes() as squashes:
        scores = _as_returned(module, inputs)
    if squashes.ended_in(scores):
        return _before_squash
    sums_to_one = torch.allclose(scores.float().sum(1), torch.ones(1, device=scores.device), atol=1e-4)
    return _logarithm if scores.shape[1] > 1 and sums_to_one and scores.min() >= 0 else _as_returned


def two_sided(scores: Tensor) -> Tensor:
    """One logit z becomes (-z/2, z/2), which has the same probabilities and gives class 0 a map."""
    return torch.cat([-scores, scores], dim=1) / 2 if scores.shape[1] == 1 else scores


def first_tensor(output: Any) -> Tensor | None:
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping):
        output = next(
            (output[key] for key in ("logits", "out", "output", "scores") if key in output), [*output.values()]
        )
    if isinstance(output, tuple | list):
        return next((item for item in output if isinstance(item, Tensor) and item.ndim), None)
    return output if isinstance(output, Tensor) else None


def _as_returned(module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    output = module(inputs)
    scores = first_tensor(output)
    if scores is None or not scores.is_floating_point():
        raise InputError(f"The model must return logits, but returned {type(output).__name__} without them.")
    if scores.shape[2:].numel() > 1 or (len(inputs) > 1 and scores.shape[:1] != inputs.shape[:1]):
        raise InputError(
            f"The model must return N×classes logits, but {len(inputs)} images gave {tuple(scores.shape)}."
        )
    return scores.reshape(len(inputs), -1)


def _before_squash(module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    with _Squashes() as squashes:
        module(inputs)
    return squashes.calls[-1][0].reshape(len(inputs), -1)


def _logarithm(module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    logs = _as_returned(module, inputs).clamp_min(1e-37).log()
    return logs - logs.mean(1, keepdim=True)


class _Squashes(TorchFunctionMode):
    """Notes the input and output of the last softmax or sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("softmax", "log_softmax", "sigmoid"):
            self.calls = [(args[0], result)]
        return result

    def ended_in(self, scores: Tensor) -> bool:
        return any(out.numel() == scores.numel() and out.flatten().equal(scores.flatten()) for _, out in self.calls)
