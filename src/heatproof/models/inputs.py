"""Fitting a user's model and data to each other, before any long work starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.data.classnames import name_key
from heatproof.data.imageset import ImageSet
from heatproof.data.labels import is_one_hot, match_labels
from heatproof.data.multilabel import find_findings, match_findings
from heatproof.data.pixels import MAX_INPUT_PIXELS
from heatproof.data.sources import open_data
from heatproof.errors import InputError, listing, unknown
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
    multi_label: bool = False
    """`classes` are labels, each a yes-or-no decision of its own. Only a `decision` can be explained or attacked."""

    def decision(self, label: int | str) -> "Inputs":
        """One label of a multi-label model, as a classifier and data with the classes "not LABEL" and "LABEL"."""
        if not self.multi_label:
            raise InputError("The model is not multi-label, so there is no label to choose.")
        number = _number("label", label, self.classes)
        data = self.data.decision(number).noting(label=self.classes[number])
        model = self.model.decision(number)
        model.classes = data.classes
        return Inputs(model, data, data.read(slice(2), self.probe.device), data.classes or ())

    def class_number(self, name: int | str) -> int:
        return _number("class", name, self.classes)

    def describe(self) -> dict[str, Any]:
        preprocessing, architecture = self.data.preprocessing, self.model.architecture
        return {
            "model": os.path.basename(architecture["name"]) if architecture else type(self.model.module).__name__,
            "weights": self.model.fingerprint()[:12],
            "mean": [round(value, 6) for value in self.model.mean.flatten().tolist()],
            "std": [round(value, 6) for value in self.model.std.flatten().tolist()],
            "classes": len(self.classes),
            "data": self.data.source,
            "images": len(self.data),
            "shape": list(self.probe.shape[1:]),
            "resizing": preprocessing.describe(),
            "labels": "the model's own predictions" if self.data.labels is None else "given",
            **self.data.describe(),
        }


def ready(model: Model, device: Device = None) -> Classifier:
    classifier = as_classifier(model) if isinstance(model, nn.Module) else load(model)
    return classifier.on(pick_device(classifier.device if device is None else device))


def prepare(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    device: Device = None,
    limit: int | None = None,
    seed: int = 0,
    balanced: bool = False,
    split: str = "test",
    labelled: bool = True,
    read_ahead: bool = True,
    label: int | str | None = None,
    multi_label: bool = False,
    window: Sequence[float] | None = None,
) -> Inputs:
    """With `read_ahead`, a bad image is found now and not hours into the work.

    `label` says that the model is multi-label, and picks one decision. Without it such a model is refused, unless the
    caller will take its decisions one by one and says so with `multi_label`.
    """
    classifier = ready(model, device)
    data = open_data(images, labels, split, window=window, need_labels=labelled)
    fitted, probe, count = _fit(classifier, data.sample(limit, seed))
    if classifier.classes and len(classifier.classes) != count:
        raise InputError(f"The model has {count} classes, but {len(classifier.classes)} class names were given.")
    # All the labels are matched, since a sample of them could pass for another kind.
    data, several = _match(classifier, replace(data, preprocessing=fitted.preprocessing), count, label, labelled)
    data = data.sample(limit, seed, balanced)
    inputs = Inputs(classifier, data, probe, data.classes or tuple(map(str, range(count))), several)
    if label is not None:
        inputs = inputs.decision(label)
    elif several and not multi_label:
        raise InputError(
            "The model is multi-label, or the data gives an image several labels, so each is a yes-or-no decision of "
            f"its own. Choose one with --label: {listing(inputs.classes, 20)}."
        )
    for _ in inputs.data.batches(max(1, 2**21 // probe[0].numel()), device=None) if read_ahead else ():
        pass  # reading an image checks it
    return inputs


def _match(
    model: Classifier, data: ImageSet, count: int, label: int | str | None, labelled: bool
) -> tuple[ImageSet, bool]:
    """The data in the model's class order, and whether the two are multi-label."""
    classes, declared = model.classes, model.multi_label or label is not None
    if model.label is not None:
        if labelled and data.multi_label:
            raise InputError("This model decides one label. Give labels of 0 and 1, or the whole model and `label`.")
        data = replace(data, several_positives=False)
    data = find_findings(data, classes, count, declared)
    if not labelled:
        names = data.classes if data.multi_label and len(data.classes or ()) == count else None
        return replace(data, labels=None, classes=classes or names), declared or data.several_positives
    if not (declared or data.multi_label):
        return match_labels(data, classes, count), False
    yes_or_no = label is not None and not data.multi_label and (classes or str(label).isdecimal())
    number = _number("label", label, classes or tuple(map(str, range(count)))) if yes_or_no else None
    matched = match_findings(data, classes, count, number)
    if declared or matched.labels is None:
        return matched, True
    if len(data.label_columns) > count and is_one_hot(matched.labels):  # the further columns were not labels
        return replace(matched, labels=matched.labels.argmax(1), label_columns=(), several_positives=False), False
    if not data.several_positives:
        row = int(((matched.labels == 1).sum(1) != 1).int().argmax())
        raise InputError(
            f"Image {data.name(row)} has no sure label, and none has several. Label every image or, if the model is "
            "multi-label, choose a label with --label."
        )
    return matched, True


def _number(kind: str, name: int | str | None, names: Sequence[str]) -> int:
    for spelling in (str, name_key):
        if isinstance(name, str) and spelling(name) in (spelt := list(map(spelling, names))):
            return spelt.index(spelling(name))
    if not (str(name).isdecimal() and int(str(name)) < len(names)):
        raise unknown(kind, name, names)
    return int(str(name))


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
        stated = model.preprocessing.channels or (len(model.mean) if len(model.mean) > 1 else None)
        counts = [stated] if stated else list(dict.fromkeys([data.preprocessing.channels, *data.other_channels]))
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
        if broken := (~logits.isfinite().all(1)).nonzero().flatten().tolist():
            raise InputError(
                f"The model returns NaN or infinite logits for image {' and '.join(map(data.name, broken))}. "
                "Check its weights, mean and std."
            )
        return option, probe, logits.shape[1]
    shape, cause = failures[0]
    raise InputError(
        f"The model does not take images shaped {shape} (C×H×W): {str(cause).rstrip('.')}. "
        "If it needs another size, give that with --size."
    ) from cause
