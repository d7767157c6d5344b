"""`torchvision:` models."""

import json
import math
from typing import Any

from torch import nn

from heatproof.data.library_transforms import LibraryTransform, Normalisation
from heatproof.errors import InputError
from heatproof.models.architectures import Architecture
from heatproof.models.checkpoints import Checkpoint
from heatproof.models.classifier import Classifier
from heatproof.models.library_inputs import checked_preprocessing

AUXILIARY_HEADS = {"inception_v3": ("AuxLogits.fc",), "googlenet": ("aux1.fc2", "aux2.fc2")}


def build(name: str, architecture: Architecture, pretrained: bool, checkpoint: Checkpoint | None) -> Classifier:
    from torchvision import models

    name = name.lower()
    if name not in models.list_models(models):
        raise InputError("torchvision has no such classifier. `torchvision.models.list_models()` gives the names")
    releases = models.get_model_weights(name)
    weights, count = releases.DEFAULT, architecture.get("classes", 1000)
    # What torchvision's builders set only when they load pretrained weights.
    arguments: Any = {}
    if name in AUXILIARY_HEADS:
        auxiliary = checkpoint.find(f"{AUXILIARY_HEADS[name][0]}.weight") is not None if checkpoint else None
        arguments = {
            "transform_input": architecture["arguments"]["transform_input"] if "arguments" in architecture else True,
            "aux_logits": name == "inception_v3" if auxiliary is None else auxiliary,
            "init_weights": not (checkpoint or pretrained),
        }
    elif name.startswith("vit_"):
        side = weights.meta["min_size"][0]
        if checkpoint and (positions := checkpoint.find("encoder.pos_embedding")) is not None:
            side = math.isqrt(positions.shape[1] - 1) * int(name.rpartition("_")[2])
        weights = next((each for each in (weights, *releases) if each.meta["min_size"][0] == side), weights)
        arguments = {"image_size": side}
    if pretrained:
        module = models.get_model(name, weights=weights)
        if count != 1000:
            module = _with_body_of(module, models.get_model(name, num_classes=count, **arguments))
    else:
        module = models.get_model(name, num_classes=count, **arguments)
    # These heads run only in training, so fine-tuning often leaves them at 1,000 classes.
    for head in AUXILIARY_HEADS.get(name, ()):
        if checkpoint and arguments["aux_logits"] and (matrix := checkpoint.find(f"{head}.weight")) is not None:
            module.set_submodule(head, nn.Linear(matrix.shape[1], len(matrix)))
    preset = weights.transforms()
    if "image_size" in arguments and side != preset.crop_size[0]:
        preset = weights.transforms(
            crop_size=side, resize_size=round(side * preset.resize_size[0] / preset.crop_size[0])
        )
    settings = {
        "crop_size": preset.crop_size[0],
        "resize_size": preset.resize_size[0],
        "interpolation": preset.interpolation.value,
    }
    transform = LibraryTransform("torchvision", json.dumps(settings))
    return Classifier(
        module,
        preset.mean,
        preset.std,
        classes=weights.meta["categories"] if count == 1000 else None,
        preprocessing=checked_preprocessing(transform, Normalisation(preset.mean, preset.std), preset),
        architecture=architecture | {"arguments": arguments},
    )


def _with_body_of(trained: nn.Module, fresh: nn.Module) -> nn.Module:
    state = fresh.state_dict()
    state.update({name: tensor for name, tensor in trained.state_dict().items() if tensor.shape == state[name].shape})
    fresh.load_state_dict(state)
    return fresh
