"""Maps from the gradient by the pixels: absolute attributions, summed over channels."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from heatproof.explainers.base import copies_per_pass, explained_classes
from heatproof.models.classifier import Classifier, class_gradient
from heatproof.runtime.randomness import seeded

Result = tuple[Tensor, Tensor]


def gradient(model: Classifier, images: Tensor, classes: Tensor | None, differentiable: bool) -> Result:
    """Simonyan et al. 2014: |∇z|."""
    logits, slope = input_gradient(model, images, classes, differentiable)
    return logits, slope.abs().sum(1)


def gradient_x_input(model: Classifier, images: Tensor, classes: Tensor | None, differentiable: bool) -> Result:
    """Shrikumar et al. 2016: |x·∇z|."""
    logits, slope = input_gradient(model, images, classes, differentiable)
    return logits, (slope * images).abs().sum(1)


def smoothgrad(
    model: Classifier,
    images: Tensor,
    classes: Tensor | None,
    differentiable: bool,
    samples: int,
    sigma: float,
    seed: int,
) -> Result:
    """Smilkov et al. 2017: the mean of |∇z| under Gaussian noise. All images get the same draws."""

    def noisy(number: int) -> Tensor:
        return images + sigma * torch.randn(images.shape[1:], generator=seeded(seed, number)).to(images)

    logits, total = summed_gradients(model, images, classes, differentiable, samples, noisy, lambda _, g: g.abs())
    return logits, total.sum(1) / samples


def integrated_gradients(
    model: Classifier, images: Tensor, classes: Tensor | None, differentiable: bool, samples: int
) -> Result:
    """Sundararajan et al. 2017: |x·∫∇z(αx)dα| from a black image, by Gauss-Legendre quadrature."""
    nodes, weights = ((part / 2).tolist() for part in np.polynomial.legendre.leggauss(samples))
    logits, total = summed_gradients(
        model,
        images,
        classes,
        differentiable,
        samples,
        lambda i: images * (nodes[i] + 0.5),
        lambda i, g: g * weights[i],
    )
    return logits, (total * images).abs().sum(1)


def input_gradient(model: nn.Module, images: Tensor, classes: Tensor | None, differentiable: bool) -> Result:
    images = images if differentiable and images.requires_grad else images.detach().requires_grad_()
    with torch.enable_grad():
        logits = model(images)
    return logits, class_gradient(logits, explained_classes(logits, classes), images, differentiable)


def summed_gradients(
    model: Classifier,
    images: Tensor,
    classes: Tensor | None,
    differentiable: bool,
    samples: int,
    variant: Callable[[int], Tensor],
    term: Callable[[int, Tensor], Tensor],
) -> Result:
    """The images' logits, and Σᵢ term(i, ∇z at variant(i)), a few variants at a time."""
    with torch.set_grad_enabled(differentiable):
        logits = model(images)
    classes = explained_classes(logits, classes)
    total = torch.zeros_like(images)
    for group in torch.arange(samples).split(copies_per_pass(images)):
        numbers = group.tolist()
        variants = torch.cat([variant(number) for number in numbers])
        _, slopes = input_gradient(model, variants, classes.repeat(len(numbers)), differentiable)
        for number, slope in zip(numbers, slopes.split(len(images))):
            total = total + term(number, slope)
    return logits, total
