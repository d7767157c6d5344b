"""What a faster copy of a classifier must have in common with the original."""

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from heatproof.models.classifier import Classifier
from heatproof.models.smoothing import SmoothReLUs
from heatproof.runtime.state import unfused_attention

VALUES, BY_LAYER, BY_PIXELS = "values", "gradient by the layer", "gradient by the pixels"
TOLERANCES = {VALUES: (2e-4, 0.1), BY_LAYER: (2e-4, 0.9), BY_PIXELS: (0.05, 0.9)}
"""Relative errors, in float32 and in bfloat16. Rounding flips ReLUs, which moves a gradient far more than a value."""
Behaviour = Iterable[tuple[str, Tensor]]


def behaviour(model: Classifier, images: Tensor, with_layer: bool, order: int) -> Behaviour:
    """The logits and the layer's map, and `order` derivatives by the pixels. A search on a saliency map takes two."""
    images = images.detach().requires_grad_(order > 0)
    classes = torch.zeros(len(images), dtype=torch.long, device=images.device)
    with unfused_attention() if order else nullcontext():
        passed = model.layer_pass(images, order > 0) if with_layer else None
        logits = passed.logits if passed else model(images)
    yield VALUES, logits
    if passed:
        gradient = passed.gradient(classes).expand_as(passed.activations)
        yield from [(VALUES, passed.activations), (BY_LAYER, gradient)]
    if order:
        yield BY_PIXELS, _slope(logits[:, 0], images)
    if order and passed:
        yield BY_PIXELS, _slope((gradient * passed.activations).sum(1).square(), images)
    if order > 1:
        with unfused_attention(), SmoothReLUs(5):
            saliency = _slope(model(images)[:, 0], images, differentiable=True)
        yield BY_PIXELS, _slope(saliency.square(), images)


def is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


def agree(found: Behaviour, expected: Behaviour, bfloat16: bool) -> bool:
    return all(is_close(got, want, TOLERANCES[name][bfloat16]) for (name, want), (_, got) in zip(expected, found))


def _slope(values: Tensor, images: Tensor, differentiable: bool = False) -> Tensor:
    if not values.requires_grad:  # the model cuts its own graph
        return torch.zeros_like(images)
    total = values.sum()
    return torch.autograd.grad(total, images, retain_graph=True, create_graph=differentiable, materialize_grads=True)[0]
