"""PyTorch's Dataset and DataLoader."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate

from heatproof.data.arrays import labelled
from heatproof.data.imageset import ImageSet
from heatproof.data.pictures import picture_pixels
from heatproof.data.pixels import as_tensor, to_pixels
from heatproof.errors import InputError

Batch = tuple[Tensor, Any]


def from_dataset(source: Any) -> ImageSet:
    loader = source if isinstance(source, DataLoader) else DataLoader(source, 64, collate_fn=_collate)
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None:
        read, count, labels = _spooled(map(_unpack, loader))
    else:
        read, count, labels = _indexed(loader)
    data = ImageSet(
        lambda at, preprocessing: preprocessing.apply(read(at)), torch.arange(count), source=type(dataset).__name__
    )
    data = labelled(replace(data, steady=False), labels)
    while isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        if len({tuple(getattr(part, "classes", ())) for part in parts}) > 1:
            raise InputError("The joined data sets have different classes, so their labels do not mean the same.")
        dataset = parts[0]
    if data.classes is None and (classes := getattr(dataset, "classes", None)):
        # ImageFolder numbers whichever folders it finds, so only their names mean anything.
        return replace(data, classes=tuple(map(str, classes)), labelled_by_name=hasattr(dataset, "samples"))
    return data


def _indexed(loader: DataLoader) -> tuple[Callable[[list[int]], Tensor], int, Any]:
    order = [index for batch in loader.batch_sampler or () for index in batch]

    def read(positions: Iterable[int]) -> Batch:
        items = [loader.dataset[order[at]] for at in positions]
        try:
            return _unpack(loader.collate_fn(items))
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
    return None if not labels or labels[0] is None else np.concatenate(labels)


def _collate(items: list[Any]) -> Any:
    pairs = [_fields(item) for item in items]
    images = [picture_pixels(image)[0] if isinstance(image, Image.Image) else image for image, _ in pairs]
    return default_collate(images), None if pairs[0][1] is None else default_collate([label for _, label in pairs])


def _fields(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image = next((item[key] for key in ("pixel_values", "image", "images", "img") if key in item), None)
        if image is None:
            raise InputError(f"The data set's items need an 'image' key, but have {list(item)}.")
        return image, next((item[key] for key in ("label", "labels", "target") if key in item), None)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _unpack(batch: Any) -> Batch:
    images, labels = _fields(batch)
    if images.ndim != 4:
        raise InputError(f"The data set must give C×H×W images, but a batch is shaped {tuple(images.shape)}.")
    return to_pixels(images).cpu(), labels.cpu().numpy().copy() if isinstance(labels, Tensor) else labels
