"""The map as the region whose removal takes the class away."""

import torch
from torch import Tensor

from heatproof.data.pixels import blur
from heatproof.explainers.base import explained_classes, resize
from heatproof.models.classifier import Classifier


def mask(model: Classifier, images: Tensor, classes: Tensor | None, _: bool, samples: int) -> tuple[Tensor, Tensor]:
    """Fong and Vedaldi 2017: the smallest smooth region whose blurring removes the class. `samples` counts steps."""
    images = images.detach()
    with torch.no_grad():
        logits = model(images)
    classes = explained_classes(logits, classes)
    size = tuple(images.shape[2:])
    blurred = blur(images, max(size) / 10)
    coarse = [min(side, max(8, side // 8)) for side in size]
    removed = images.new_full((len(images), *coarse), 0.5).requires_grad_()
    optimiser = torch.optim.Adam([removed], lr=0.1)
    for _step in range(samples):
        with torch.enable_grad():
            scores = model(images.lerp(blurred, resize(removed, size)[:, None]))
            # -log(1 - p): p itself has no gradient while the model is sure, and the mask would shrink to nothing.
            remaining = scores.logsumexp(1) - scores.scatter(1, classes[:, None], -torch.inf).logsumexp(1)
            roughness = sum(removed.diff(dim=axis).abs().pow(3).mean((1, 2)) for axis in (1, 2))
            loss = remaining + removed.mean((1, 2)) + roughness
            (removed.grad,) = torch.autograd.grad(loss.sum(), removed)
        optimiser.step()
        removed.detach().clamp_(0, 1)
    return logits, removed.detach()
