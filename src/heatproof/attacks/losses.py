"""The losses that the recipes descend."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.criterion import Criterion, Score
from heatproof.attacks.loop import Iterate, Objective
from heatproof.explainers.base import Explained, resize, to_maps, with_sharper_gradient
from heatproof.metrics.logits import logit_scale, margin
from heatproof.metrics.maps import MOVED_MSE, mse, pcc
from heatproof.systems.base import PerImage
from heatproof.systems.surrogate import Surrogate

WarmUp = Literal["anticorrelate", "invert", "draw"] | None
"""The loss of a search's first steps: two that give a moving map a direction, and one that fits a map's shape."""


def anticorrelation_loss(found: Explained, reference: Tensor) -> Tensor:
    """Weighted to be about as steep as an MSE between maps."""
    return 0.2 * pcc(resize(found.attributions, found.size), reference)


def _is_sparse(found: Explained) -> bool:
    return found.attributions.shape[1:] == found.size


def _flooding_loss(attributions: Tensor, reference: Tensor, signed: bool) -> Tensor:
    """For pixel-level maps, which a few spikes keep dark: brighten what was dark, relative to a soft maximum."""
    attributions = attributions / attributions.detach().abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    relative = attributions / attributions.pow(4).mean((1, 2), keepdim=True).clamp_min(1e-12).pow(1 / 4)
    return (relative * (2 * reference) - relative.abs() / 2 if signed else relative * (reference - 0.5)).mean((1, 2))


class PaperLoss(Objective):
    """Table 2: (1 − γ)·L_pred + γ·L_expl, on the map of whichever class is predicted."""

    def __init__(self, surrogate: Surrogate, criterion: Criterion, gamma: float) -> None:
        self.surrogate, self.criterion, self.gamma = surrogate, criterion, gamma
        goal = criterion.goal
        trivial = goal.explanation == "ignore" or criterion.attacker.settings.strategy == "trivial"
        self.away = goal.prediction == "change" and criterion.attacker.target_class is None and trivial
        self.classes = criterion.batch.labels if self.away or goal.prediction == "keep" else criterion.wanted_classes()

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        if self.criterion.goal.explanation == "ignore":
            logits = self.surrogate.logits(images)
            distance = torch.zeros_like(logits[:, 0])
        else:
            found = self.surrogate(images, None, progress)
            logits, distance = found.logits, self.criterion.distance(found.maps)
        entropy = F.cross_entropy(logits, self.classes, reduction="none")
        loss = (1 - self.gamma) * (-entropy if self.away else entropy) + self.gamma * distance
        return Iterate(loss, Score(~self.criterion.prediction_as_wanted(logits.argmax(1)), distance.detach()))


class FlipLoss(Objective):
    """Cross-entropy away from the label, or the logit difference toward `classes`. Done at the first clear flip."""

    def __init__(self, surrogate: Surrogate, criterion: Criterion, classes: Tensor | None) -> None:
        self.surrogate, self.criterion, self.classes = surrogate, criterion, classes
        self.scale = logit_scale(criterion.batch.clean.logits)

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        logits, labels, aim = (
            self.surrogate.logits(images),
            self.criterion.batch.labels,
            self.criterion.attacker.target_class,
        )
        self.scale = torch.maximum(self.scale, logit_scale(logits) * (progress == 0))
        logits = logits / self.scale[:, None]
        lead = -margin(logits, labels) if aim is None else margin(logits, torch.full_like(labels, aim))
        if aim is not None:
            loss = F.cross_entropy(4 * logits, torch.full_like(labels, aim), reduction="none")
        elif self.classes is None:
            loss = -F.cross_entropy(4 * logits, labels, reduction="none")
        else:
            loss = (logits.gather(1, labels[:, None]) - logits.gather(1, self.classes[:, None]))[:, 0]
        return Iterate(loss, Score(lead > 0, lead.detach().clamp(-1, 1) * 1e-3), lead < -0.05)


class MarginPenalty(PerImage):
    """λ·relu(margin), which makes `classes` win. λ grows for an image while its class loses, and else shrinks."""

    FIRST_WEIGHT, RAISE, LOWER = 0.04, 1.3, 0.95
    WANTED_MARGIN, SAFE_MARGIN = 0.03, 0.008
    """As shares of the logits' scale. The safe one outlasts the step from bfloat16 to float32."""

    def __init__(self, clean_logits: Tensor, classes: Tensor) -> None:
        self.classes, self.scale = classes, logit_scale(clean_logits)
        self.weight = torch.full_like(self.scale, self.FIRST_WEIGHT)

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The penalty, whether the class loses, and by how much."""
        self.scale = torch.maximum(self.scale, logit_scale(logits))
        gap = margin(logits, self.classes) / self.scale
        penalty, losing = self.weight * (gap + self.WANTED_MARGIN).relu(), gap > -self.SAFE_MARGIN
        self.weight = (self.weight * torch.where(losing, self.RAISE, self.LOWER)).clamp(1e-3, 1e3)
        return penalty, losing, gap.detach()


class AdaptiveLoss(Objective):
    """The map loss of one class, with a penalty that makes it win. With `classes` None it follows the prediction."""

    WARM_UP, LEAK, SKETCH_STEPS = 0.3, 0.3, 20

    def __init__(self, surrogate: Surrogate, criterion: Criterion, classes: Tensor | None, warm_up: WarmUp) -> None:
        self.surrogate, self.criterion, self.classes, self.warm_up = surrogate, criterion, classes, warm_up
        self.penalty = None if classes is None else MarginPenalty(criterion.batch.clean.logits, classes)

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        found = self.surrogate(images, self.classes, progress)
        with torch.no_grad():
            distance = self.criterion.distance(found.scaled(found.attributions))
        loss, losing = self._map_loss(found, progress), torch.zeros_like(distance, dtype=torch.bool)
        if self.penalty:
            penalty, losing, gap = self.penalty(found.logits)
            loss, distance = loss + penalty, distance + losing * gap
        done = ~losing & (distance < 5e-5) if self.criterion.goal.explanation == "keep" else None
        return Iterate(loss, Score(losing, distance), done)

    def _map_loss(self, found: Explained, progress: float) -> Tensor:
        criterion, attributions = self.criterion, found.attributions
        reference, wanted = criterion.reference, criterion.goal.explanation
        # Distance from the clean map only deepens whichever change came first, so a search starts with a direction.
        if wanted == "disrupt" and criterion.attacker.settings.objective == "mse":
            if self.warm_up == "anticorrelate" and _is_sparse(found):
                return _flooding_loss(attributions, reference, found.signed)
            if progress < self.WARM_UP and self.warm_up == "anticorrelate":
                return anticorrelation_loss(found, reference)
            if progress < self.WARM_UP and self.warm_up == "invert":
                if found.signed:
                    return mse(found.maps, -reference.sign())
                return mse(to_maps(attributions, found.size), (reference < 0.5).to(reference))
        # A fading leak lets gradient into the regions that ReLU has switched off.
        leak = 0 if wanted == "keep" else self.LEAK * (1 - progress)
        sketching = 1.2 - progress * criterion.attacker.steps / self.SKETCH_STEPS if self.warm_up == "draw" else 0
        maps = found.scaled(with_sharper_gradient(attributions, found.size) if sketching > 0 else attributions, leak)
        if sketching <= 0 or wanted != "match":
            return criterion.distance(maps)
        # Scaling by the two extreme pixels makes the MSE rough, so the shape is fitted by correlation first.
        misfit = 2 * reference.var((1, 2)) * (1 - pcc(maps, reference))
        return criterion.distance(maps).lerp(misfit, min(1, sketching))


class ImpatientLoss(AdaptiveLoss):
    """For later rounds: it leaves an image that has stalled where a little more could not change its outcome.

    A search to move a map is never left, since it gains most in its last, small steps.
    """

    IDLE_STEPS, GAIN, OUT_OF_REACH = 16, 0.002, 0.04

    def __init__(self, surrogate: Surrogate, criterion: Criterion, classes: Tensor | None, warm_up: WarmUp) -> None:
        super().__init__(surrogate, criterion, classes, warm_up)
        self.idle = torch.zeros_like(criterion.batch.labels)
        self.mark = torch.full_like(self.idle, torch.inf, dtype=torch.float32)

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        found, wanted = super().__call__(images, progress), self.criterion.goal.explanation
        assert found.score
        gained = found.score.distance < self.mark - self.GAIN
        self.mark, self.idle = found.score.distance.where(gained, self.mark), (self.idle + 1) * ~gained
        if wanted == "disrupt":
            return found
        tau = self.criterion.attacker.target.tau or MOVED_MSE
        decided = self.mark > tau + self.OUT_OF_REACH if wanted == "match" else self.mark < MOVED_MSE / 4
        stalled = (self.idle >= self.IDLE_STEPS) & ~found.score.missed & decided
        return Iterate(found.loss, found.score, stalled if found.done is None else stalled | found.done)
