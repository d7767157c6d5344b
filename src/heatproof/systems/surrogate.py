"""What an attack differentiates."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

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
    draws: int = 1

    def __call__(self, images: Tensor, classes: Tensor | None, progress: float = 0) -> Explained:
        with nullcontext() if self.explainer.gradient == "direct" else SmoothReLUs(beta=5 * 6**progress):
            explain = partial(self.explainer, self.model, differentiable=True)
            return averaged(explain, self.model, images, classes, self.draws)

    def logits(self, images: Tensor) -> Tensor:
        return _mean_logits(self.model, images, self.draws)


def averaged(
    explain: Callable[..., Explained], model: Classifier, images: Tensor, classes: Tensor | None, draws: int
) -> Explained:
    """The mean logits and attributions over several draws of a random model or explainer, all for one class."""
    if draws == 1:
        return explain(images, classes)
    with torch.no_grad():
        classes = _mean_logits(model, images, draws).argmax(1) if classes is None else classes
    found = [explain(images, classes) for _ in range(draws)]
    logits, attributions = torch.stack([f.logits for f in found]), torch.stack([f.attributions for f in found])
    return replace(found[0], logits=logits.mean(0), attributions=attributions.mean(0))


def _mean_logits(model: Classifier, images: Tensor, draws: int) -> Tensor:
    return model(images) if draws == 1 else torch.stack([model(images) for _ in range(draws)]).mean(0)


def loss_gradient(loss: Tensor, images: Tensor) -> Tensor:
    """Zero where the graph is cut or the gradient is not finite."""
    if not loss.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(loss.sum(), images, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0).contiguous()
