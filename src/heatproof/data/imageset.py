"""The one form that every data source takes."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.errors import InputError, require_counts
from heatproof.runtime import seeded


@dataclass(frozen=True)
class Framing:
    """How pictures are brought to a model's input. None leaves that side of them alone."""

    size: tuple[int, int] | None = None
    crop: float | None = None
    """Scale to cover `size / crop` and cut out the centre. None stretches the whole picture to `size`."""
    interpolation: str = "bilinear"
    channels: int | None = None

    def apply(self, images: Tensor) -> Tensor:
        if self.channels == 3 and images.shape[1] == 1:
            images = images.expand(-1, 3, -1, -1)
        elif self.channels == 1 and images.shape[1] == 3:
            images = torch.einsum("nchw,c->nhw", images, torch.tensor([0.299, 0.587, 0.114]))[:, None]
        if self.size is None or tuple(images.shape[2:]) == self.size:
            return images.contiguous()
        scaled = self.scaled_size(*images.shape[2:])
        images = F.interpolate(images, scaled, mode=self.interpolation, antialias=True).clamp(0, 1)
        top, left = (round((full - kept) / 2) for full, kept in zip(scaled, self.size))
        return images[..., top : top + self.size[0], left : left + self.size[1]].contiguous()

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        assert self.size
        if self.crop is None:
            return self.size
        scale = max(int(self.size[0] / self.crop) / height, int(self.size[1] / self.crop) / width)
        return max(self.size[0], int(height * scale + 1e-6)), max(self.size[1], int(width * scale + 1e-6))


@dataclass(frozen=True)
class ImageSet:
    """Images that are read on demand, so memory does not grow with their number."""

    fetch: Callable[[list[int], Framing], Tensor]
    """Positions in the source to pixels."""
    positions: Tensor
    labels: Tensor | None = None
    classes: tuple[str, ...] | None = None
    labelled_by_name: bool = False
    """The labels only index `classes`, and say nothing of the model's class order."""
    names: list[str] | None = None
    """By position in the source."""
    source: str = "arrays"
    framing: Framing = Framing()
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
        return self.fetch(self.positions[rows].tolist(), self.framing).to(device)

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
