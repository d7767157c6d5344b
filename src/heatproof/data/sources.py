"""Whatever the user calls data, as an `ImageSet`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from heatproof.data.arrays import from_arrays, from_npz, from_stored
from heatproof.data.datasets import from_dataset
from heatproof.data.folders import folder_splits, from_folder
from heatproof.data.imageset import ImageSet
from heatproof.data.labels import labelled
from heatproof.data.lists import from_csv, list_splits
from heatproof.data.splits import WORDS
from heatproof.data.windows import Window, given_window
from heatproof.errors import InputError, choose
from heatproof.runtime.files import cache_folder

EXAMPLE = Path(__file__).parents[1] / "example"
LIST_SUFFIXES = (".csv", ".tsv", ".txt")
STANDARD_SETS = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "mnist": "MNIST", "fashion-mnist": "FashionMNIST"}


def open_data(
    source: Any,
    labels: Any = None,
    split: str = "test",
    *,
    window: Sequence[float] | None = None,
    need_labels: bool = True,
) -> ImageSet:
    """`split` is "train", "val" or "test", for data that has splits. The two held-out ones stand in for each other.

    `window` is the stored values that become black and white. With `need_labels`, unclear labels are refused.
    """
    choose("split", split, WORDS)
    given, need_labels = given_window(window), need_labels and labels is None
    if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "ndim", 0) == 4 and labels is None:
        source, labels = source
    if isinstance(source, Tensor | np.ndarray):
        source = from_arrays(source)
    elif isinstance(source, str | os.PathLike):
        source = _from_name(os.fspath(source), split, given, need_labels)
    elif isinstance(source, DataLoader | Dataset) or (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        source = from_dataset(source, need_labels)
    if not isinstance(source, ImageSet):
        raise InputError(f"Images must be a tensor, a Dataset, a DataLoader or a path, not {type(source).__name__}.")
    if given and not source.describe_window:
        raise InputError(f"A window applies to image files, which {source.source} is not. Leave --window out.")
    return labelled(source, labels)


def example_data(split: str = "test") -> tuple[Tensor, Tensor | None]:
    """The bundled Fashion-MNIST images and their labels."""
    data = open_data("example", split=choose("split", split, {"train": "train", "test": "test"}))
    return data.read(), data.labels


def is_standard(name: str) -> bool:
    """Whether the name alone says which images these are."""
    return name == "example" or name.partition(":")[0] in STANDARD_SETS


def has_splits(name: str | os.PathLike) -> bool:
    """Whether the data holds both training images and held-out ones."""
    if is_standard(os.fspath(name)):
        return True
    path = Path(name).expanduser()
    is_list = path.suffix.lower() in LIST_SUFFIXES and path.is_file()
    splits = folder_splits(path) if path.is_dir() else list_splits(path) if is_list else {}
    return "train" in splits and len(splits) > 1


def _from_name(text: str, split: str, window: Window | None, need_labels: bool) -> ImageSet:
    name, _, root = text.partition(":")
    path = Path(text).expanduser()
    half = "train" if split == "train" else "test"
    if text == "example":
        return replace(from_npz(EXAMPLE / f"{half}.npz"), source=f"the bundled Fashion-MNIST {half} images")
    if name in STANDARD_SETS:
        return _standard_set(name, Path(root).expanduser() if root else None, half)
    if path.is_dir():
        return from_folder(path, split, window)
    if not path.exists():
        raise InputError(f"The data {text!r} does not exist, and is not one of {', '.join(STANDARD_SETS)}.")
    if path.suffix.lower() == ".npz":
        return from_npz(path, need_labels)
    if path.suffix.lower() in LIST_SUFFIXES:
        return from_csv(path, split, window, need_labels)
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
