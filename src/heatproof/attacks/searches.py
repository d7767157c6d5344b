"""The searches that follow a module's gradients: each pairs a loss with an optimiser and a start."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from heatproof.attacks.base import Search
from heatproof.attacks.criterion import Criterion
from heatproof.attacks.loop import Descent, descend
from heatproof.attacks.losses import AdaptiveLoss, FlipLoss, ImpatientLoss, PaperLoss, WarmUp
from heatproof.attacks.optimisers import APGD, AnnealedAdam, BriskAdam, FixedSteps
from heatproof.systems.base import Outputs
from heatproof.systems.module import ModuleSystem

PAPER_PO_STEPS = 7
MOST_WRONG_CLASSES = 9


@dataclass(frozen=True)
class PaperSearch(Search[ModuleSystem]):
    """The first paper's sign-PGD, which ends on its last iterate."""

    keeps_best: bool = False

    def search(self, system: ModuleSystem, criterion: Criterion, best: Outputs) -> Descent:
        goal, attacker, settings = criterion.goal, criterion.attacker, criterion.attacker.settings
        steps = settings.steps or (PAPER_PO_STEPS if goal.explanation == "ignore" else attacker.steps)
        size = settings.step_size or goal.paper_step * (1 if settings.norm == "linf" else attacker.eps / (8 / 255))
        gamma = settings.gamma if settings.gamma is not None and 0 < goal.paper_gamma < 1 else goal.paper_gamma
        # Vul has no gradient at the clean image.
        start = criterion.batch.random_start(float(goal.explanation in ("ignore", "disrupt")))
        loss = PaperLoss(system.surrogate, criterion, gamma)
        return descend(loss, FixedSteps(size), criterion.batch.ball, start, steps)


@dataclass(frozen=True)
class FlipSearch(Search[ModuleSystem]):
    """APGD on cross-entropy or, given a `rank`, on the logit difference toward that likeliest wrong class."""

    rank: int = 0
    length: float = 1
    """As a share of the attacker's steps."""

    def search(self, system: ModuleSystem, criterion: Criterion, best: Outputs) -> Descent:
        batch = criterion.batch
        classes = batch.wrong_classes(self.rank)[:, -1] if self.rank else None
        loss, start = FlipLoss(system.surrogate, criterion, classes), batch.random_start(1, "flip", self.rank)
        return descend(loss, APGD(), batch.ball, start, max(1, int(self.length * batch.attacker.steps)), True)


@dataclass(frozen=True)
class MapSearch(Search[ModuleSystem]):
    """Adam on the map of one class, with a penalty that makes that class win."""

    explained: Literal["wanted", "held", "best-suited", "predicted"]
    """The goal's class, that of the best image so far, the wrong class whose map suits best, or whichever wins."""
    rate: float
    """The first step, as a share of ε."""
    warm_up: WarmUp = None
    restart: int | None = None
    """The seed of a random start. None goes on from the best image so far."""
    length: float = 1
    """As a share of the attacker's steps."""

    def search(self, system: ModuleSystem, criterion: Criterion, best: Outputs) -> Descent:
        batch = criterion.batch
        kind = AdaptiveLoss if self.explained == "wanted" else ImpatientLoss
        loss = kind(system.surrogate, criterion, self._classes(system, criterion, best), self.warm_up)
        optimiser = (BriskAdam if self.warm_up == "draw" else AnnealedAdam)(self.rate)
        start = best.images if self.restart is None else batch.random_start(0.5, self.restart)
        return descend(loss, optimiser, batch.ball, start, max(1, round(self.length * batch.attacker.steps)), True)

    def _classes(self, system: ModuleSystem, criterion: Criterion, best: Outputs) -> Tensor | None:
        if self.explained == "best-suited":
            return best_suited_classes(system, criterion, best)
        return {"wanted": criterion.wanted_classes(), "held": best.predictions, "predicted": None}[self.explained]


def best_suited_classes(system: ModuleSystem, criterion: Criterion, best: Outputs) -> Tensor:
    """The wrong class whose map of the best image so far is already nearest to the goal."""
    options, surrogate = criterion.batch.wrong_classes(MOST_WRONG_CLASSES), system.surrogate
    distances = [criterion.distance(surrogate.explainer(surrogate.model, best.images, c).maps) for c in options.T]
    return options.gather(1, torch.stack(distances, 1).argmin(1, keepdim=True))[:, 0]
