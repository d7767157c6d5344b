"""Predictions over a whole data set."""

from collections.abc import Callable

import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet


@torch.no_grad()
def predict(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> Tensor:
    size = max(1, min(128, 2**21 // data.read(slice(1)).numel()))
    return torch.cat([model(images.to(device)).argmax(1).cpu() for _, images in data.batches(size)])


def accuracy(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> float:
    assert data.labels is not None
    return (predict(model, data, device) == data.labels).float().mean().item()
