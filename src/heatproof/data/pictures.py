"""Image files: class folders, flat folders and CSV lists."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from heatproof.data.arrays import labelled
from heatproof.data.imageset import ImageSet
from heatproof.data.pixels import to_pixels
from heatproof.data.preprocessing import Preprocessing
from heatproof.data.tables import read_table
from heatproof.errors import InputError, listing

MAX_FILE_PIXELS = 64_000_000
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
UNREADABLE_SUFFIXES = {".heic", ".heif", ".dcm"}
PATH_COLUMNS = ("path", "file", "filename", "filepath", "imagepath", "image")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target")


def from_folder(folder: Path) -> ImageSet:
    files = sorted(path.relative_to(folder) for path in _picture_files(folder))
    nested = [file for file in files if len(file.parts) > 1]
    if nested and len(nested) < len(files):
        loose = listing(file for file in files if len(file.parts) == 1)
        raise InputError(f"{folder} has both class folders and loose images ({loose}). Move those into a class.")
    labels = [file.parts[0] for file in nested] or None
    return _from_files(folder, [file.as_posix() for file in files], labels, folder.resolve().name)


def from_csv(path: Path) -> ImageSet:
    header, rows = read_table(path, PATH_COLUMNS)
    path_column = next(name for name in PATH_COLUMNS if name in header)
    label_column = next((name for name in LABEL_COLUMNS if name in header), None)
    if label_column is None and len(header) > 1:
        raise InputError(f"{path} has no 'label' column among {listing(header)}. Rename it, or keep only the paths.")
    for line, row in rows.items():
        for column in filter(None, (path_column, label_column)):
            if not row[column]:
                raise InputError(f"Line {line} of {path} has no {column}.")
    names = [row[path_column].replace("\\", "/") for row in rows.values()]
    labels = [row[label_column] for row in rows.values()] if label_column else None
    return _from_files(path.parent, names, labels, path.name)


def decode(path: Path) -> Tensor:
    with _opened(path) as picture:
        return picture_pixels(picture)


def picture_pixels(picture: Image.Image) -> Tensor:
    """One picture as a viewer shows it, 1×C×H×W: upright, on white, and grey or RGB."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):
        return to_pixels(np.asarray(picture) / np.float32(65535))[None, None]
    if picture.mode == "F":
        return to_pixels(np.asarray(picture))[None, None]
    grey = picture.mode in ("1", "L", "LA")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return to_pixels(np.atleast_3d(np.asarray(picture.convert("L" if grey else "RGB"))).transpose(2, 0, 1))[None]


def _picture_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            if path.suffix.lower() in UNREADABLE_SUFFIXES:
                raise InputError(f"{path} is in a format that heatproof cannot read. Convert it to PNG or JPEG.")
            if path.suffix.lower() in SUFFIXES:
                yield path


def _from_files(root: Path, names: list[str], labels: list[str] | None, source: str) -> ImageSet:
    def fetch(positions: list[int], preprocessing: Preprocessing) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.cat(list(pool.map(lambda at: preprocessing.apply(decode(root / names[at])), positions)))

    data = ImageSet(fetch, torch.arange(len(names)), names=names, source=source, resizable=True)
    return labelled(
        replace(data, preprocessing=_usual_preprocessing([root / name for name in names[:: len(names) // 64 + 1]])),
        labels,
    )


def _usual_preprocessing(paths: list[Path]) -> Preprocessing:
    """For models that state no input size: the commonest size among the files, in colour if any of them is."""
    sizes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for path in paths:
        with _opened(path) as picture:
            turned = picture.getexif().get(0x0112, 1) > 4
            sizes[picture.size if turned else picture.size[::-1]] += 1
            channels = max(channels, 1 if Image.getmodebase(picture.mode) == "L" else 3)
    return Preprocessing(size=sizes.most_common(1)[0][0], channels=channels)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as picture:
            if picture.width * picture.height > MAX_FILE_PIXELS:
                raise ValueError(f"{picture.width}×{picture.height} is past the limit of 64 megapixels")
            yield picture
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Could not read the image {path}: {error}") from error
