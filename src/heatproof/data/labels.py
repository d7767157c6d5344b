"""Labels as users write them, and their match to a model's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.data.pixels import as_tensor
from heatproof.errors import InputError, listing


def read_labels(labels: Any) -> tuple[Tensor, tuple[str, ...] | None]:
    """Class numbers, with the sorted names that they index if the labels were text."""
    if not isinstance(labels, Tensor) and np.asarray(labels).dtype.kind in "US":
        names, indices = np.unique(np.asarray(labels).astype(str), return_inverse=True)
        return torch.from_numpy(indices).flatten(), tuple(names.tolist())
    numbers = as_tensor(labels).double()
    if numbers.ndim == 2 and numbers.shape[1] == 1:
        numbers = numbers[:, 0]
    elif numbers.ndim == 2 and ((numbers == 0) | (numbers == 1)).all() and (numbers.sum(1) == 1).all():
        numbers = numbers.argmax(1).double()
    if numbers.ndim != 1:
        raise InputError(f"Labels must be one whole number per image; these are shaped {tuple(numbers.shape)}.")
    if len(broken := numbers[numbers != numbers.round()]):
        raise InputError(f"Labels must be one whole number per image, but one is {broken[0]:g}.")
    return numbers.long(), None


def match_labels(data: ImageSet, classes: Sequence[str] | None, count: int) -> ImageSet:
    """The same images, labelled with the model's own class numbers."""
    if data.labels is None:
        return replace(data, classes=tuple(classes) if classes else None)
    labels = data.labels
    numbers = _model_numbers(data, classes, count)
    limit = count if numbers is None else len(numbers)
    _require_range(labels, limit, data)
    if numbers is not None:
        labels = torch.tensor(numbers)[labels]
        _require_range(labels, count, data)
    if classes or not data.classes:
        return replace(data, labels=labels, classes=tuple(classes) if classes else None, labelled_by_name=False)
    names = list(map(str, range(count)))
    for number, name in zip(numbers or range(count), data.classes):
        if 0 <= number < count:
            names[number] = name
    return replace(data, labels=labels, classes=tuple(names), labelled_by_name=False)


def _require_range(labels: Tensor, count: int, data: ImageSet) -> None:
    if len(wrong := ((labels < 0) | (labels >= count)).nonzero()):
        row = int(wrong[0])
        raise InputError(
            f"Label {int(labels[row])} of image {data.name(row)} is out of range: classes run from 0 to {count - 1}."
        )


def _model_numbers(data: ImageSet, classes: Sequence[str] | None, count: int) -> list[int] | None:
    """The model's number for each of the data's classes, or None where the labels are such numbers already."""
    if not data.classes:
        return None
    known = _numbers_by_name(classes or (), count)
    strangers = [name for name in data.classes if len(known[_key(name)]) != 1]
    if not strangers:
        return [min(known[_key(name)]) for name in data.classes]
    if not data.labelled_by_name and (not classes or len(data.classes) == count):
        return None
    if all(re.fullmatch(r"-?\d+(\.0+)?", name) for name in data.classes):
        return [int(float(name)) for name in data.classes]
    if classes:
        raise InputError(
            f"These classes in {data.source} do not name exactly one class of the model: {listing(strangers)}. "
            f"The model has {listing(classes)}. Rename them, use class numbers, or give --classes."
        )
    if len(data.classes) != count:
        raise InputError(
            f"{data.source} has {len(data.classes)} classes ({listing(data.classes)}), but the model has {count} and "
            "does not name them. Give all its class names in order with --classes, or use class numbers."
        )
    return None


def _numbers_by_name(classes: Sequence[str], count: int) -> defaultdict[str, set[int]]:
    known = defaultdict(set)
    for number, name in enumerate(classes):
        for synonym in (name, *name.split(",")):
            known[_key(synonym)].add(number)
    if count == 1000 and (not classes or classes[0].startswith("tench")):
        from timm.data import ImageNetInfo

        known.update({wordnet_id: {number} for number, wordnet_id in enumerate(ImageNetInfo().label_names())})
    return known


def _key(name: str) -> str:
    name = unicodedata.normalize("NFC", name)  # macOS stores the accents in folder names apart from their letters
    return re.sub(r"[\s_/-]+", " ", name).strip().casefold() if not re.fullmatch(r"-\d+", name) else name
