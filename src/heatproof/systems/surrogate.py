"""What an attack differentiates."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from heatproof.explainers.base import Explained, Explainer
from heatproof.models.classifier import Classifier
from heatproof.models.smoothing import SmoothReLUs


@dataclass(frozen=True)
class Surrogate:
    """Usually a faster copy of the model. A map made of gradients takes its curvature from softplus."""

    model: Classifier
    explainer: Explainer

    def __call__(self, images: Tensor, classes: Tensor | None, progress: float = 0) -> Explained:
        with nullcontext() if self.explainer.gradient == "direct" else SmoothReLUs(beta=5 * 6**progress):
            return self.explainer(self.model, images, classes, differentiable=True)


def loss_gradient(loss: Tensor, images: Tensor) -> Tensor:
    """Zero where the graph is cut or the gradient is not finite."""
    if not loss.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(loss.sum(), images, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0).contiguous()
