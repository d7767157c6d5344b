"""heatproof's own defense: spend the model's capacity on a stable map, and none on a robust prediction."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.loop import Iterate, Objective, descend
from heatproof.attacks.losses import AdaptiveLoss, anticorrelation_loss
from heatproof.attacks.optimisers import AnnealedAdam
from heatproof.defenses.adversaries import kl
from heatproof.defenses.base import LossWeights, TrainingBatch
from heatproof.explainers.base import to_maps
from heatproof.metrics.logits import logit_scale, margin
from heatproof.metrics.maps import mse
from heatproof.training.fit import Losses

TEMPERATURE = 2
KEPT_SPREAD = 0.78
ATTACKED_SHARE = 0.25
"""Many steps on a few images. A model learns to blunt a two-step attack and stays open to a long one."""
RIVAL_SHARE, RIVAL_PULL = 0.7, 0.05


class MoveAnyMap(Objective):
    """The prediction stays open to attack, so the map that is moved is mostly that of a wrong class, made to win."""

    def __init__(self, batch: TrainingBatch, count: int) -> None:
        logits = batch.original.logits[:count]
        self.surrogate, self.reference, self.scale = batch.surrogate, batch.original.maps[:count], logit_scale(logits)
        own = logits.argmax(1)
        shaken = logits / self.scale[:, None] + 0.4 * torch.randn_like(logits)
        self.is_rival = torch.rand_like(self.scale) < RIVAL_SHARE
        self.classes = shaken.scatter(1, own[:, None], -torch.inf).argmax(1).where(self.is_rival, own)

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        found = self.surrogate(images, self.classes, progress)
        if progress < AdaptiveLoss.WARM_UP:
            closeness = anticorrelation_loss(found, self.reference)
        else:
            closeness = -mse(to_maps(F.leaky_relu(found.attributions, 0.1), found.size), self.reference)
        return Iterate(closeness + RIVAL_PULL * self.is_rival * margin(found.logits, self.classes).relu() / self.scale)


def move_any_map(batch: TrainingBatch) -> tuple[Tensor, Tensor]:
    count = math.ceil(ATTACKED_SHARE * len(batch.images))
    objective, ball = MoveAnyMap(batch, count), batch.ball[:count]
    classes = torch.cat([batch.original.logits.argmax(1), objective.classes])
    start = ball.around(torch.rand_like(ball.centre) * 2 - 1, 0.5)
    return descend(objective, AnnealedAdam(1.6), ball, start, batch.setup.recipe.attack_steps).images, classes


def anchor(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Distil the original's predictions and maps, hold the map under attack, and forbid the maps to collapse."""
    clean, attacked, original = batch.clean, batch.attacked, batch.original
    spread, original_spread = (each.maps.var(0, correction=0).mean() for each in (clean, original))
    return {
        "cross_entropy": w.prediction * F.cross_entropy(clean.logits, batch.labels),
        "distillation": TEMPERATURE * kl(original.logits / TEMPERATURE, clean.logits / TEMPERATURE).mean(),
        "fidelity": w.fidelity * mse(clean.maps, original.maps).mean(),
        "stability": w.stability * mse(clean.maps[: len(attacked.maps)], attacked.maps).mean(),
        "collapse": (KEPT_SPREAD - spread / original_spread.clamp_min(1e-8)).relu(),
    }
