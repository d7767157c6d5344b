"""Predictions over a whole data set."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.models.classifier import Classifier


@torch.no_grad()
def predict(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> Tensor:
    size = max(1, min(128, 2**21 // data.read(slice(1)).numel())) * (8 if device.type == "cuda" else 1)
    return torch.cat([model(images).argmax(1) for _, images in data.batches(size, device)]).cpu()


def accuracy(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> float:
    assert data.labels is not None
    return (predict(model, data, device) == data.labels).float().mean().item()


def kappa(model: Callable[[Tensor], Tensor], data: ImageSet, device: torch.device) -> float:
    """Cohen's κ: accuracy beyond chance. A model that names one class for all gets 0, however common that class is."""
    assert data.labels is not None
    predictions = predict(model, data, device)
    right, chance = ((each == data.labels).float().mean().item() for each in (predictions, predictions[:, None]))
    return (right - chance) / max(1 - chance, 1e-6)


def with_labels(data: ImageSet, model: Classifier) -> ImageSet:
    """The model's own predictions stand in for missing labels."""
    return replace(data, labels=predict(model, data, model.device)) if data.labels is None else data
