"""Tensors, NumPy arrays and .npz files."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.data.labels import read_labels
from heatproof.data.pixels import to_pixels
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, listing

IMAGE_KEYS = ("images", "x", "data")
LABEL_KEYS = ("labels", "y", "targets")
CHANNEL_COUNTS = (1, 3, 4)


def from_arrays(images: Any, labels: Any = None) -> ImageSet:
    """A caller's own N×C×H×W images."""
    if images.ndim != 4:
        raise InputError(f"Images must be shaped N×C×H×W, but are {tuple(images.shape)}.")
    if images.shape[1] not in CHANNEL_COUNTS and images.shape[3] in (1, 3) and images.shape[2] > 4:
        raise InputError(f"Images must be N×C×H×W, but {tuple(images.shape)} has channels last. Permute them.")
    return labelled(ImageSet(_fetcher(lambda: images), torch.arange(len(images))), labels)


def from_stored(array: Callable[[], Any], labels: Any, source: str) -> ImageSet:
    """An array in whichever layout its author chose."""
    arrange = _to_channels_first(array().shape, source)
    fetch = _fetcher(lambda: arrange(array()))
    return labelled(ImageSet(fetch, torch.arange(len(array())), source=source, resizable=True), labels)


def from_npz(path: Path) -> ImageSet:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file. Write it with numpy.savez.")
    try:
        with np.load(path) as stored:
            keys = {key.lower(): key for key in stored.files}
            image_key, label_key = (next((keys[k] for k in ks if k in keys), None) for ks in (IMAGE_KEYS, LABEL_KEYS))
            if image_key is None:
                raise InputError(f"{path} has no array named 'images'; it has {listing(stored.files)}.")
            if label_key is None and (lookalikes := [key for key in keys if "label" in key]):
                raise InputError(f"{path} has {listing(lookalikes)} but no 'labels'. Save the labels under that name.")
            labels = stored[label_key] if label_key else None
            classes = tuple(stored[keys["classes"]].astype(str).tolist()) if "classes" in keys else None
            with stored.zip.open(image_key + ".npy") as member:
                images = _spool(member)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"Could not read {path} as an .npz file of plain arrays: {error}") from error
    data = from_stored(images, labels, path.name)
    return data if data.classes else replace(data, classes=classes)


def labelled(data: ImageSet, labels: Any) -> ImageSet:
    if labels is None:
        return data
    numbers, names = read_labels(labels)
    return replace(data, labels=numbers, classes=names, labelled_by_name=names is not None)


def _fetcher(array: Callable[[], Any]) -> Callable[[list[int], Preprocessing], Tensor]:
    return lambda positions, preprocessing: preprocessing.apply(to_pixels(array()[positions]))


def _spool(member: IO[bytes]) -> Callable[[], np.ndarray]:
    """Unpack one array to a nameless file. Mapping it anew for each read keeps its pages out of our memory."""
    version = np.lib.format.read_magic(member)
    header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = header(member)
    if dtype.hasobject:
        raise ValueError("the images are pickled objects")
    if 0 in shape:
        return lambda: np.empty(shape)
    file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the data set)
    shutil.copyfileobj(member, file)
    file.flush()
    return lambda: np.memmap(file, dtype, "r", shape=shape, order="F" if fortran else "C")


def _to_channels_first(shape: tuple[int, ...], source: str) -> Callable[[np.ndarray], np.ndarray]:
    if len(shape) == 3:
        return lambda array: array[:, None]
    if len(shape) != 4:
        raise InputError(f"The images in {source} are shaped {shape}. Store them as N×H×W, N×H×W×C or N×C×H×W.")
    first, last = shape[1] in CHANNEL_COUNTS, shape[3] in CHANNEL_COUNTS
    if first == last and shape[0]:
        raise InputError(
            f"The layout of {source} is ambiguous: in {shape}, the channels could be first or last. "
            "Pass the images to the Python API as an N×C×H×W tensor."
        )
    return (lambda array: array) if first else (lambda array: array.transpose(0, 3, 1, 2))
