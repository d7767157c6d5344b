"""The attacks that adversarial training trains against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.loop import Loss, Objective, descend
from heatproof.attacks.objectives import PaperLoss
from heatproof.attacks.problem import Candidates, Problem
from heatproof.attacks.rules import FixedSteps
from heatproof.defenses.base import Batch

DEFAULT_GAMMA = 0.8
"""Table 10's γ of 0.99 would leave the prediction untouched in a few steps."""


def against_label(batch: Batch) -> Tensor:
    model = batch.setup.attacked_model
    return pgd(batch, Loss(lambda images: -F.cross_entropy(model(images), batch.labels, reduction="none")))


def against_own_prediction(batch: Batch) -> Tensor:
    """TRADES' attack. In very few steps KL has no gradient to start from, so the default attacks the label."""
    if not batch.setup.recipe.published:
        return against_label(batch)
    model = batch.setup.attacked_model
    with torch.no_grad():
        clean = model(batch.images)
    start = batch.ball.project(batch.images + 0.001 * torch.randn_like(batch.images))
    return pgd(batch, Loss(lambda images: -kl(clean, model(images))), start=start)


def against_goal(batch: Batch) -> Tensor:
    setup, goal = batch.setup, batch.setup.goal
    clean = setup.explainer(setup.attacked_model, batch.images)
    problem = Problem(
        goal, setup.attack, Candidates(batch.images, clean.logits, clean.maps), batch.labels, setup.target, None
    )
    gamma = (
        goal.paper_gamma
        if setup.recipe.published or goal.prediction != "change"
        else min(goal.paper_gamma, DEFAULT_GAMMA)
    )
    return pgd(batch, PaperLoss(batch.surrogate, problem, setup.attack.gamma or gamma), goal.paper_step)


def pgd(batch: Batch, objective: Objective, paper_step: float = 2 / 255, start: Tensor | None = None) -> Tensor:
    recipe = batch.setup.recipe
    size: float | Tensor
    if recipe.published:
        size = batch.setup.attack.step_size or paper_step
    else:
        size = batch.eps * max(0.25, min(1.25, 1.75 / recipe.attack_steps))
    if start is None:
        start = batch.ball.around(torch.rand_like(batch.images) * 2 - 1)
    return descend(objective, FixedSteps(size), batch.ball, start, recipe.attack_steps)


def kl(logits: Tensor, others: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(others)) per image."""
    return F.kl_div(others.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True).sum(1)
