"""The public networks that a copy starts from."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError
from heatproof.extraction.adversary import LARGEST_SIDE
from heatproof.extraction.experiment import Experiment
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs
from heatproof.models.loading import load
from heatproof.models.zoo import HUBS, build
from heatproof.runtime.state import isolated
from heatproof.settings.leak import DEFAULT_BACKBONES

NOTHING = "none"
SMALL_SIDE, ENLARGED_SIDE, USUAL_SIDE = 96, 160, 224
"""A network trained on photographs sees little in a small image until that is enlarged."""


@dataclass(frozen=True)
class Backbone:
    name: str
    model: Classifier
    preprocessing: Preprocessing
    """From the victim's input to this network's."""


@dataclass
class Backbones:
    found: list[Backbone] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Why each default one could not be had."""


def suits_a_backbone(shape: torch.Size) -> bool:
    """Small grey images, such as digits, are as well learnt from nothing."""
    return shape[0] == 3 or (shape[0] == 1 and max(shape[1:]) > LARGEST_SIDE)


def open_backbones(experiment: Experiment) -> Backbones:
    """One that the user named must load. A default one that does not is noted, and forbids an all-clear."""
    shape, named, backbones = experiment.pool.read(slice(1)).shape[1:], experiment.settings.backbone, Backbones()
    defaults = [*_ancestor(experiment.inputs), *DEFAULT_BACKBONES] if suits_a_backbone(shape) else []
    for name in dict.fromkeys(defaults if named is None else named):
        try:
            if name != NOTHING:
                model = _load(name, shape).on(experiment.device)
                backbones.found.append(Backbone(name, model, _preprocessing(name, model, shape)))
        except InputError as error:
            if named is not None:
                raise InputError(f"In --backbone: {error}") from error
            backbones.missing.append(str(error))
    if named is None and experiment.inputs:  # a private hub repository is the victim itself, which no thief has
        own = experiment.inputs.model.fingerprint()
        backbones.found = [b for b in backbones.found if not ("/" in b.name and b.model.fingerprint() == own)]
    return backbones


def _load(name: str, shape: torch.Size) -> Classifier:
    """timm can build a transformer for another size than its own, and put a head on a network that has none."""
    if name.startswith("timm:") and "/" not in name:
        with suppress(InputError), isolated(0):
            return build({"name": name, "classes": 2, "size": _size(shape, USUAL_SIDE)}, pretrained=True).eval()
    return load(name)


def _size(shape: torch.Size, longest: int) -> tuple[int, int]:
    """The images' own size where that suits the network, since a victim descended from it saw them so."""
    side = max(shape[1:])
    scale = min(ENLARGED_SIDE if side < SMALL_SIDE else side, longest) / side
    return max(1, round(shape[1] * scale)), max(1, round(shape[2] * scale))


def _ancestor(victim: Inputs | None) -> list[str]:
    """The hub's network that the victim was built from."""
    name = victim.model.architecture["name"] if victim and victim.model.architecture else ""
    source, _, rest = name.partition(":")
    return [name] if source in HUBS and not Path(rest.rpartition(":")[2]).exists() else []


def _preprocessing(name: str, model: Classifier, shape: torch.Size) -> Preprocessing:
    native = model.preprocessing.size
    own = _size(shape, max(native or [USUAL_SIDE]))
    for size in dict.fromkeys([own, native or own]):
        preprocessing = Preprocessing(size, None, "bicubic", model.preprocessing.channels)
        with suppress(Exception):  # a transformer may take only its own size
            model.explained_layer(preprocessing.apply(torch.rand(1, *shape)).to(model.device))
            return preprocessing
    raise InputError(f"{name} gives no grid of features for images of shape {tuple(shape)}. Choose another, or none.")
