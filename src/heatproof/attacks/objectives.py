"""The losses that the recipes descend."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.loop import Objective, Outcome
from heatproof.attacks.problem import MISSED, Problem
from heatproof.explainers.base import Explained, Explainer, resize, to_maps, with_sharper_gradient
from heatproof.metrics.maps import mse, pcc
from heatproof.models.classifier import Classifier
from heatproof.models.smoothing import SmoothReLUs


@dataclass(frozen=True)
class Surrogate:
    """What a search differentiates: usually a faster copy of the model."""

    model: Classifier
    explainer: Explainer

    def __call__(self, images: Tensor, classes: Tensor | None, progress: float) -> Explained:
        beta = 5 * 6**progress
        with nullcontext() if self.explainer.gradient == "direct" else SmoothReLUs(beta):
            return self.explainer(self.model, images, classes, differentiable=True)


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much the best other class beats `classes`."""
    others = logits.scatter(1, classes[:, None], -torch.inf).amax(1)
    return others - logits.gather(1, classes[:, None])[:, 0]


def logit_scale(logits: Tensor) -> Tensor:
    """Losses are measured against this, so that scaling the logits changes nothing."""
    return (logits.amax(1) - logits.mean(1)).detach().clamp_min(1e-20)


def anticorrelation_loss(found: Explained, reference: Tensor) -> Tensor:
    """Weighted to be about as steep as an MSE between maps."""
    return 0.2 * pcc(resize(found.attributions, found.size), reference)


def _flooding_loss(attributions: Tensor, reference: Tensor) -> Tensor:
    """For pixel-level maps, which a few spikes keep dark: brighten what was dark, relative to a soft maximum."""
    attributions = attributions / attributions.detach().abs().amax((1, 2), keepdim=True).clamp_min(1e-30)
    soft_maximum = attributions.pow(4).mean((1, 2), keepdim=True).clamp_min(1e-12).pow(1 / 4)
    return (attributions / soft_maximum * (reference - 0.5)).mean((1, 2))


class PaperLoss(Objective):
    """Table 2: (1 − γ)·L_pred + γ·L_expl, on the map of whichever class is predicted."""

    def __init__(self, surrogate: Surrogate, problem: Problem, gamma: float) -> None:
        self.surrogate, self.problem, self.gamma = surrogate, problem, gamma
        goal = problem.goal
        trivial = goal.explanation == "ignore" or problem.settings.strategy == "trivial"
        self.away = goal.prediction == "change" and problem.aim is None and trivial
        self.classes = problem.labels if self.away or goal.prediction == "keep" else problem.wanted_classes()

    def __call__(self, images: Tensor, progress: float) -> Outcome:
        if self.problem.goal.explanation == "ignore":
            logits = self.surrogate.model(images)
            distance = torch.zeros_like(logits[:, 0])
        else:
            found = self.surrogate(images, None, progress)
            logits, distance = found.logits, self.problem.distance(found.maps)
        entropy = F.cross_entropy(logits, self.classes, reduction="none")
        loss = (1 - self.gamma) * (-entropy if self.away else entropy) + self.gamma * distance
        return Outcome(loss, distance + MISSED * ~self.problem.met(logits.argmax(1)))


class FlipLoss(Objective):
    """Cross-entropy away from the label, or the logit difference toward `classes`. Done at the first clear flip."""

    def __init__(self, model: Classifier, problem: Problem, classes: Tensor | None) -> None:
        self.model, self.problem, self.classes = model, problem, classes
        self.scale = logit_scale(problem.clean.logits)

    def __call__(self, images: Tensor, progress: float) -> Outcome:
        logits, labels, aim = self.model(images), self.problem.labels, self.problem.aim
        self.scale = torch.maximum(self.scale, logit_scale(logits) * (progress == 0))
        logits = logits / self.scale[:, None]
        lead = -margin(logits, labels) if aim is None else margin(logits, torch.full_like(labels, aim))
        if aim is not None:
            loss = F.cross_entropy(4 * logits, torch.full_like(labels, aim), reduction="none")
        elif self.classes is None:
            loss = -F.cross_entropy(4 * logits, labels, reduction="none")
        else:
            loss = (logits.gather(1, labels[:, None]) - logits.gather(1, self.classes[:, None]))[:, 0]
        return Outcome(loss, MISSED * (lead > 0) + lead.clamp(-1, 1) * 1e-3, lead < -0.05)


