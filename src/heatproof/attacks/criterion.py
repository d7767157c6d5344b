"""What an attack is given: the attacker's powers, a batch of images, and what counts as success on it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from heatproof.attacks.balls import NORMS
from heatproof.attacks.goals import OBJECTIVES, Goal
from heatproof.attacks.targets import Target
from heatproof.metrics.maps import MOVED_MSE, has_moved, mse, pcc
from heatproof.runtime.randomness import uniform_per_image
from heatproof.settings.attack import AttackSettings
from heatproof.systems.base import Outputs, PerImage


@dataclass(frozen=True)
class Attacker:
    """The settings, with those filled in that depend on the model and the images."""

    eps: float
    target: Target
    settings: AttackSettings = field(default_factory=AttackSettings)
    steps: int = 48
    target_class: int | None = None
    queries: int = 0
    """What one search by queries may spend on an image."""
    hasty: bool = False
    """It leaves an image at the first success, however narrow."""


class Batch(PerImage):
    """Clean images, their labels, and the ε-ball around each."""

    def __init__(self, attacker: Attacker, clean: Outputs, labels: Tensor | None = None) -> None:
        self.attacker, self.clean = attacker, clean
        self.labels = clean.predictions if labels is None else labels
        self.ball = NORMS[attacker.settings.norm](clean.images, attacker.eps)

    def noise(self, *key: object) -> Tensor:
        """Uniform in [-1, 1], and the same for an image whichever batch it is in."""
        return uniform_per_image(self.clean.images, self.attacker.settings.seed, *key)

    def random_start(self, radius: float, *key: object) -> Tensor:
        return self.ball.around(self.noise(*key), radius)

    def wrong_classes(self, most: int) -> Tensor:
        """The likeliest first."""
        others = self.clean.logits.scatter(1, self.labels[:, None], -torch.inf)
        return others.topk(min(most, others.shape[1] - 1)).indices


@dataclass
class Score(PerImage):
    """How well images serve a goal. The prediction counts first, and then the map."""

    missed: Tensor
    """The prediction is not as the goal wants it."""
    distance: Tensor
    """The attacker wants it low."""

    def beats(self, other: "Score") -> Tensor:
        return torch.where(self.missed == other.missed, self.distance < other.distance, other.missed)

    def where(self, chosen: Tensor, other: "Score") -> "Score":
        return Score(self.missed.where(chosen, other.missed), self.distance.where(chosen, other.distance))

    def best(self, other: "Score") -> "Score":
        return self.where(self.beats(other), other)

    def gain_over(self, earlier: "Score") -> Tensor:
        """What the map gained, or 1 where the prediction was won since."""
        return torch.where(earlier.missed & ~self.missed, 1.0, earlier.distance - self.distance)


class Criterion(PerImage):
    """One goal on one batch."""

    def __init__(self, goal: Goal, batch: Batch) -> None:
        self.goal, self.batch, self.attacker, maps = goal, batch, batch.attacker, batch.clean.maps
        self.reference = self.attacker.target.map.to(maps).expand_as(maps) if goal.explanation == "match" else maps

    def prediction_as_wanted(self, predictions: Tensor) -> Tensor:
        if self.goal.prediction == "change":
            wanted = self.attacker.target_class
            return predictions != self.batch.labels if wanted is None else predictions == wanted
        return (predictions == self.batch.clean.predictions) | (self.goal.prediction == "ignore")

    def distance(self, maps: Tensor) -> Tensor:
        """The explanation term, signed so that the attacker wants it low."""
        if self.goal.explanation == "disrupt":
            return -OBJECTIVES[self.attacker.settings.objective](maps, self.reference)
        return mse(maps, self.reference) * (self.goal.explanation != "ignore")

    def score(self, found: Outputs) -> Score:
        return Score(~self.prediction_as_wanted(found.predictions), self.distance(found.maps))

    def is_adversarial(self, found: Outputs) -> Tensor:
        """Both parts of the goal are reached. A target without τ counts as drawn under the square's."""
        moved, tau = has_moved(found.maps, self.reference), self.attacker.target.tau or MOVED_MSE
        won = {"keep": ~moved, "disrupt": moved, "match": mse(found.maps, self.reference) < tau}
        return won.get(self.goal.explanation, True) & self.prediction_as_wanted(found.predictions)

    def is_settled(self, found: Outputs) -> Tensor:
        """The attacker has won so plainly that more search would not change the verdict."""
        if self.attacker.hasty:
            return self.is_adversarial(found)
        distance, target = mse(found.maps, self.reference), self.attacker.target
        inverted = (distance > 0.25) | (pcc(found.maps, self.reference) < 0)
        drawn = distance < target.nearest + ((target.tau or MOVED_MSE) - target.nearest) / 3
        won = {"keep": distance < 0.001, "disrupt": inverted, "match": drawn}
        return won.get(self.goal.explanation, True) & self.prediction_as_wanted(found.predictions)

    def is_near_best(self, found: Outputs) -> Tensor:
        """More search would hardly change the figures either. Whoever asks for few steps does not want the best."""
        if self.attacker.steps < Attacker.steps:
            return self.is_settled(found)
        distance = mse(found.maps, self.reference)
        near = {"keep": distance < 5e-4, "disrupt": distance > 0.35}
        return near.get(self.goal.explanation, distance < self.attacker.target.nearest + 0.01)

    def wanted_classes(self) -> Tensor:
        """The class to aim the prediction at."""
        batch = self.batch
        if self.goal.prediction != "change":
            return batch.clean.predictions
        if self.attacker.target_class is not None:
            return torch.full_like(batch.labels, self.attacker.target_class)
        if self.attacker.settings.strategy == "random":
            count, draw = batch.clean.logits.shape[1], batch.noise("class").flatten(1)[:, 0] / 2 + 0.5
            return (batch.labels + 1 + (draw * (count - 1)).long().clamp_max(count - 2)) % count
        return batch.wrong_classes(1)[:, 0]
