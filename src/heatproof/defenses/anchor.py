"""heatproof's own defense: spend the model's capacity on a stable map, and none on a robust prediction."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.loop import Loss
from heatproof.attacks.objectives import logit_scale
from heatproof.defenses.adversaries import kl, pgd
from heatproof.defenses.base import Batch, Weights
from heatproof.explainers.base import to_maps
from heatproof.metrics.maps import mse
from heatproof.training.fit import Losses

TEMPERATURE = 2
KEPT_SPREAD = 0.85


def move_any_map(batch: Batch) -> Tensor:
    """The prediction stays open to attack, so half the time the map that is moved is a likely wrong class's."""
    logits, reference = batch.original.logits, batch.original.maps
    own = logits.argmax(1)
    shaken = logits / logit_scale(logits)[:, None] + 0.2 * torch.randn_like(logits)
    rival = shaken.scatter(1, own[:, None], -torch.inf).argmax(1)
    classes = torch.where(torch.rand_like(logits[:, 0]) < 0.5, own, rival)
    batch.classes = own, classes

    def closeness(images: Tensor) -> Tensor:
        found = batch.surrogate(images, classes, 0.5)
        return -mse(to_maps(F.leaky_relu(found.evidence, 0.1), found.size), reference)

    return pgd(batch, Loss(closeness))


def anchor(batch: Batch, w: Weights) -> Losses:
    """Distil the original's predictions and maps, hold the map under attack, and forbid the maps to collapse."""
    clean, original = batch.clean, batch.original
    spread, original_spread = (each.maps.var(0, correction=0).mean() for each in (clean, original))
    return {
        "cross_entropy": w.prediction * F.cross_entropy(clean.logits, batch.labels),
        "distillation": TEMPERATURE * kl(original.logits / TEMPERATURE, clean.logits / TEMPERATURE).mean(),
        "fidelity": w.fidelity * mse(clean.maps, original.maps).mean(),
        "stability": w.stability * mse(clean.maps, batch.attacked.maps).mean(),
        "collapse": (KEPT_SPREAD - spread / original_spread.clamp_min(1e-8)).relu(),
    }
