"""Matching the names of a data set's classes to a model's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError, listing


def class_numbers(data: ImageSet, classes: Sequence[str] | None, count: int) -> list[int] | None:
    """The model's number for each of the data's classes, or None where the labels are such numbers already."""
    if not data.classes:
        return None
    assert data.labels is not None
    known = numbers_by_name(classes or (), count)
    found = [known.get(name_key(name), set()) for name in data.classes]
    used = range(len(found)) if data.label_kind == "numbers" else set(data.labels.tolist())
    strangers = [name for at, name in enumerate(data.classes) if at in used and len(found[at]) != 1]
    if not strangers:
        return [min(numbers, default=-1) for numbers in found]
    complete = len(data.classes) == count
    if data.label_kind == "numbers" and (not classes or complete):
        return None
    written = [number for name in data.classes if (number := whole_number(name)) is not None]
    if len(written) == len(data.classes):
        return _numbered(data, written, complete)
    if classes:
        strangers.sort(key=lambda name: whole_number(name) is not None)
        raise InputError(
            f"These classes in {data.source} do not name exactly one class of the model: {listing(strangers)}. "
            f"The model has {listing(classes)}. Rename them, use class numbers, or give --classes."
        )
    if not complete:
        raise InputError(
            f"{data.source} has {len(data.classes)} classes ({listing(data.classes)}), but the model has {count} and "
            "does not name them. Give all its class names in order with --classes, or use class numbers."
        )
    return None


def _numbered(data: ImageSet, written: list[int], complete: bool) -> list[int] | None:
    """Classes that are named by numbers. ImageFolder sorts such names as text, and so puts 10 before 2."""
    if not complete or data.label_kind == "names":
        return written
    if data.label_kind == "folders" and written != sorted(written):
        raise InputError(
            f"The folders of {data.source} are numbers. The model may have learnt them in numeric order, or sorted as "
            f"text ({listing(data.classes or ())}) as ImageFolder does. Give their names in its order with --classes."
        )
    return None


def require_range(labels: Tensor, count: int, data: ImageSet) -> None:
    if len(wrong := ((labels < 0) | (labels >= count)).nonzero()):
        row = int(wrong[0])
        raise InputError(
            f"Label {int(labels[row])} of image {data.name(row)} is out of range: classes run from 0 to {count - 1}."
        )


def numbers_by_name(classes: Sequence[str], count: int) -> dict[str, set[int]]:
    known = defaultdict(set)
    for number, name in enumerate(classes):
        for synonym in (name, *name.split(",")):
            known[name_key(synonym)].add(number)
    if count == 1000 and (not classes or classes[0].startswith("tench")):
        from timm.data import ImageNetInfo

        known.update({wordnet_id: {number} for number, wordnet_id in enumerate(ImageNetInfo().label_names())})
    return dict(known)


def name_key(name: str) -> str:
    name = unicodedata.normalize("NFC", name)  # macOS stores the accents in folder names apart from their letters
    return re.sub(r"[\s_/-]+", " ", name).strip().casefold() if not re.fullmatch(r"-\d+", name) else name


def whole_number(name: str) -> int | None:
    """Also as spreadsheets write one: 3.0, 3,0 or 3E+00."""
    if not re.fullmatch(r"-?\d{1,15}(,0+|(\.\d+)?(E\+\d\d)?)", name, re.IGNORECASE):
        return None
    number = float(name.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 1e15 else None
