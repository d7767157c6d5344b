"""`heatproof.load`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from heatproof.data.preprocessing import Preprocessing
from heatproof.data.sources import EXAMPLE
from heatproof.errors import InputError, require_counts
from heatproof.models.architectures import is_built_in
from heatproof.models.checkpoints import StateDict, load_weights, read_weights
from heatproof.models.classifier import Classifier, Statistic, as_classifier
from heatproof.models.saving import read_description, stored_architecture
from heatproof.models.zoo import HUBS, build
from heatproof.runtime.state import isolated

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".th", ".ckpt", ".bin")


def load(
    model: str | os.PathLike | nn.Module = "example",
    weights: str | os.PathLike | None = None,
    *,
    mean: Statistic = None,
    std: Statistic = None,
    layer: str | None = None,
    classes: Sequence[str] | None = None,
    size: tuple[int, int] | None = None,
) -> Classifier:
    """Load any `--model` form. The keywords override what the model says of itself."""
    if not isinstance(model, str | os.PathLike | nn.Module) or not isinstance(weights, str | os.PathLike | None):
        raise InputError("The model must be a torch.nn.Module, a name or a path, and its weights a path.")
    name = None if isinstance(model, nn.Module) else os.fspath(model)
    if name == "example":
        name = str(EXAMPLE / "model.safetensors")
    file = Path(name).expanduser() if name and name.endswith(CHECKPOINT_SUFFIXES) else None
    path = Path(weights).expanduser() if weights else file
    with isolated():
        state = read_weights(path) if path else None
        description = read_description(path) if path else None
        if isinstance(model, nn.Module):
            found = as_classifier(model).clone() if state else as_classifier(model)
        elif file:
            if file != path:
                read_weights(file)
            own = read_description(file)
            found, description = build(stored_architecture(own, file), pretrained=False), description or own
        elif description and (description["architecture"] or {}).get("name") == name:
            found = build(description["architecture"], pretrained=False)
        else:
            found = _named(str(name), state)
        if state and path:
            load_weights(found.module, state, path)
        if description:
            found = _described(found, description)
        found = adjusted(found, mean=mean, std=std, layer=layer, classes=classes, size=size)
        return found if isinstance(model, nn.Module) else found.eval()


def adjusted(model: Classifier, size: tuple[int, int] | None = None, **changes: Any) -> Classifier:
    """The same module with other settings. None keeps a setting."""
    settings = {
        name: getattr(model, name) for name in ("mean", "std", "layer", "classes", "preprocessing", "architecture")
    }
    settings |= {name: value for name, value in changes.items() if value is not None}
    if size:
        require_counts(size=min(size))
        settings["preprocessing"] = replace(settings["preprocessing"], size=tuple(size))
    return Classifier(model.module, **settings)


def _named(name: str, state: StateDict | None) -> Classifier:
    architecture: dict[str, Any] = {"name": name}
    if state and (is_built_in(name) or name.partition(":")[0] in HUBS):
        architecture |= _head_and_stem(state, is_built_in(name))
    model = build(architecture, pretrained=not state)
    if name.startswith("resnet") and architecture.get("channels") == 3:
        model.preprocessing = Preprocessing((32, 32))
    return model


def _head_and_stem(state: StateDict, with_channels: bool) -> dict[str, int]:
    """A fine-tuned checkpoint has its own number of classes."""
    matrices = {name: tensor for name, tensor in state.items() if tensor.ndim >= 2}
    heads = [name for name in matrices if any(part in name.split(".") for part in _HEAD_NAMES) and "blocks" not in name]
    heads = [name for name in heads if not name.startswith("Aux")] or list(matrices)
    found = {"classes": len(matrices[max(heads, key=_head_order)])} if heads else {}
    stems = [tensor.shape[1] for tensor in matrices.values() if tensor.ndim == 4]
    return found | ({"channels": min(stems)} if with_channels and stems else {})


_HEAD_NAMES = ("linear", "fc", "classifier", "head", "heads")


def _head_order(name: str) -> tuple[bool, str]:
    """safetensors sorts its keys, so the last layer is known by name alone."""
    return not any(early in name for early in ("pre_logits", "features", "stages")), name


def _described(model: Classifier, description: dict[str, Any]) -> Classifier:
    preprocessing = description["framing"]
    settings = {name: description[name] for name in ("mean", "std", "layer", "classes")}
    return adjusted(
        model,
        preprocessing=Preprocessing(**preprocessing | {"size": preprocessing["size"] and tuple(preprocessing["size"])}),
        **settings,
    )


def load_like(model: Classifier, name: str) -> Classifier:
    """Any `--model` form, where a bare checkpoint is taken as other weights for `model`."""
    path = Path(name).expanduser()
    if name.endswith(CHECKPOINT_SUFFIXES):
        read_weights(path)
        if not (read_description(path) or {}).get("architecture"):
            return load(model, path)
    return load(name)
