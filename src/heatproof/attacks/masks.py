"""The direct attack on RISE, LIME, occlusion and Kernel SHAP.

Their maps are linear in the scores of masked copies. So the score is raised under the masks that keep the wanted
region, and lowered under the others. Each step draws a few masks afresh, and never those that the explainer uses.
"""

from dataclasses import dataclass
from itertools import count
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.base import Search
from heatproof.attacks.criterion import Criterion, Score
from heatproof.attacks.loop import Iterate, Objective, descend
from heatproof.attacks.losses import MarginPenalty
from heatproof.attacks.optimisers import AveragingSigns
from heatproof.explainers.base import copies_per_pass
from heatproof.runtime.randomness import seeded
from heatproof.systems.base import Outputs
from heatproof.systems.module import ModuleSystem
from heatproof.systems.surrogate import loss_gradient

MASKS_PER_STEP, BRIGHT_SHARE = 16, 0.7
LENGTH = 2.5
"""As a share of the attacker's steps."""
TEMPERATURE = 3
"""Masks that are already on the right side keep some pull, since the next step draws others."""


class MaskLoss(Objective):
    def __init__(self, system: ModuleSystem, criterion: Criterion, classes: Tensor, key: object) -> None:
        self.system, self.criterion, self.classes, self.key, self.steps = system, criterion, classes, key, count()
        self.penalty = MarginPenalty(criterion.batch.clean.logits, classes)
        reference = criterion.reference
        if criterion.goal.explanation == "disrupt":  # a bright map with a hole lies further off than the negative
            reference = (reference <= reference.flatten(1).quantile(BRIGHT_SHARE, 1)[:, None, None]).to(reference)
        self.wanted = reference - reference.mean((1, 2), keepdim=True)

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        key = self.key, next(self.steps)
        slopes = torch.stack([self._slope(*each, key) for each in zip(images.detach(), self.wanted, self.classes)])
        penalty, losing, _ = self.penalty(self.system.surrogate.logits(images))
        # A few masks say little of the whole map, so of the iterates with the right prediction the latest counts.
        score = Score(losing, torch.full_like(penalty, -progress).detach())
        return Iterate((images * slopes).sum((1, 2, 3)) + penalty, score)

    def _slope(self, image: Tensor, wanted: Tensor, label: Tensor, key: object) -> Tensor:
        """One image at a time, so that memory does not grow with the number of masks."""
        explainer, image = self.system.explainer, image.clone().requires_grad_()
        fresh = {"samples": MASKS_PER_STEP + 1, "seed": ("search", key)} if explainer.random else {}
        assert explainer.masking
        masking = explainer.masking(image.detach(), **explainer.options | fresh)
        numbers = torch.randperm(masking.count, generator=seeded(key))[:MASKS_PER_STEP].to(image.device)
        masks = masking.masks(numbers)
        coverage = ((masks - masks.mean((1, 2), keepdim=True)) * wanted).mean((1, 2))
        coverage = F.normalize(coverage - coverage.mean(), p=1, dim=0)
        slope, size = torch.zeros_like(image), max(4, copies_per_pass(image[None]))
        for at, weights in zip(numbers.split(size), coverage.split(size)):
            logits = self.system.surrogate.logits(masking.apply(image, at))
            odds = logits[:, label] - logits.index_fill(1, label, -torch.inf).logsumexp(1)
            slope += loss_gradient(weights.abs() * F.softplus(-weights.sign() * odds, beta=1 / TEMPERATURE), image)
        return slope


@dataclass(frozen=True)
class MaskSearch(Search[ModuleSystem]):
    explained: Literal["wanted", "held"]
    rate: float
    number: int = 0
    """Each round draws other masks. The first starts at random, and the others from the best image so far."""

    def search(self, system: ModuleSystem, criterion: Criterion, best: Outputs) -> Tensor:
        batch, classes = criterion.batch, best.predictions if self.explained == "held" else criterion.wanted_classes()
        loss = MaskLoss(system, criterion, classes, (batch.attacker.settings.seed, self.number))
        start = best.images if self.number else batch.random_start(0.25, "masks")
        steps = round(LENGTH * batch.attacker.steps)
        return descend(loss, AveragingSigns(self.rate), batch.ball, start, steps, True).images
