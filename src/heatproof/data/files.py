"""A set of image files, however they were found."""

import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet, readable
from heatproof.data.pictures import DICOM_SUFFIXES, TIFF_SUFFIXES, opened
from heatproof.data.preprocessing import Preprocessing
from heatproof.data.windows import FITTED, Window, describe_windows
from heatproof.errors import InputError

LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def from_files(root: Path, names: list[str], source: str, window: Window | None) -> ImageSet:
    windows: dict[int, Window] = {}
    fitted: dict[Window, str] = {}

    def read(at: int, preprocessing: Preprocessing) -> Tensor:
        channels = preprocessing.channels
        with opened(root / names[at]) as picture:
            pixels, used = picture.read(window, channels)
        if channels not in (None, count := pixels.shape[1]) and not {channels, count} <= {1, 3}:
            raise InputError(
                f"{root / names[at]} has {count} channels, where {channels} are needed. "
                "Put the bands that the model takes in an .npz file."
            )
        if used.origin == FITTED and pixels.any():
            fitted.setdefault(used, names[at])
            if len(fitted) > 1:
                ranges = " but ".join(f"{name} fits {found}" for found, name in list(fitted.items()))
                raise InputError(f"In {source}, {ranges}. Say which values are black and white with --window.")
        if has_scans:
            windows[at] = used
        if picture.preprocessed and picture.size == preprocessing.size:
            preprocessing = Preprocessing(channels=channels)
        return preprocessing.apply(pixels)

    def fetch(positions: list[int], preprocessing: Preprocessing) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.cat(list(pool.map(lambda at: read(at, preprocessing), positions)))

    def describe(positions: list[int]) -> str:
        for at in positions:
            if at not in windows:
                read(at, Preprocessing())
        return describe_windows(windows[at] for at in positions)

    data = ImageSet(fetch, torch.arange(len(names)), names=[*map(readable, names)], source=source, resizable=True)
    # For models that state no input size: the commonest size among the files, in colour if any of them is.
    sizes: Counter[tuple[int, int]] = Counter()
    channels, with_alpha = 1, set()
    has_scans = bool(window or {os.path.splitext(name)[1].lower() for name in names} & (TIFF_SUFFIXES | DICOM_SUFFIXES))
    for name in names[:: len(names) // 64 + 1]:
        with opened(root / name) as picture:
            sizes[picture.size] += 1
            channels, has_scans = max(channels, picture.channels), has_scans or picture.scan
            with_alpha |= {picture.channels + 1} if picture.alpha else set()
    return replace(
        data,
        preprocessing=Preprocessing(size=sizes.most_common(1)[0][0], channels=channels),
        other_channels=(3, 1, *sorted(with_alpha)) if channels in (1, 3) else (),
        describe_window=describe if has_scans else None,
    )


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, without hidden files and what operating systems leave behind."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in LITTER]
    except OSError as error:
        raise InputError(f"Could not read the folder {folder}: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def walk(root: Path, depth: float = float("inf")) -> Iterator[str]:
    """Relative paths of files. A folder that is empty, or a link back into the tree, is given with a closing slash."""
    seen = set(map(str, root.resolve().parents))
    folders, links = [("", os.path.realpath(root))], list[tuple[str, str]]()
    while folders or links:
        prefix, real = (folders or links).pop()  # links come last, so that a file is found where it really is
        found = [] if real in seen else entries(real)
        seen.add(real)
        if prefix and not found:
            yield prefix
        for entry in found:
            if not entry.is_dir():
                yield prefix + entry.name
            elif prefix.count("/") < depth and entry.is_symlink():
                links.append((f"{prefix}{entry.name}/", os.path.realpath(entry)))
            elif prefix.count("/") < depth:
                folders.append((f"{prefix}{entry.name}/", entry.path))
