"""Whatever the user calls data, as an `ImageSet`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from heatproof.data.arrays import from_arrays, from_npz, from_stored, labelled
from heatproof.data.datasets import from_dataset
from heatproof.data.imageset import ImageSet
from heatproof.data.pictures import from_csv, from_folder
from heatproof.errors import InputError, choose
from heatproof.runtime.files import cache_folder

EXAMPLE = Path(__file__).parents[1] / "example"
STANDARD_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


def open_data(source: Any, labels: Any = None, split: str = "test") -> ImageSet:
    """`split` picks the half of a standard set or of the bundled example."""
    if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "ndim", 0) == 4 and labels is None:
        source, labels = source
    if isinstance(source, Tensor | np.ndarray):
        return from_arrays(source, labels)
    if isinstance(source, str | os.PathLike):
        source = _from_name(os.fspath(source), split)
    elif isinstance(source, DataLoader | Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        source = from_dataset(source)
    if not isinstance(source, ImageSet):
        raise InputError(f"Images must be a tensor, a Dataset, a DataLoader or a path, not {type(source).__name__}.")
    return labelled(source, labels)


def example_data(split: str = "test") -> tuple[Tensor, Tensor | None]:
    """The bundled Fashion-MNIST images and their labels."""
    data = open_data("example", split=choose("split", split, {"train": "train", "test": "test"}))
    return data.read(), data.labels


def has_splits(name: str) -> bool:
    return name == "example" or name.partition(":")[0] in STANDARD_SETS


def _from_name(text: str, split: str) -> ImageSet:
    name, _, root = text.partition(":")
    path = Path(text).expanduser()
    if text == "example":
        return replace(from_npz(EXAMPLE / f"{split}.npz"), source=f"the bundled Fashion-MNIST {split} images")
    if name in STANDARD_SETS:
        return _standard_set(name, Path(root).expanduser() if root else None, split)
    if path.is_dir():
        return from_folder(path)
    if not path.exists():
        raise InputError(f"The data {text!r} does not exist, and is not one of {', '.join(STANDARD_SETS)}.")
    if path.suffix.lower() == ".npz":
        return from_npz(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return from_csv(path)
    raise InputError(f"Cannot read {path} as data. Give an .npz file, a CSV list or a folder of images.")


def _standard_set(name: str, root: Path | None, split: str) -> ImageSet:
    import torchvision

    folder = root or cache_folder() / "data"
    try:
        found = getattr(torchvision.datasets, STANDARD_SETS[name])(folder, train=split == "train", download=not root)
    except (RuntimeError, OSError) as error:
        raise InputError(
            f"Could not get {name} in {folder}: {str(error).splitlines()[0]} "
            f"Use {name}:FOLDER with a folder into which torchvision has downloaded it."
        ) from error
    images = np.asarray(found.data)
    return replace(from_stored(lambda: images, found.targets, f"{name} ({split})"), classes=tuple(found.classes))
