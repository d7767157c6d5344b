"""Fitting a user's model and data to each other, before any long work starts."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.data.labels import match_labels
from heatproof.data.pixels import MAX_INPUT_PIXELS
from heatproof.data.sources import open_data
from heatproof.errors import InputError, unknown
from heatproof.models.classifier import Classifier, as_classifier
from heatproof.models.loading import load
from heatproof.runtime.devices import pick_device

Model = nn.Module | str | os.PathLike
Device = str | torch.device | None


@dataclass(frozen=True)
class Inputs:
    model: Classifier
    data: ImageSet
    probe: Tensor
    """The first two images, on the model's device."""
    classes: tuple[str, ...]

    def class_number(self, name: int | str) -> int:
        for spelling in (str, str.casefold):
            if isinstance(name, str) and spelling(name) in (names := list(map(spelling, self.classes))):
                return names.index(spelling(name))
        if not (str(name).isdecimal() and int(name) < len(self.classes)):
            raise unknown("class", name, self.classes)
        return int(name)

    def describe(self) -> dict[str, Any]:
        preprocessing = self.data.preprocessing
        return {
            "model": os.path.basename((self.model.architecture or {}).get("name", type(self.model.module).__name__)),
            "weights": self.model.fingerprint()[:12],
            "mean": [round(value, 6) for value in self.model.mean.flatten().tolist()],
            "std": [round(value, 6) for value in self.model.std.flatten().tolist()],
            "classes": len(self.classes),
            "data": self.data.source,
            "images": len(self.data),
            "shape": list(self.probe.shape[1:]),
            "resizing": preprocessing.describe(),
            "labels": "the model's own predictions" if self.data.labels is None else "given",
        }


def ready(model: Model, device: Device = None) -> Classifier:
    classifier = as_classifier(model) if isinstance(model, nn.Module) else load(model)
    return classifier.on(classifier.device if device is None else pick_device(device))


def prepare(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    device: Device = None,
    limit: int | None = None,
    seed: int = 0,
    split: str = "test",
    labelled: bool = True,
    read_ahead: bool = True,
) -> Inputs:
    """With `read_ahead`, a bad image is found now and not hours into the work."""
    classifier = ready(model, device)
    data = open_data(images, labels, split).sample(limit, seed)
    if not labelled:
        data = replace(data, labels=None)
    data, probe, count = _fit(classifier, data)
    if classifier.classes and len(classifier.classes) != count:
        raise InputError(f"The model has {count} classes, but {len(classifier.classes)} class names were given.")
    data = match_labels(data, classifier.classes, count)
    for _ in data.batches(max(1, 2**21 // probe[0].numel()), device=None) if read_ahead else ():
        pass  # reading an image checks it
    return Inputs(classifier, data, probe, data.classes or tuple(map(str, range(count))))


def first_images(data: ImageSet) -> Tensor:
    _require_size(*(data.preprocessing.size or (1, 1)))
    images = data.read(slice(2))
    _require_size(*images.shape[2:])
    return images


def _require_size(height: int, width: int) -> None:
    if height * width > MAX_INPUT_PIXELS:
        raise InputError(f"Images of {height}×{width} are past the limit of 2048×2048 pixels. Resize them (--size).")


def _fit(model: Classifier, data: ImageSet) -> tuple[ImageSet, Tensor, int]:
    """Frame the images as the model wants them. Most models say whether that is in colour only by failing."""
    options = [data]
    if data.resizable:
        preprocessing = model.preprocessing if model.preprocessing.size else data.preprocessing
        stated = model.preprocessing.channels or (3 if len(model.mean) == 3 else None)
        counts = [stated] if stated else [data.preprocessing.channels, 3, 1]
        options = [replace(data, preprocessing=replace(preprocessing, channels=count)) for count in counts]
    failures = []
    for option in options:
        probe = first_images(option).to(model.device)
        try:
            if {len(model.mean), len(model.std)} - {1, probe.shape[1]}:
                raise ValueError(f"mean has {len(model.mean)} values and std {len(model.std)}")
            with torch.no_grad():
                logits = model(probe)
        except InputError:
            raise
        except Exception as error:
            failures.append((tuple(probe.shape[1:]), error))
            continue
        if not logits.isfinite().all():
            raise InputError("The model returns NaN or infinite logits. Check its weights, mean and std.")
        return option, probe, logits.shape[1]
    shape, cause = failures[0]
    raise InputError(f"The model does not take images shaped {shape} (C×H×W): {cause}") from cause
