"""Explainers that are not heatproof's: a user's function, or another library's object."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from heatproof.errors import InputError
from heatproof.explainers.base import Explainer, explained_classes
from heatproof.explainers.libraries import LibraryObject, library_object
from heatproof.models.borrowing import in_mode
from heatproof.models.classifier import Classifier, at_least_float32

Function = Callable[[Classifier, Tensor, Tensor, bool], Any]


def foreign_explainer(method: Any) -> Explainer:
    if found := library_object(method):
        own = found.model if isinstance(found.model, nn.Module) else nn.Module()
        names = {part: name for name, part in own.named_modules()}
        layer = names.get(found.layers[0]) if len(found.layers) == 1 else None
        return replace(_explainer(found.name, _calling(found), own), layer=layer)
    if not callable(method):
        raise InputError(
            "An explainer must be a name, a function of (model, images, classes), or an object of Captum, grad-cam, "
            f"TorchCAM or Zennit, not {type(method).__name__}."
        )
    name = getattr(method, "__name__", type(method).__name__)
    return _explainer(name, lambda model, images, classes, _: method(model, images, classes), None)


def with_known_sign(explainer: Explainer, model: Classifier, probe: Tensor) -> Explainer:
    """An explainer that has negative values shows them for the least likely class, if not for the likeliest."""
    if not explainer.foreign or explainer.signed:
        return explainer
    found = explainer(model, probe)
    return replace(explainer, signed=found.signed or explainer(model, probe, found.logits.argmin(1)).signed)


def _explainer(name: str, function: Function, module: nn.Module | None) -> Explainer:
    def compute(
        model: Classifier, images: Tensor, classes: Tensor | None, differentiable: bool
    ) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(differentiable):
            logits = model(images)
        given = images if differentiable and images.requires_grad else images.detach().clone().requires_grad_()
        modules = nn.ModuleList([model.module, *([] if module is None else [module])])
        gradients = {weight: weight.grad for weight in modules.parameters()}
        modules.zero_grad()
        try:
            with torch.enable_grad(), in_mode(modules, False):
                maps = function(model, given, explained_classes(logits, classes), differentiable)
            maps = torch.as_tensor(maps, device=images.device)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(f"The explainer {name} failed: {error!r}") from error
        finally:  # it may have called backward()
            for weight, gradient in gradients.items():
                weight.grad = gradient
        channels_last = maps.ndim == 4 and maps.shape[1] not in (1, images.shape[1]) and maps.shape[3] in (1, 3)
        if maps.ndim not in (3, 4) or channels_last or len(maps) != len(images):
            raise InputError(f"The explainer {name} must return N×H×W or N×C×H×W maps, but gave {tuple(maps.shape)}.")
        maps = at_least_float32(maps).to(images.dtype)
        return logits, maps if maps.ndim == 3 else maps.sum(1)

    return Explainer(name, compute, gradient="unknown", foreign=True, module=module)


def _calling(found: LibraryObject) -> Function:
    standardised: list[bool] = []

    def call(model: Classifier, images: Tensor, classes: Tensor, differentiable: bool) -> Any:
        if not standardised:
            standardised.append(_takes_standardised(found, model, images[:2].detach()))
        inputs = model.standardise(images) if standardised[0] else images
        device = next(found.model.parameters(), inputs).device if isinstance(found.model, nn.Module) else inputs.device
        with _KeepingGraphs() if differentiable else nullcontext():
            return found.attribute(inputs.to(device), classes.to(device), differentiable)

    return call


@torch.no_grad()
def _takes_standardised(found: LibraryObject, model: Classifier, images: Tensor) -> bool:
    """Whether the object was built on the bare module. That is told by its outputs, since it may hold another copy."""
    wanted = model(images).softmax(1)
    for standardised in (False, True):
        with suppress(Exception):
            device = next(found.model.parameters()).device if isinstance(found.model, nn.Module) else images.device
            outputs = found.model((model.standardise(images) if standardised else images).to(device)).to(wanted)
            logs = outputs.log() if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-3 else outputs
            if torch.allclose(logs.log_softmax(1).clamp_min(-20), wanted.log().clamp_min(-20), atol=2e-3):
                return standardised
    raise InputError(
        f"{found.name} was built on a model that gives other outputs than the one under test. "
        "Build it on the same module with the same weights, or on the heatproof.Classifier."
    )


class _KeepingGraphs(TorchFunctionMode):
    """Libraries take their gradients without a graph, and an attack needs to differentiate them again."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keeping = {"create_graph": True, "retain_graph": True} if func is torch.autograd.grad else {}
        return func(*args, **(kwargs or {}) | keeping)