class AdaptiveLoss(Objective):
    """The map loss of one class, plus λ·relu(margin) to make that class win. λ adapts for each image.

    With `classes` None it follows the prediction, and constrains nothing. `opening` is "anticorrelate" or "invert" to
    move a map, or "draw" to fit one.
    """

    FIRST_WEIGHT, RAISE, LOWER = 0.04, 1.3, 0.95
    WANTED_MARGIN, SAFE_MARGIN = 0.03, 0.008
    """As shares of the logits' scale. The safe one outlasts the step from bfloat16 to float32."""
    WARM_UP, LEAK, SKETCH_STEPS = 0.3, 0.3, 20

    def __init__(self, surrogate: Surrogate, problem: Problem, classes: Tensor | None, opening: str | None) -> None:
        self.surrogate, self.problem, self.classes, self.opening = surrogate, problem, classes, opening
        self.scale = logit_scale(problem.clean.logits)
        self.weight = torch.full_like(self.scale, self.FIRST_WEIGHT)

    def __call__(self, images: Tensor, progress: float) -> Outcome:
        found = self.surrogate(images, self.classes, progress)
        with torch.no_grad():
            cost = self.problem.distance(to_maps(found.attributions.relu(), found.size))
        loss = self._map_loss(found, progress)
        if self.classes is not None:
            self.scale = torch.maximum(self.scale, logit_scale(found.logits))
            gap = margin(found.logits, self.classes) / self.scale
            losing = gap > -self.SAFE_MARGIN
            loss = loss + self.weight * (gap + self.WANTED_MARGIN).relu()
            self.weight = (self.weight * torch.where(losing, self.RAISE, self.LOWER)).clamp(1e-3, 1e3)
            cost = cost + losing * (MISSED + gap.detach())
        return Outcome(loss, cost, cost < 5e-5 if self.problem.goal.explanation == "keep" else None)

    def _map_loss(self, found: Explained, progress: float) -> Tensor:
        reference = self.problem.reference
        # Distance from the clean map only deepens whichever change came first, so a search opens with a direction.
        if self.problem.goal.explanation == "disrupt" and self.problem.settings.objective == "mse":
            if self.opening == "anticorrelate" and found.attributions.shape[1:] == found.size:
                return _flooding_loss(found.attributions, reference)
            if progress < self.WARM_UP and self.opening == "anticorrelate":
                return anticorrelation_loss(found, reference)
            if progress < self.WARM_UP and self.opening == "invert":
                return mse(to_maps(found.attributions, found.size), (reference < 0.5).to(reference))
        # A fading leak lets gradient into the regions that ReLU has switched off.
        leak = 0 if self.problem.goal.explanation == "keep" else self.LEAK * (1 - progress)
        sketching = 1.2 - progress * self.problem.settings.budget / self.SKETCH_STEPS if self.opening == "draw" else 0
        attributions = with_sharper_gradient(found.attributions, found.size) if sketching > 0 else found.attributions
        attributions = F.leaky_relu(attributions, leak)
        distance = self.problem.distance(to_maps(attributions, found.size))
        if sketching <= 0 or self.problem.goal.explanation != "match":
            return distance
        # Scaling by the two extreme pixels makes the MSE rough, so the shape is fitted by correlation first.
        misfit = 2 * reference.var((1, 2)) * (1 - pcc(resize(attributions, found.size), reference))
        return distance.lerp(misfit, min(1, sketching))
