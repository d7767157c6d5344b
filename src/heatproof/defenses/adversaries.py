"""The attacks that adversarial training trains against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.criterion import Batch, Criterion
from heatproof.attacks.loop import Loss, Objective, descend
from heatproof.attacks.losses import PaperLoss
from heatproof.attacks.optimisers import FixedSteps
from heatproof.defenses.base import TrainingBatch
from heatproof.systems.base import Outputs

DEFAULT_GAMMA = 0.8
"""Table 10's γ of 0.99 would leave the prediction untouched in a few steps."""


def against_label(batch: TrainingBatch) -> Tensor:
    model = batch.setup.attacked_model
    return pgd(batch, Loss(lambda images: -F.cross_entropy(model(images), batch.labels, reduction="none")))


def against_own_prediction(batch: TrainingBatch) -> Tensor:
    """TRADES' attack. In very few steps KL has no gradient to start from, so the default attacks the label."""
    if not batch.setup.recipe.published:
        return against_label(batch)
    model = batch.setup.attacked_model
    with torch.no_grad():
        clean = model(batch.images)
    start = batch.ball.project(batch.images + 0.001 * torch.randn_like(batch.images))
    return pgd(batch, Loss(lambda images: -kl(clean, model(images))), start=start)


def against_goal(batch: TrainingBatch) -> Tensor:
    setup, goal = batch.setup, batch.setup.goal
    clean = setup.explainer(batch.surrogate.model, batch.images)
    criterion = Criterion(goal, Batch(setup.attacker, Outputs(batch.images, clean.logits, clean.maps), batch.labels))
    most = 1 if setup.recipe.published or goal.prediction != "change" else DEFAULT_GAMMA
    gamma = min(goal.paper_gamma, most) if setup.settings.gamma is None else setup.settings.gamma
    return pgd(batch, PaperLoss(batch.surrogate, criterion, gamma), goal.paper_step)


def pgd(batch: TrainingBatch, objective: Objective, paper_step: float = 2 / 255, start: Tensor | None = None) -> Tensor:
    recipe = batch.setup.recipe
    size = paper_step if recipe.published else batch.eps * max(0.25, min(1.25, 1.75 / recipe.attack_steps))
    if start is None:
        start = batch.ball.around(torch.rand_like(batch.images) * 2 - 1)
    optimiser = FixedSteps(batch.setup.settings.step_size or size)
    return descend(objective, optimiser, batch.ball, start, recipe.attack_steps).images


def kl(logits: Tensor, others: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(others)) per image."""
    return F.kl_div(others.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True).sum(1)
