"""Class activation maps. A variant supplies only its weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from heatproof.explainers.base import Explainer, explained_classes
from heatproof.models.classifier import Classifier


def gradcam(activations: Tensor, gradient: Tensor) -> Tensor:
    """Selvaraju et al. 2017: each channel's mean gradient."""
    return gradient.mean((2, 3), keepdim=True)


def gradcam_plus_plus(activations: Tensor, gradient: Tensor) -> Tensor:
    """Chattopadhay et al. 2018: Σ α·relu(g), with α = g² / (2g² + g³·ΣA)."""
    gradient = gradient.expand_as(activations)
    alpha = gradient**2 / (2 * gradient**2 + activations.sum((2, 3), keepdim=True) * gradient**3 + 1e-6)
    return torch.where(gradient > 0, alpha * gradient, 0).sum((2, 3), keepdim=True)


def hirescam(activations: Tensor, gradient: Tensor) -> Tensor:
    """Draelos and Carin 2020: the gradient itself, position by position."""
    return gradient


def cam(name: str, weigh: Callable[[Tensor, Tensor], Tensor]) -> Explainer:
    def compute(
        model: Classifier, images: Tensor, classes: Tensor | None, differentiable: bool
    ) -> tuple[Tensor, Tensor]:
        passed = model.layer_pass(images, differentiable)
        gradient = passed.gradient(explained_classes(passed.logits, classes))
        with torch.set_grad_enabled(differentiable):
            return passed.logits, (weigh(passed.activations, gradient) * passed.activations).sum(1)

    return Explainer(name, compute, gradient="direct", uses_layer=True)
