"""The system under test: whatever turns images into logits and maps."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor


class PerImage:
    """State with one row per image in every tensor, so that some of the images can be picked from all of it."""

    def __getitem__(self, rows: Any) -> Self:
        part = copy.copy(self)
        for key, value in vars(self).items():
            if isinstance(value, PerImage) or (isinstance(value, Tensor) and value.ndim):
                setattr(part, key, value[rows])
        return part


@dataclass
class Outputs(PerImage):
    """Images, with what the system makes of them."""

    images: Tensor
    logits: Tensor
    maps: Tensor

    @property
    def predictions(self) -> Tensor:
        return self.logits.argmax(1)

    def replaced(self, rows: Tensor, others: "Outputs") -> "Outputs":
        # A service that answers bare labels shows its classes only one by one.
        width = max(self.logits.shape[1], others.logits.shape[1])
        old, new = (F.pad(each.logits, (0, width - each.logits.shape[1])) for each in (self, others))
        pairs = (self.images, others.images), (old, new), (self.maps, others.maps)
        return Outputs(*(mine.index_copy(0, rows, theirs) for mine, theirs in pairs))


class System(ABC):
    has_gradients: bool = False
    """An attack may differentiate it, through `ModuleSystem.surrogate`."""
    is_random: bool = False
    """The same image gives other outputs each time."""
    failures: int = 0
    """Calls that had to be made again, and were paid for twice."""
    cost: int = 1
    """The passes or queries that one image takes."""
    batch_size: int

    @abstractmethod
    def __call__(self, images: Tensor) -> Outputs:
        """The logits, and the map of each image's predicted class."""
