"""Tensors, NumPy arrays and .npz files."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet, readable
from heatproof.data.labels import LABEL_FIELDS, label_field, labelled
from heatproof.data.pixels import plain, to_pixels
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, listing

IMAGE_KEYS = ("images", "x", "data")
CHANNEL_COUNTS = (1, 3, 4)


def from_arrays(images: Any) -> ImageSet:
    """A caller's own N×C×H×W images."""
    if images.ndim != 4:
        raise InputError(f"Images must be shaped N×C×H×W, but are {tuple(images.shape)}.")
    if images.shape[1] not in CHANNEL_COUNTS and images.shape[3] in (1, 3) and images.shape[2] > 4:
        raise InputError(f"Images must be N×C×H×W, but {tuple(images.shape)} has channels last. Permute them.")
    images = plain(images) if isinstance(images, Tensor) else images
    return ImageSet(_fetcher(lambda: images), torch.arange(len(images)))


def from_stored(array: Callable[[], Any], labels: Any, source: str) -> ImageSet:
    """An array in whichever layout its author chose."""
    arrange = _to_channels_first(array().shape, source)
    fetch = _fetcher(lambda: arrange(array()))
    return labelled(ImageSet(fetch, torch.arange(len(array())), source=source, resizable=True), labels)


def from_npz(path: Path, need_labels: bool = True) -> ImageSet:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole .npz file. Write it with numpy.savez.")
    try:
        with np.load(path) as stored:
            keys = {key.lower(): key for key in stored.files}
            image_key = next((keys[key] for key in IMAGE_KEYS if key in keys), None)
            if image_key is None:
                raise InputError(f"{path} has no array named 'images'; it has {listing(stored.files)}.")
            with stored.zip.open(image_key + ".npy") as member:
                images = _spool(member)
            others = [key for key in stored.files if key not in (image_key, keys.get("classes"))]
            labels = None
            with suppress(*() if need_labels else (InputError,)):
                rows = [key for key in others if _could_label(stored.zip, key, len(images()))]
                label_key = label_field(rows, str(path))
                labels = stored[label_key] if label_key else None
            classes = tuple(stored[keys["classes"]].astype(str).tolist()) if "classes" in keys else None
    except InputError:
        raise
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"Could not read {path} as an .npz file of plain arrays: {error}") from error
    data = from_stored(images, labels, readable(path.name))
    if data.classes or not classes:
        return data
    if data.labels is not None and data.multi_label and data.labels.shape[1] != len(classes):
        raise InputError(f"{path} has {data.labels.shape[1]} labels for each image, but {len(classes)} classes.")
    return replace(data, classes=classes)


def _fetcher(array: Callable[[], Any]) -> Callable[[list[int], Preprocessing], Tensor]:
    return lambda positions, preprocessing: preprocessing.apply(to_pixels(array()[positions]))


def _could_label(archive: zipfile.ZipFile, key: str, count: int) -> bool:
    """Under an unusual name, only an array with a row for each image could."""
    with archive.open(key + ".npy") as member:
        shape = _header(member)[0]
    return key.lower() in LABEL_FIELDS or (len(shape) in (1, 2) and shape[0] == count)


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(member)
    return (np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0)(member)


def _spool(member: IO[bytes]) -> Callable[[], np.ndarray]:
    """Unpack one array to a nameless file. Mapping it anew for each read keeps its pages out of our memory."""
    shape, fortran, dtype = _header(member)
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
