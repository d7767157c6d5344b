"""Labels of which an image may have several, and their match to a model's outputs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.data.classnames import class_numbers, name_key, numbers_by_name, require_range, whole_number
from heatproof.data.imageset import UNKNOWN, ImageSet
from heatproof.errors import InputError, listing

NO_FINDING = ("", "no finding", "no findings", "none", "normal", "healthy")


def lists_findings(cells: Collection[str]) -> bool:
    """Whether text labels are lists such as `a|b` or `0 16`, whatever the model."""
    numbers = [cell for cell in cells if re.fullmatch(r"\[?\d+([ ;,]+\d+)+\]?", cell)]
    return any("|" in cell for cell in cells) or any(whole_number(cell) is None for cell in numbers)


def may_list_findings(cells: Collection[str]) -> bool:
    """`red oak` may be one class or two findings. It hints at two where `oak` also stands alone."""
    return lists_findings(cells) or any(word != cell and word in cells for cell in cells for word in _split(cell))


def split_findings(data: ImageSet, whole: Collection[str] = ()) -> ImageSet:
    """Text labels as a multi-hot table. The names whose keys are in `whole` are not split."""
    assert data.classes and data.labels is not None
    separator = next((mark for mark in "|;," if any(mark in cell for cell in data.classes)), r"\s")
    lists = [[cell] if name_key(cell) in (*whole, *NO_FINDING) else _split(cell, separator) for cell in data.classes]
    names = sorted({name for found in lists for name in found if name})
    table = torch.tensor([[name in found for name in names] for found in lists]).long()
    data = replace(data, labels=table[data.labels], classes=tuple(names), label_kind="names")
    return replace(data, several_positives=has_several_positives(table))


def has_several_positives(table: Tensor) -> bool:
    return bool(((table == 1).sum(1) > 1).any())


def find_findings(data: ImageSet, classes: Sequence[str] | None, count: int, multi_label: bool) -> ImageSet:
    """Split text labels at spaces or commas, if the model shows that they are lists of its labels."""
    if data.labels is None or data.multi_label or not data.classes or data.label_columns or data.label_kind != "names":
        return data
    known = numbers_by_name(classes or (), count)
    if all(known.get(name_key(cell)) or whole_number(cell) is not None for cell in data.classes):
        return data
    split = split_findings(data, known)
    names = [name for name in split.classes or () if name_key(name) not in NO_FINDING]
    if not split.several_positives:
        return split if multi_label else data
    if classes:
        return split if multi_label or all(known.get(name_key(name)) for name in names) else data
    fits = count in (len(names), len(split.classes or ())) and (multi_label or may_list_findings(data.classes))
    if fits and len(data.classes) == count and not multi_label:
        raise InputError(
            f"The labels in {data.source} ({listing(data.classes)}) could be classes or lists of findings. "
            "Give the model's class names in order with --classes."
        )
    return split if fits else data


def match_findings(data: ImageSet, classes: Sequence[str] | None, count: int, label: int | None = None) -> ImageSet:
    """The same images, with a column of labels for each output of a multi-label model."""
    if data.labels is None:
        return replace(data, classes=tuple(classes) if classes else None)
    data = data if data.multi_label else _as_table(data, classes, count, label)
    assert data.labels is not None
    numbers = _output_numbers(data, classes, count)
    # Columns and folders say nothing about other labels, while a list of findings names all that were seen.
    table = torch.full((len(data), count), UNKNOWN if data.label_columns or data.label_kind != "names" else 0)
    names = list(classes or map(str, range(count)))
    for column, number in numbers.items():
        table[:, number] = table[:, number].maximum(data.labels[:, column])
        names[number] = names[number] if classes or not data.classes else data.classes[column]
    spare = [name for at, name in enumerate(data.classes or ()) if at not in numbers]
    if spare := [name for name in spare if name_key(name) not in NO_FINDING]:
        data = data.noting(skipped=f"labels that the model lacks: {listing(spare, 20)}")
    return replace(data, labels=table, classes=tuple(names), label_kind="numbers")


def _as_table(data: ImageSet, classes: Sequence[str] | None, count: int, label: int | None) -> ImageSet:
    """One label for each image: the only finding that it has, or a yes or no to one label."""
    assert data.labels is not None
    known = numbers_by_name(classes or (), count)
    width = len(data.label_columns)
    if width > 1 or any(whole_number(name) is None for name in data.classes or ()):
        return replace(data, labels=F.one_hot(data.labels, width or len(data.classes or ())))
    numbers = class_numbers(data, classes, count)
    labels = data.labels if numbers is None else torch.tensor(numbers)[data.labels]
    require_range(labels, count, data)
    if labels.max() > 1:
        return replace(data, labels=F.one_hot(labels, count), classes=None)
    label = min(known.get(name_key(data.label_columns[0]), ()) if width else (), default=label)
    if label is None:
        raise InputError(f"The labels in {data.source} are 0 or 1, but not for which label. Name it with --label.")
    table = torch.full((len(data), count), UNKNOWN).index_copy(1, torch.tensor([label]), labels[:, None])
    return replace(data, labels=table, classes=None)


def _output_numbers(data: ImageSet, classes: Sequence[str] | None, count: int) -> dict[int, int]:
    """Columns of the data's table to outputs of the model."""
    assert data.labels is not None
    known = numbers_by_name(classes or (), count)
    names = dict(enumerate(data.classes or ()))
    numbers = {at: min(found) for at, name in names.items() if len(found := known.get(name_key(name), ())) == 1}
    findings = {at: name for at, name in names.items() if name_key(name) not in NO_FINDING}
    strangers = [name for at, name in findings.items() if at not in numbers]
    if numbers and (not strangers or len(set(numbers.values())) == count):
        return numbers
    written = {at: number for at, name in findings.items() if (number := whole_number(name)) is not None}
    if written and len(written) == len(findings):
        if wrong := [number for number in written.values() if not 0 <= number < count]:
            raise InputError(f"Label {wrong[0]} in {data.source} is out of range: labels run from 0 to {count - 1}.")
        return written
    if classes and names and data.label_kind != "numbers":
        raise InputError(
            f"These labels in {data.source} are not the model's: {listing(strangers)}. "
            f"The model has {listing(classes, 20)}. Rename or remove them, or give --classes."
        )
    width = data.labels.shape[1]
    if count not in (width, len(findings)):
        raise InputError(
            f"{data.source} has {width} labels for each image, but the model has {count} outputs. "
            "Name the labels in the data, and give the model's names in order with --classes."
        )
    return {at: number for number, at in enumerate(range(width) if width == count else findings)}


def _split(cell: str, separator: str = r"\s;,") -> list[str]:
    return [part.strip(" '\"") for part in re.split(f"[{separator}]", cell.strip("[]"))]
