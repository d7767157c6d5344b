"""What stands between a module and its gradients: checkpointing, and quantised layers."""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from heatproof.errors import InputError
from heatproof.models.outputs import Reader

_REENTRANT = (
    "The model uses re-entrant gradient checkpointing, which gives no gradient by a layer or an image. "
    "Turn checkpointing off, or pass use_reentrant=False."
)
_QUANTISED = (
    "The model has quantised layers, which have no gradient. Use the model as it was before quantisation, "
    "or an explainer that needs no gradient, such as 'rise'."
)


class Obstacles(TorchFunctionMode):
    """Watches a first pass for them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.checkpointed = False
        homes = (type(part).__module__ for part in module.modules())
        self.refusal = _QUANTISED if any(home.startswith("torch.ao.nn.quantized") for home in homes) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.conv2d, nn.functional.linear):
            for frame, _ in traceback.walk_stack(None):
                if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                    self.checkpointed = True
                    self.refusal = _REENTRANT if frame.f_code.co_name == "forward" else self.refusal
        return func(*args, **(kwargs or {}))

    def around(self, reader: Reader) -> Reader:
        """For later passes. A gradient that would be wrong is refused only when it is asked for."""
        if self.refusal:
            return partial(_read_refusing_gradients, self.refusal, reader)
        return partial(_read_keeping_activations, reader) if self.checkpointed else reader


def _read_refusing_gradients(refusal: str, reader: Reader, module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    def refuse(_: Tensor) -> NoReturn:
        raise InputError(refusal)

    scores = reader(module, inputs)
    if torch.is_grad_enabled():
        scores = scores + 0 * inputs.flatten(1)[:, :1]  # a model that is quantised throughout leaves no graph at all
    if scores.requires_grad:
        scores.register_hook(refuse)
    return scores


def _read_keeping_activations(reader: Reader, module: Callable[[Tensor], Any], inputs: Tensor) -> Tensor:
    with _KeepingActivations():
        return reader(module, inputs)


class _KeepingActivations(TorchFunctionMode):
    """Overrides a checkpoint, whose second run would be without heatproof's hooks and evaluation mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return func(*args, **(kwargs or {}))
