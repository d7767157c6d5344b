"""`heatproof.load`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import nn

from heatproof.data.preprocessing import Preprocessing
from heatproof.data.sources import EXAMPLE
from heatproof.errors import InputError, require_counts
from heatproof.models.architectures import Architecture, is_built_in
from heatproof.models.checkpoints import Checkpoint, read_checkpoint
from heatproof.models.classifier import Classifier, Statistic, as_classifier
from heatproof.models.from_transformers import portable_names
from heatproof.models.model_file import Description, installed_library, read_description, stored_architecture
from heatproof.models.weights import load_weights
from heatproof.models.zoo import build, restore
from heatproof.runtime.state import isolated

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".pth.tar", ".pt2", ".th", ".ckpt", ".bin")
SETTINGS = ("mean", "std", "layer", "classes", "preprocessing", "architecture", "multi_label", "softplus")


def load(
    model: str | os.PathLike | nn.Module = "example",
    weights: str | os.PathLike | None = None,
    *,
    mean: Statistic = None,
    std: Statistic = None,
    layer: str | None = None,
    classes: Sequence[str] | None = None,
    size: int | tuple[int, int] | None = None,
    multi_label: bool | None = None,
) -> Classifier:
    """Load any `--model` form. The keywords override what the model says of itself."""
    if not isinstance(model, str | os.PathLike | nn.Module) or not isinstance(weights, str | os.PathLike | None):
        raise InputError("The model must be a torch.nn.Module, a name or a path, and its weights a path.")
    size = _sides(size)
    with isolated():
        checkpoint, description = _read(weights) if weights else (None, None)
        if isinstance(model, nn.Module):
            found = as_classifier(model).clone() if checkpoint else as_classifier(model)
            if checkpoint:
                load_weights(found.module, checkpoint)
        else:
            name = str(EXAMPLE / "model.safetensors") if model == "example" else os.fspath(model)
            if name.endswith(CHECKPOINT_SUFFIXES):
                own_weights, own = _read(name)
                found = _restored(stored_architecture(own, own_weights.path), checkpoint or own_weights, own)
                if own and checkpoint and not description:
                    own = replace(own, logits=None)  # those were of its own weights
                checkpoint, description = checkpoint or own_weights, description or own
            else:
                found = _named(name, checkpoint, description, size)
        if checkpoint and description:
            found = _described(found, replace(description, layer=None) if layer else description, checkpoint)
        found = adjusted(found, mean=mean, std=std, layer=layer, classes=classes, size=size, multi_label=multi_label)
    if found.preprocessing.transform and not found.preprocessing.size:
        raise InputError(
            f"The preprocessing of {model} ({found.preprocessing.transform.describe()}) gives each picture a size of "
            "its own, and an audit needs one for all. Choose it with --size."
        )
    return found if isinstance(model, nn.Module) else found.eval()


def load_like(model: Classifier, name: str) -> Classifier:
    """Any `--model` form, where a bare checkpoint is taken as other weights for `model`."""
    if name.endswith(CHECKPOINT_SUFFIXES):
        description = _read(name)[1]
        if not (description and description.architecture):
            return load(adjusted(model, softplus=0), name)  # only a file's own description makes it softplus
    return load(name)


def adjusted(model: Classifier, size: int | tuple[int, int] | None = None, **changes: Any) -> Classifier:
    """The same module with other settings. None keeps a setting."""
    settings = {name: getattr(model, name) for name in SETTINGS}
    settings |= {name: value for name, value in changes.items() if value is not None}
    if size is not None:
        settings["preprocessing"] = replace(settings["preprocessing"], size=_sides(size))
    changed = Classifier(model.module, **settings)
    if model.label is not None:
        changed.label, changed._labels = model.label, model._labels
    return changed


def architecture_for(name: str, size: Any) -> Architecture:
    """timm builds a transformer for one size of image, so it must be told."""
    sides = _sides(size) if name.startswith("timm:") else None
    return {"name": name, "size": sides} if sides else {"name": name}


def _sides(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = [size, size] if isinstance(size, Integral) else size
    if not isinstance(sides, list | tuple) or len(sides) != 2 or None in sides:
        raise InputError(f"The size must be one whole number, or the height and the width, but is {size!r}.")
    for side in sides:
        require_counts(size=side)
    return int(sides[0]), int(sides[1])


def _read(file: str | os.PathLike) -> tuple[Checkpoint, Description | None]:
    checkpoint = read_checkpoint(Path(file).expanduser())
    description = read_description(checkpoint.path)
    return replace(checkpoint, portable_names=description.portable_names) if description else checkpoint, description


def _named(
    name: str, checkpoint: Checkpoint | None, description: Description | None, size: tuple[int, int] | None
) -> Classifier:
    architecture = architecture_for(name, size)
    if description and description.architecture and description.architecture["name"] == name:
        architecture = description.architecture
    model = _restored(architecture, checkpoint, description) if checkpoint else build(architecture, pretrained=True)
    if is_built_in(name) and name != "small-cnn" and model.architecture and model.architecture.get("channels") == 3:
        model.preprocessing = Preprocessing((32, 32))
    return model


def _restored(architecture: Architecture, checkpoint: Checkpoint, description: Description | None) -> Classifier:
    try:
        return restore(architecture, checkpoint)
    except InputError as error:
        installed = installed_library(architecture)
        if installed and description and description.library not in (None, installed):
            raise InputError(f"{error} It was saved with {description.library}, and this is {installed}.") from error
        raise


def _described(model: Classifier, description: Description, checkpoint: Checkpoint) -> Classifier:
    model = adjusted(
        model,
        mean=description.mean,
        std=description.std,
        layer=description.layer and _layer_now(model.module, description.layer, checkpoint),
        classes=description.classes,
        preprocessing=description.framing,
        multi_label=description.multi_label,
        softplus=description.softplus,
    )
    if description.label is not None:  # the file has the decision's two class names, and not the labels'
        model.label, model._labels = description.label, None
    installed = installed_library(model.architecture)
    if installed and description.library not in (None, installed) and not description.agrees_with(model):
        raise InputError(
            f"{checkpoint.path} was saved with {description.library}, and gives other logits with {installed}. "
            f"Install {description.library} to use it."
        )
    return model


def _layer_now(module: nn.Module, layer: str, checkpoint: Checkpoint) -> str:
    """Another version of transformers may have renamed a layer. It is the part that now holds the same weights."""
    parts = dict(module.named_modules())
    if layer in parts:
        return layer
    stored = {checkpoint.portable_names.get(key, key) for key in checkpoint.weights if key.startswith(f"{layer}.")}
    portable = portable_names(module)
    for name, part in reversed(parts.items()):
        if stored and stored == {portable.get(key, key) for key in part.state_dict(prefix=f"{name}.")}:
            return name
    return layer
