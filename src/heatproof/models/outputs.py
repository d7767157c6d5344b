"""Logits, from whatever a module returns."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from heatproof.errors import InputError

Reader = Callable[[Callable[[Tensor], Any], Tensor], Tensor]
"""Calls a module on a batch and returns N×K scores."""


def first_reading(module: Callable[[Tensor], Any], inputs: Tensor) -> tuple[Tensor, Reader, bool]:
    """The scores, how to read them from now on, and whether there are several with a sigmoid each.

    Probabilities saturate and hide gradients, so a module that returns them is read before its softmax.
    """
    with _Squashes() as squashes:
        output = module(inputs)
    # An embedding that is returned beside the logits has been through a linear layer since.
    spot = next((at for at, each in enumerate(_tensors(output)) if all(each is not x for x in squashes.embeddings)), 0)
    scores = _scores(output, spot, inputs)
    where = "squashed" if squashes.ended_in(scores) else "linear" if squashes.squashed_by_hand(scores) else None
    if where:
        logits = squashes.last[where].reshape(len(inputs), -1)
        return logits, partial(_read_inside, where), logits.shape[1] > 1 and _is_sigmoid(logits, scores)
    sums_to_one = torch.allclose(scores.float().sum(1), torch.ones(1, device=scores.device), atol=1e-4)
    if scores.shape[1] > 1 and sums_to_one and scores.min() >= 0:
        return _centred_logarithm(scores), partial(_read_logarithm, spot), False
    return scores, partial(_read_returned, spot), False


def two_sided(scores: Tensor) -> Tensor:
    """One logit z becomes (-z/2, z/2), which has the same probabilities and gives class 0 a map."""
    return torch.cat([-scores, scores], dim=1) / 2 if scores.shape[1] == 1 else scores


def first_tensor(output: Any) -> Tensor | None:
    return next(iter(_tensors(output)), None)


def with_tensor(output: Any, old: Tensor, new: Tensor) -> Any:
    if isinstance(output, Tensor):
        return new
    if isinstance(output, dict):
        for key in [key for key, item in output.items() if item is old]:
            output[key] = new
        return output
    items = [new if item is old else item for item in output]
    return output._make(items) if hasattr(output, "_make") else type(output)(items)


def _tensors(output: Any) -> list[Tensor]:
    if hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping):
        named = (output[key] for key in ("logits", "out", "output", "scores") if key in output)
        output = next(named, list(output.values()))
    items = [item for item in output if getattr(item, "ndim", 0)] if isinstance(output, tuple | list) else [output]
    return [item for item in items if isinstance(item, Tensor) and item.is_floating_point()]


def _read_returned(spot: int, module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    return _scores(module(inputs), spot, inputs)


def _scores(output: Any, spot: int, inputs: Tensor) -> Tensor:
    if not (tensors := _tensors(output)):
        raise InputError(f"The model must return logits, but returned {type(output).__name__} without them.")
    scores = tensors[spot]
    if scores.shape[2:].numel() > 1 or (len(inputs) > 1 and scores.shape[:1] != inputs.shape[:1]):
        raise InputError(
            f"The model must return N×classes logits, but {len(inputs)} images gave {tuple(scores.shape)}."
        )
    return scores.reshape(len(inputs), -1)


def _read_inside(where: str, module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    with _Squashes() as squashes:
        module(inputs)
    return squashes.last[where].reshape(len(inputs), -1)


def _read_logarithm(spot: int, module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    return _centred_logarithm(_read_returned(spot, module, inputs))


def _centred_logarithm(probabilities: Tensor) -> Tensor:
    logs = probabilities.clamp_min(1e-37).log()
    return logs - logs.mean(1, keepdim=True)


def _is_sigmoid(logits: Tensor, scores: Tensor) -> bool:
    return torch.allclose(logits.sigmoid().float(), scores.float(), atol=1e-5)


class _Squashes(TorchFunctionMode):
    """Notes the input and result of the last softmax or sigmoid, and of the last linear layers."""

    def __init__(self) -> None:
        super().__init__()
        self.last: dict[str, Tensor] = {}
        self.embeddings: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if args and name in ("softmax", "log_softmax", "sigmoid"):
            self.last |= {"squashed": args[0], "result": result}
        elif name == "linear":
            self.last["linear"] = result
            self.embeddings = [*self.embeddings[-7:], *args[:1]]
        return result

    def ended_in(self, scores: Tensor) -> bool:
        return "result" in self.last and self.last["result"].flatten().equal(scores.flatten())

    def squashed_by_hand(self, scores: Tensor) -> bool:
        logits = self.last.get("linear")
        if logits is None or logits.shape != scores.shape:
            return False
        if logits.equal(scores):
            return False
        shares = (scores if scores.min() >= 0 else scores.exp()).float()  # percentages and logarithms too
        softmax = torch.allclose(logits.softmax(1).float(), shares / shares.sum(1, keepdim=True), atol=1e-5)
        return (softmax and scores.shape[1] > 1) or _is_sigmoid(logits, scores)
