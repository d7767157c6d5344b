"""The one form that every data source takes."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, require_counts
from heatproof.runtime.randomness import seeded


@dataclass(frozen=True)
class ImageSet:
    """Images that are read on demand, so memory does not grow with their number."""

    fetch: Callable[[list[int], Preprocessing], Tensor]
    """Positions in the source to pixels."""
    positions: Tensor
    labels: Tensor | None = None
    classes: tuple[str, ...] | None = None
    labelled_by_name: bool = False
    """The labels only index `classes`, and say nothing of the model's class order."""
    names: list[str] | None = None
    """By position in the source."""
    source: str = "arrays"
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    resizable: bool = False
    """Pictures from disk are fitted to the model; a caller's own tensors are not."""
    steady: bool = True
    """Every read gives the same pixels."""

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

    def sample(self, count: int | None, seed: int) -> Self:
        require_counts(limit=count)
        return self if count is None or count >= len(self) else self.split(count, seed)[0]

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


def image_digests(images: Tensor) -> list[bytes]:
    return [hashlib.sha256(image.data).digest()[:16] for image in images.cpu().contiguous().numpy()]
