"""The one form that every data source takes."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, require_counts
from heatproof.runtime.randomness import seeded

UNKNOWN = -1


@dataclass(frozen=True)
class ImageSet:
    """Images that are read on demand, so memory does not grow with their number."""

    fetch: Callable[[list[int], Preprocessing], Tensor]
    """Positions in the source to pixels."""
    positions: Tensor
    labels: Tensor | None = None
    """Class numbers or, for multi-label data, an N×K table of 1, 0 and `UNKNOWN`."""
    classes: tuple[str, ...] | None = None
    label_kind: Literal["numbers", "names", "folders", "ImageFolder"] = "numbers"
    """Only "numbers" follow the model's class order for sure. The others index `classes`."""
    label_columns: tuple[str, ...] = ()
    """The yes-or-no columns that the labels came in, if they did."""
    several_positives: bool = False
    """Some image of the whole source has more than one label."""
    names: list[str] | None = None
    """By position in the source."""
    source: str = "arrays"
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    resizable: bool = False
    """Pictures from disk are fitted to the model; a caller's own tensors are not."""
    steady: bool = True
    """Every read gives the same pixels."""
    other_channels: tuple[int, ...] = (3, 1)
    """How many channels resizable images can also be read with."""
    describe_window: Callable[[list[int]], str] | None = None
    """Positions to the intensity window that those scans are read through."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """What the report should say about how the source was read."""

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError(f"There are no images in {self.source}.")
        if self.labels is not None and len(self.labels) != len(self):
            raise InputError(f"There are {len(self)} images but {len(self.labels)} labels in {self.source}.")

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, rows: Tensor | slice = slice(None), device: torch.device | str | None = "cpu") -> Tensor:
        """None leaves the images on the device that holds them."""
        return self.fetch(self.positions[rows].tolist(), self.preprocessing).to(device)

    def batches(self, size: int, device: torch.device | str | None = "cpu") -> Iterator[tuple[Tensor, Tensor]]:
        """Yield row numbers and their images."""
        for rows in torch.arange(len(self)).split(size):
            yield rows, self.read(rows, device)

    def name(self, row: int) -> str:
        position = int(self.positions[row])
        return self.names[position] if self.names else str(position)

    def subset(self, rows: Tensor | slice) -> Self:
        return replace(self, positions=self.positions[rows], labels=None if self.labels is None else self.labels[rows])

    def noting(self, **notes: str) -> Self:
        added = {key: f"{self.notes[key]}; {note}" if key in self.notes else note for key, note in notes.items()}
        return replace(self, notes={**self.notes, **added})

    def describe(self) -> dict[str, str]:
        window = {"window": self.describe_window(self.positions.tolist())} if self.describe_window else {}
        return {**window, **self.notes}

    @property
    def multi_label(self) -> bool:
        return self.labels is not None and self.labels.ndim == 2

    def decision(self, label: int) -> Self:
        """The images labelled 1 where they have this label and 0 where not, without those where it is unknown."""
        if self.labels is not None and not (self.multi_label and 0 <= label < self.labels.shape[1]):
            raise InputError(f"{self.source} has no yes-or-no label {label}.")
        name = self.classes[label] if self.classes else str(label)
        answers = None if self.labels is None or (self.labels[:, label] == UNKNOWN).all() else self.labels[:, label]
        data = replace(self, labels=answers, classes=(f"not {name}", name), label_kind="numbers")
        data = replace(data, label_columns=(), several_positives=False)
        if answers is None or not (unknown := int((answers == UNKNOWN).sum())):
            return data
        return data.subset(answers != UNKNOWN).noting(skipped=f"images on which {name} is unknown: {unknown:,}")

    def sample(self, count: int | None, seed: int, balanced: bool = False) -> Self:
        require_counts(limit=count)
        if count is None or count >= len(self):
            return self
        return self.subset(self.balanced_order(seed)[:count].sort().values) if balanced else self.split(count, seed)[0]

    def balanced_order(self, seed: int) -> Tensor:
        """A seeded order in which every stretch has each class in about its share of the whole."""
        generator = seeded("order", seed)
        order = torch.randperm(len(self), generator=generator)
        if self.labels is None or self.labels.ndim > 1:
            return order
        labels, places = self.labels[order], torch.empty(len(self))
        for label in labels.unique():
            count = int((members := labels == label).sum())
            places[members] = (torch.arange(count) + torch.rand((), generator=generator)) / count
        return order[places.argsort(stable=True)]

    def split(self, count: int, seed: int) -> tuple[Self, Self]:
        """A seeded choice of `count` images, and the rest."""
        order = torch.randperm(len(self), generator=seeded("split", seed))
        return self.subset(order[:count].sort().values), self.subset(order[count:].sort().values)

    def digests(self) -> list[bytes]:
        """One hash per image, of its pixels."""
        return [digest for _, images in self.batches(64) for digest in image_digests(images)]

    def fingerprint(self) -> str:
        labels = b"" if self.labels is None else self.labels.numpy().tobytes()
        return hashlib.sha256(b"".join(self.digests()) + labels).hexdigest()


def readable(name: str) -> str:
    """A file name that is not UTF-8, in a form that a report can hold."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def image_digests(images: Tensor) -> list[bytes]:
    return [hashlib.sha256(image.data).digest()[:16] for image in images.cpu().contiguous().numpy()]
