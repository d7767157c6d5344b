"""Folders of images: flat, one for each class, or one for each split."""

import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from heatproof.data.files import entries, from_files, subfolders, walk
from heatproof.data.imageset import ImageSet, readable
from heatproof.data.pictures import SUFFIXES
from heatproof.data.splits import SPLITS, find_splits, pick_split
from heatproof.data.windows import Window
from heatproof.errors import InputError, listing

UNREADABLE_SUFFIXES = (".heic", ".heif", ".jxl", ".nii", ".nii.gz", ".svs", ".exr", ".dng", ".cr2", ".nef", ".arw")
TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", "readme", "license", "/")


@dataclass(frozen=True)
class Layout:
    root: Path
    splits: dict[str, str] = field(default_factory=dict)
    """Each split's folder."""
    unlabelled: dict[str, str] = field(default_factory=dict)
    """Held-out folders without the training classes, as competitions ship their test images."""
    below_classes: bool = False
    """Each class folder holds its own splits."""


def from_folder(folder: Path, split: str, window: Window | None) -> ImageSet:
    layout, source = _layout(folder), readable(folder.resolve().name)
    root, splits = layout.root, layout.splits | ({} if layout.splits.keys() - {"train"} else layout.unlabelled)
    taken = pick_split(splits, split, source) if splits else ""
    if layout.below_classes:
        source, classes = f"{source}/*/{taken}", subfolders(root)
        files = [f"{name}/{taken}/{file}" for name in classes for file in walk(root / name / taken)]
    else:
        classes = subfolders(_unwrapped(root / splits["train"])) if "train" in splits else []
        root = _unwrapped(root / taken) if taken else root
        source, files = readable(Path(source, root.relative_to(folder)).as_posix()), list(walk(root))
    names, skipped = _sort_out(root, files)
    nested = [name for name in names if "/" in name]
    if nested and len(nested) < len(names):
        loose = listing(name for name in names if "/" not in name)
        raise InputError(f"{root} has both class folders and loose images ({loose}). Move those into a class.")
    data = from_files(root, names, source, window)
    data = data.noting(skipped=f"not images: {listing(skipped)}") if skipped else data
    if not nested or taken in layout.unlabelled.values():
        return data
    folders = [name.partition("/")[0] for name in nested]
    # A small held-out split may lack a class, which must not renumber the others.
    numbers = {name: at for at, name in enumerate(sorted(classes if set(folders) <= set(classes) else set(folders)))}
    labels = torch.tensor([numbers[name] for name in folders])
    return replace(data, labels=labels, classes=tuple(map(readable, numbers)), label_kind="folders")


def folder_splits(folder: Path) -> dict[str, str]:
    return _layout(folder).splits


def _layout(folder: Path) -> Layout:
    names = subfolders(folder)
    if splits := find_splits(names):
        classes = {split: set(subfolders(_unwrapped(folder / name))) for split, name in splits.items()}
        taught = classes.get("train") or classes.get("val") or set()
        bare = [split for split in splits if split != "train" and taught and len(classes[split]) < 2]
        unlabelled = {split: splits.pop(split) for split in bare if not classes[split] & taught}
        return Layout(folder, splits, unlabelled)
    if any(is_image(entry.name) for entry in entries(folder) if not entry.is_dir()):
        return Layout(folder)
    inner = [find_splits(subfolders(folder / name)) for name in names[:2]]
    if len(names) == 1 and inner[0]:  # an archive's own top folder
        return _layout(folder / names[0])
    if names and inner[0] and all(find_splits(subfolders(folder / name)) == inner[0] for name in names):
        return Layout(folder, inner[0], below_classes=True)
    for name in names:
        if find_splits(subfolders(folder / name)) or (name.lower() in SPLITS and subfolders(folder / name)):
            raise InputError(
                f"{folder / name} could be a class or a split, or holds splits. "
                "Give the folder that holds the class folders, or a CSV list."
            )
    return Layout(folder)


def _unwrapped(folder: Path) -> Path:
    """Archives often unpack to `train/train/`."""
    inside = [entry.name for entry in entries(folder)]
    return folder / folder.name if inside == [folder.name] and (folder / folder.name).is_dir() else folder


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def _sort_out(root: Path, files: list[str]) -> tuple[list[str], list[str]]:
    """The images in order, and all else."""
    skipped = sorted(readable(file) for file in files if not is_image(file))
    for file in skipped:
        if file.lower().endswith(UNREADABLE_SUFFIXES):
            raise InputError(f"{root / file} is in a format that heatproof cannot read. Convert it to PNG or TIFF.")
    if odd := [file for file in skipped if not file.lower().endswith(TEXT_SUFFIXES)]:
        message = f"These files in {root} have no image suffix, such as .png or .dcm: {listing(odd)}."
        if len(skipped) == len(files):
            raise InputError(f"There are no images. {message}")
        warnings.warn(f"{message} They are left out.", stacklevel=2)
    return sorted(filter(is_image, files), key=lambda file: file.split("/")), skipped
