"""The explainer objects of Captum, grad-cam, TorchCAM and Zennit, each called as its library documents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

SEARCH_POINTS = 16
"""An attack integrates a path over this many points. Its results are still judged with the object's own number."""


@dataclass(frozen=True)
class LibraryObject:
    name: str
    model: Any
    """What the user built it on."""
    attribute: Callable[[Tensor, Tensor, bool], Any]
    """That model's inputs, their classes, and whether an attack is searching, to attributions."""
    layers: Any = ()


def library_object(method: Any) -> LibraryObject | None:
    """`method` may also be a Captum object's `attribute`, or a `functools.partial` that sets its arguments."""
    call = method.func if isinstance(method, partial) else method
    owner = getattr(call, "__self__", call)
    adapters = (_ADAPTERS.get(kind.__module__.partition(".")[0]) for kind in type(owner).__mro__)
    adapter = next(filter(None, adapters), None)
    return adapter and adapter(owner, method.keywords if isinstance(method, partial) else {})


def _captum(owner: Any, keywords: dict) -> LibraryObject:
    integrates = "n_steps" in signature(owner.attribute).parameters

    def attribute(inputs: Tensor, classes: Tensor, searching: bool) -> Tensor:
        fewer = {"n_steps": min(SEARCH_POINTS, keywords.get("n_steps", SEARCH_POINTS))} if integrates else {}
        return owner.attribute(inputs, target=classes, **keywords | (fewer if searching else {}))

    model, layer = getattr(owner, "model", owner.forward_func), getattr(owner, "layer", [])
    return LibraryObject(_name("Captum", owner), model, attribute, [layer] if isinstance(layer, nn.Module) else layer)


def _grad_cam(owner: Any, keywords: dict) -> LibraryObject:
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    def attribute(inputs: Tensor, classes: Tensor, _: bool) -> Any:
        return owner(inputs, [ClassifierOutputTarget(number) for number in classes.tolist()], **keywords)

    return LibraryObject(_name("grad-cam", owner), owner.model, attribute, getattr(owner, "target_layers", ()))


def _torchcam(owner: Any, keywords: dict) -> LibraryObject:
    def attribute(inputs: Tensor, classes: Tensor, _: bool) -> Tensor:
        return owner.fuse_cams(owner(classes.tolist(), owner.model(inputs), **keywords))

    layers = [owner.submodule_dict[name] for name in owner.target_names]
    return LibraryObject(_name("TorchCAM", owner), owner.model, attribute, layers)


def _zennit(owner: Any, _: dict) -> LibraryObject:
    def attribute(inputs: Tensor, classes: Tensor, _: bool) -> Tensor:
        return owner(inputs, lambda outputs: torch.eye(outputs.shape[1]).to(outputs)[classes])[1]

    return LibraryObject(_name("Zennit", owner), owner.model, attribute)


def _name(library: str, owner: Any) -> str:
    return f"{library}'s {type(owner).__name__}"


_ADAPTERS = {"captum": _captum, "pytorch_grad_cam": _grad_cam, "torchcam": _torchcam, "zennit": _zennit}
