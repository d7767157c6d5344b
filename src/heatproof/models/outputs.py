"""Logits, from whatever a module returns."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from heatproof.errors import InputError, listing
from heatproof.models import embeddings
from heatproof.models.borrowing import watching
from heatproof.models.tracing import Trace

Reader = Callable[[Callable[[Tensor], Any], Tensor], Tensor]
"""Calls a module on a batch and returns N×K scores."""
_LOGITS = ("logits", "out", "output", "scores")
_EMBEDDINGS = ("image_embeds", "pooler_output", "embedding", "embeddings", "features")
_ASIDES = ("last_hidden_state", "hidden_states", "attentions")


def first_reading(module: nn.Module, inputs: Tensor, classes: int | None) -> tuple[Tensor, Reader, bool]:
    """The scores, how to read them from now on, and whether there are several with a sigmoid each.

    Probabilities saturate and hide gradients, so a module that returns them is read before its softmax.
    """
    backbones, features = embeddings.declared_backbones(module), {}
    with watching(backbones, lambda part, _, output: features.update({part: output})), _Squashes() as squashes:
        output = module(inputs)
    if isinstance(output, Mapping) and set(output) & set(_EMBEDDINGS) and set(output) <= {*_EMBEDDINGS, *_ASIDES}:
        raise embeddings.refusal(f"its output holds only {listing(output)}")
    spot = 0
    if len(_tensors(output)) > 1:
        trace, tensors = _traced(module, inputs)
        spot = embeddings.logits_among(tensors, [trace.node(each) for each in tensors], classes)
    scores = _scores(output, spot, inputs)
    for part, embedding in features.items():
        if isinstance(embedding, Tensor) and embedding.flatten().equal(scores.flatten()):
            raise embeddings.refusal(backbones[part])
    if classes is None and scores.shape[1] == squashes.normalised >= embeddings.NARROWEST:
        evidence = f"no layer weighs its {scores.shape[1]} normalised features (if they are logits, name the `classes`)"
        raise embeddings.refusal(evidence)
    where = "squashed" if squashes.ended_in(scores) else "linear" if squashes.squashed_by_hand(scores) else None
    if where:
        logits = squashes.last[where].reshape(len(inputs), -1)
        return logits, partial(_read_inside, where), logits.shape[1] > 1 and _is_sigmoid(logits, scores)
    if scores.min() >= 0 and scores.max() <= 1 + 1e-4:
        several = scores.shape[1] > 1
        if several and torch.allclose(scores.float().sum(1), torch.ones(1, device=scores.device), atol=1e-4):
            return _centred_logarithm(scores), partial(_read_through, _centred_logarithm, spot), False
        if _follows_a_sigmoid(module, inputs, spot):  # inside TorchScript, or averaged over an ensemble
            return _log_odds(scores), partial(_read_through, _log_odds, spot), several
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
        rest = [value for key, value in output.items() if key not in _EMBEDDINGS]
        output = next((output[key] for key in _LOGITS if key in output), rest or list(output.values()))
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


def _read_through(inverse: Callable, spot: int, module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    return inverse(_read_returned(spot, module, inputs))


def _traced(module: nn.Module, inputs: Tensor) -> tuple[Trace, list[Tensor]]:
    with torch.inference_mode(False), torch.no_grad():
        images = inputs[:1].clone()
        with Trace(images) as trace:
            return trace, _tensors(module(images))


def _follows_a_sigmoid(module: nn.Module, inputs: Tensor, spot: int) -> bool:
    trace, tensors = _traced(module, inputs)
    end = trace.node(tensors[spot])
    steps = list(embeddings.last_steps(end, until="sigmoid")) if end else []
    unsquashed = any(node.kind in ("multiply", "resample") for node in steps)  # then the sigmoid is only a gate
    return not unsquashed and any(node.operator == "sigmoid" for node in steps)


def _log_odds(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-37).log() - (1 - probabilities).clamp_min(1e-37).log()


def _centred_logarithm(probabilities: Tensor) -> Tensor:
    logs = probabilities.clamp_min(1e-37).log()
    return logs - logs.mean(1, keepdim=True)


def _is_sigmoid(logits: Tensor, scores: Tensor) -> bool:
    return torch.allclose(logits.sigmoid().float(), scores.float(), atol=1e-5)


class _Squashes(TorchFunctionMode):
    """Notes the input and result of the last softmax or sigmoid, and of the last linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.last: dict[str, Tensor] = {}
        self.normalised = 0
        """The width of the last normalisation, unless a layer has weighed its features since."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if args and name in ("softmax", "log_softmax", "sigmoid"):
            self.last |= {"squashed": args[0], "result": result}
        elif name == "linear":
            self.last["linear"] = result
        if name in ("linear", "conv1d", "conv2d", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum", "cdist"):
            self.normalised = 0
        elif name in ("batch_norm", "group_norm", "layer_norm", "rms_norm", "normalize", "norm") and args:
            self.normalised = args[0].shape[1 if name in ("batch_norm", "group_norm") else -1]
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
