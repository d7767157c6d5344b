"""Predictions over a whole data set."""

from collections.abc import Callable

import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet


@torch.no_grad()
def predict(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> Tensor:
    size = max(1, min(128, 2**21 // data.read(slice(1)).numel())) * (8 if device.type == "cuda" else 1)
    return torch.cat([model(images).argmax(1) for _, images in data.batches(size, device)]).cpu()


def accuracy(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> float:
    assert data.labels is not None
    return (predict(model, data, device) == data.labels).float().mean().item()
