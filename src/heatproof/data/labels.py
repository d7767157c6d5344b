"""Labels as users write them, and their match to a model's classes."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heatproof.data.classnames import class_numbers, require_range
from heatproof.data.imageset import UNKNOWN, ImageSet
from heatproof.data.multilabel import has_several_positives, lists_findings, split_findings
from heatproof.data.pixels import as_tensor
from heatproof.data.tables import column_key
from heatproof.errors import InputError, listing

LABEL_FIELDS = (
    *("label", "labels", "class", "classname", "category", "target", "targets", "y", "classid", "categoryid"),
    *("findinglabels", "findings", "finding", "tags", "attributeids", "diagnosis", "dx", "level", "breed", "species"),
)
METADATA = re.compile(
    r"(.*[\s_-])?(u?id|idx|index|indice|name|path|file|filename|url|mask|meta|metadata|weight|width|height|size|shape"
    r"|fold|kfold|split|sex|gender|age|mean|std|caption|note|comment|date)s?|patientid|unnamed.*"
)


def is_metadata(field: str) -> bool:
    """Whether a column, key or array is known by its name to hold no labels."""
    return not re.search("label|class|target", field.lower()) and bool(METADATA.fullmatch(field.lower()))


def label_field(fields: Collection[str], source: str) -> str | None:
    """Which of these keys or arrays holds the labels. Where one might, they are never dropped in silence."""
    by_key = {column_key(field): field for field in fields}
    if usual := next((by_key[key] for key in LABEL_FIELDS if key in by_key), None):
        return usual
    likely = [field for key, field in by_key.items() if "label" in key]
    if len(likely) == 1:
        return likely[0]
    if possible := likely or [field for field in fields if not is_metadata(field)]:
        raise InputError(f"{source} has {listing(possible)} but no 'labels'. Give the labels that name, or pass them.")
    return None


def labelled(data: ImageSet, labels: Any) -> ImageSet:
    if labels is None:
        return data
    labels = labels if isinstance(labels, Tensor) else as_array(labels)
    numbers, names = read_labels(labels)
    width = labels.shape[1] if labels.ndim == 2 and not names else 0
    data = replace(
        data,
        labels=numbers,
        classes=names,
        label_kind="names" if names else "numbers",
        label_columns=tuple(map(str, range(width))) if width > 1 else (),
        several_positives=numbers.ndim == 2 and has_several_positives(numbers),
        notes={key: note for key, note in data.notes.items() if key != "label_columns"},
    )
    return split_findings(data) if names and lists_findings(names) else data


def read_labels(labels: Any) -> tuple[Tensor, tuple[str, ...] | None]:
    """Class numbers or an N×K multi-hot table, with the sorted names that the numbers index if the labels were text."""
    if not isinstance(labels, Tensor):
        labels = as_array(labels)
        if labels.dtype.kind in "US":
            names, indices = np.unique(labels.astype(str), return_inverse=True)
            return torch.from_numpy(indices).flatten(), tuple(names.tolist())
    numbers = as_tensor(labels).double()
    if numbers.ndim == 2 and numbers.shape[1] == 1:
        numbers = numbers[:, 0]
    elif numbers.ndim == 2:
        return _table(numbers), None
    if numbers.ndim != 1:
        raise InputError(f"Labels must be one whole number per image; these are shaped {tuple(numbers.shape)}.")
    if len(broken := numbers[numbers != numbers.round()]):
        raise InputError(f"Labels must be one whole number per image, but one is {broken[0]:g}.")
    return numbers.long(), None


def as_array(labels: Any) -> np.ndarray:
    try:
        array = np.asarray(labels)
    except ValueError as error:
        raise InputError("The labels differ in length. Give several for an image as a row of 0s and 1s.") from error
    is_text = array.dtype.hasobject and all(isinstance(label, str) for label in array.flat)  # as pandas holds text
    return array.astype(str) if is_text else array


def _table(table: Tensor) -> Tensor:
    """Class numbers if the table is one-hot. In a table that has 0s, NaN and -1 stand for unknown."""
    table = table.nan_to_num(UNKNOWN)
    if len(odd := table[(table != 0) & (table != 1) & (table != UNKNOWN)]):
        raise InputError(
            f"Labels must be one whole number per image, or a row of 0s and 1s; these are shaped {tuple(table.shape)} "
            f"and hold {odd[0]:g}."
        )
    table = table.long() if (table == 0).any() else table.long().clamp_min(0)
    return table.argmax(1) if is_one_hot(table) else table


def is_one_hot(table: Tensor) -> bool:
    return bool((table >= 0).all() and (table.sum(1) == 1).all())


def match_labels(data: ImageSet, classes: Sequence[str] | None, count: int) -> ImageSet:
    """The same images, labelled with the model's own class numbers."""
    if data.labels is None:
        return replace(data, classes=tuple(classes) if classes else None)
    labels = data.labels
    if data.classes and "" in data.classes and len(blank := (labels == data.classes.index("")).nonzero()):
        raise InputError(f"Image {data.name(int(blank[0]))} in {data.source} has no label.")
    numbers = class_numbers(data, classes, count)
    require_range(labels, count if numbers is None else len(numbers), data)
    if numbers is not None:
        labels = torch.tensor(numbers)[labels]
        require_range(labels, count, data)
    names = list(classes or ())
    if data.classes and not classes:
        names = list(map(str, range(count)))
        for number, name in zip(numbers or range(count), data.classes):
            if 0 <= number < count:
                names[number] = name
    return replace(data, labels=labels, classes=tuple(names) or None, label_kind="numbers", label_columns=())
