"""PyTorch's Dataset and DataLoader."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate

from heatproof.data.imageset import ImageSet
from heatproof.data.labels import label_field, labelled, read_labels
from heatproof.data.pictures import from_pillow
from heatproof.data.pixels import as_tensor, plain, to_pixels
from heatproof.errors import InputError

IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x")

Batch = tuple[Tensor, Any]


def from_dataset(source: Any, need_labels: bool = True) -> ImageSet:
    collate, unpack = partial(_collate, need_labels=need_labels), partial(_unpack, need_labels=need_labels)
    loader = source if isinstance(source, DataLoader) else DataLoader(source, 64, collate_fn=collate)
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None:
        read, count, labels = _spooled(map(unpack, loader))
    else:
        read, count, labels = _indexed(loader, unpack)
    data = ImageSet(
        lambda at, preprocessing: preprocessing.apply(read(at)), torch.arange(count), source=type(dataset).__name__
    )
    data = replace(data, steady=False)
    with suppress(*() if need_labels else (InputError,)):
        data = labelled(data, labels)
    while isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        if len({_classes(part) for part in parts}) > 1:
            raise InputError("The joined data sets have different classes, so their labels do not mean the same.")
        dataset = parts[0]
    classes = _classes(dataset)
    if data.classes or not classes or len(data.label_columns) not in (0, len(classes)):
        return data
    # ImageFolder numbers whichever folders it finds, so its labels follow the model's only if it found them all.
    return replace(data, classes=classes, label_kind="ImageFolder" if hasattr(dataset, "samples") else "numbers")


def _classes(dataset: Any) -> tuple[str, ...]:
    """The names that a data set's labels index. Labels that it has renumbered stand as they are."""
    names = getattr(dataset, "classes", None)
    if not isinstance(names, Iterable):
        return ()
    names = list(names)
    numbers = getattr(dataset, "class_to_idx", None) or {}
    transform = getattr(dataset, "target_transform", None) or int
    try:
        given = read_labels([np.asarray(transform(numbers.get(name, at))) for at, name in enumerate(names)])[0]
    except Exception:  # the transform is for targets of another form
        return ()
    return tuple(map(str, names)) if given.tolist() == list(range(len(names))) else ()


def _indexed(loader: DataLoader, unpack: Callable[[Any], Batch]) -> tuple[Callable[[list[int]], Tensor], int, Any]:
    order = [index for batch in loader.batch_sampler or () for index in batch]

    def read(positions: Iterable[int]) -> Batch:
        items = [loader.dataset[order[at]] for at in positions]
        try:
            return unpack(loader.collate_fn(items))
        except RuntimeError as error:
            raise InputError(f"The data set's images must share one size; resize them. ({error})") from error

    labels = [read(range(start, min(start + 64, len(order))))[1] for start in range(0, len(order), 64)]
    return lambda positions: read(positions)[0], len(order), _joined(labels)


def _spooled(batches: Iterable[Batch]) -> tuple[Callable[[list[int]], Tensor], int, Any]:
    """A stream can be read only once and in order, so it goes to a nameless file."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the data set)
    labels, count, shape = [], 0, None
    for images, batch_labels in batches:
        if shape not in (None, images.shape[1:]):
            raise InputError("The data set's images must share one size; resize them.")
        file.write(images.numpy().tobytes())
        labels.append(batch_labels)
        count, shape = count + len(images), images.shape[1:]
    file.flush()
    whole = (count, *(shape or ()))
    return lambda at: as_tensor(np.memmap(file, np.float32, "r", shape=whole)[at]), count, _joined(labels)


def _joined(labels: list[Any]) -> Any:
    if all(batch is None for batch in labels):
        return None
    return [label for batch in labels for label in ([None] if batch is None else batch)]


def _collate(items: list[Any], need_labels: bool) -> Batch:
    images, labels = zip(*(_fields(item, need_labels) for item in items))
    stacked = default_collate([_image(image) for image in images])
    return stacked, None if all(label is None for label in labels) else _Labels(map(_label, labels))


class _Labels(list):
    """One label for each image. PyTorch's own collation turns labels that are lists the other way round."""


def _image(image: Any) -> Any:
    if isinstance(image, Image.Image):
        return from_pillow(image).read()[0][0]
    return plain(image) if isinstance(image, Tensor) else image


def _label(label: Any) -> Any:
    """As plain numbers, which hold on to no batch. A mask stays as it is, to be refused by its shape."""
    if not isinstance(label, Tensor | np.ndarray):
        return label
    label = label.squeeze() if label.ndim else label
    return label.tolist() if label.ndim < 2 else label


def _fields(item: Any, need_labels: bool) -> tuple[Any, Any]:
    if isinstance(item, tuple | list):
        image, label = item[0], item[1] if len(item) > 1 else None
    elif isinstance(item, Mapping):
        if (key := next((key for key in IMAGE_KEYS if key in item), None)) is None:
            raise InputError(f"The data set's items need an 'image' key, but have {list(item)}.")
        image, label = item[key], {name: value for name, value in item.items() if name not in IMAGE_KEYS}
    else:
        image, label = item, None
    if isinstance(label, Mapping):
        fields, label = {str(name): value for name, value in label.items()}, None
        with suppress(*() if need_labels else (InputError,)):
            label = fields.get(label_field(fields, "The data set") or "")
    return image, label


def _unpack(batch: Any, need_labels: bool) -> Batch:
    images, labels = _fields(batch, need_labels)
    if not hasattr(images, "ndim") or images.ndim != 4:
        found = f"shaped {tuple(images.shape)}" if hasattr(images, "shape") else f"a {type(images).__name__}"
        raise InputError(f"The data set must give C×H×W images, but a batch is {found}.")
    if type(labels) is list and all(getattr(part, "shape", None) == (len(images),) for part in labels):
        labels = torch.stack([as_tensor(part) for part in labels], 1)
    if labels is not None and not isinstance(labels, _Labels):
        labels = labels.tolist() if getattr(labels, "ndim", 0) == 1 else [*map(_label, labels)]
    return to_pixels(images).cpu(), labels
