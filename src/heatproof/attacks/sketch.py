"""A short first search on a class activation map, which is all that a weak model needs.

The map is a few cells, and a weak model lets each be set almost at will. Least squares on the cells then converges in a
fraction of the steps that a loss on the scaled map takes, since that one is ruled by its two extreme pixels.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.balls import typical_change
from heatproof.attacks.base import AttackResult, Search
from heatproof.attacks.criterion import Criterion
from heatproof.attacks.loop import Descent, Iterate, descend
from heatproof.attacks.losses import AdaptiveLoss
from heatproof.attacks.optimisers import NimbleAdam
from heatproof.explainers.base import Explained, resize
from heatproof.metrics.maps import pcc
from heatproof.systems.base import Outputs
from heatproof.systems.module import ModuleSystem
from heatproof.systems.surrogate import Surrogate

SMALL_IMAGE, USUAL_REACH = 32**2, 8 / 255
LONGEST, SHORTEST = 2 / 3, 1 / 4
"""As shares of the attacker's steps."""


class SketchLoss(AdaptiveLoss):
    """It gives up on an image whose map or prediction has not begun to yield."""

    WEIGHT, PATIENCE = 0.008, 5
    YIELDING = {"disrupt": -0.2, "match": 0.3}
    """The correlation with the wanted cells that a map must reach within `PATIENCE` steps."""

    def __init__(self, surrogate: Surrogate, criterion: Criterion) -> None:
        super().__init__(surrogate, criterion, criterion.wanted_classes(), "draw")
        self.won = torch.zeros_like(criterion.batch.labels, dtype=torch.bool)
        self.moved, self.steps = self.won | (criterion.goal.explanation == "keep"), 0
        self.cells: Tensor | None = None

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        found = super().__call__(images, progress)
        assert found.score
        self.won, self.steps = self.won | ~found.score.missed, self.steps + 1
        hopeless = (~self.won & (self.steps > 2 * self.PATIENCE)) | (~self.moved & (self.steps > self.PATIENCE))
        return Iterate(found.loss, found.score, hopeless if found.done is None else hopeless | found.done)

    def _map_loss(self, found: Explained, progress: float) -> Tensor:
        wanted, values = self.criterion.goal.explanation, found.attributions
        if wanted == "keep":
            return super()._map_loss(found, 0)  # with the sharper gradient throughout
        if self.cells is None:
            self.cells, self.weights = _wanted_cells(self.criterion, (values.shape[1], values.shape[2]))
        self.moved = self.moved | (pcc(values.detach(), self.cells) > self.YIELDING[wanted])
        scale = (values * self.cells).sum((1, 2)) / self.cells.square().sum((1, 2)).clamp_min(1e-6)
        values = values / scale.maximum(0.3 * values.detach().abs().mean((1, 2))).clamp_min(1e-30)[:, None, None]
        # ReLU hides how far below zero a dark cell lies.
        misfit = (self.weights * (values - self.cells).where(self.cells > 0.02, values.relu()).square()).mean((1, 2))
        # The misfit spans orders of magnitude, and the margin's penalty must keep its say throughout.
        return self.WEIGHT * (misfit + 1e-9).log()


def _wanted_cells(criterion: Criterion, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The cells that serve the goal best once they are upsampled, and how much each matters."""
    reference = criterion.reference
    cells = F.adaptive_avg_pool2d(reference, grid)
    if criterion.goal.explanation == "disrupt":
        return (cells < 0.5).to(cells), (1 - 2 * cells).abs() + 0.1
    target, fitted = reference[:1], cells[:1]
    for _ in range(30):
        fitted = (fitted + F.adaptive_avg_pool2d(target - resize(fitted, target.shape[1:]), grid)).clamp(0, 1)
    return fitted.expand_as(cells), torch.ones_like(cells)


@dataclass(frozen=True)
class Sketch(Search[ModuleSystem]):
    rate: float
    """The first step, as a share of ε, for a small image at 8/255."""
    afresh: bool = True
    """If not, it goes on from the best image so far."""

    def improve(self, system: ModuleSystem, result: AttackResult, chosen: Tensor) -> AttackResult:
        explainer, by_mse = system.surrogate.explainer, result.criterion.attacker.settings.objective == "mse"
        suits = explainer.uses_layer and not (explainer.signed or system.explainer.signed) and by_mse
        return super().improve(system, result, chosen) if suits else result

    def search(self, system: ModuleSystem, criterion: Criterion, best: Outputs) -> Descent:
        batch, attacker = criterion.batch, criterion.attacker
        # More pixels move a cell further, so a large image takes smaller steps, and fewer.
        ease = max(1, math.prod(best.images.shape[2:]) / SMALL_IMAGE) ** (1 / 3)
        reach = typical_change(attacker.settings.norm, attacker.eps, best.images)
        rate = self.rate * min(1.2, USUAL_REACH / max(reach, 1e-9) / ease)
        steps = max(1, round(attacker.steps * max(SHORTEST, LONGEST / ease)))
        start = batch.random_start(0.1, "sketch") if self.afresh else best.images
        return descend(SketchLoss(system.surrogate, criterion), NimbleAdam(rate), batch.ball, start, steps, True)
