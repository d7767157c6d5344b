"""An attack's settings, and one goal on one batch of images."""

from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import torch
from torch import Tensor

from heatproof.attacks.balls import NORMS, PerImage
from heatproof.attacks.goals import OBJECTIVES, STRATEGIES, Goal
from heatproof.errors import InputError, choose, require_counts, require_positive
from heatproof.metrics.maps import mse, pcc
from heatproof.runtime.randomness import uniform_per_image

RECIPES = {"auto": 48, "paper": 500}
"""With their default steps."""
MISSED = 10.0
"""Added to the cost of an image whose prediction is not as wanted. It outweighs any map distance."""


@dataclass(frozen=True)
class AttackSettings:
    recipe: str = "auto"
    eps: float = 8 / 255
    norm: str = "linf"
    steps: int | None = None
    target: str | Path | Tensor = "square"
    tau: float | None = None
    strategy: str = "highest-wrong"
    target_class: int | str | None = None
    objective: str = "mse"
    step_size: float | None = None
    """The paper's η."""
    gamma: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        choose("recipe", self.recipe, RECIPES)
        choose("norm", self.norm, NORMS)
        choose("strategy", self.strategy, STRATEGIES)
        choose("objective", self.objective, OBJECTIVES)
        require_counts(steps=self.steps)
        require_positive(step_size=self.step_size)
        if not isinstance(self.eps, Real):
            raise InputError(f"eps must be a number, such as 8 / 255, but is {self.eps!r}.")
        if not 0 <= self.eps < (1 if self.norm == "linf" else float("inf")):
            mend = f" Did you mean {self.eps:g}/255?" if 1 <= self.eps < 256 else ""
            raise InputError(f"eps is {self.eps:g}, but it is measured on pixels in [0, 1].{mend}")
        if self.gamma is not None and not 0 <= self.gamma <= 1:
            raise InputError(f"gamma must lie in [0, 1], but is {self.gamma}.")
        if self.recipe != "paper" and (self.step_size or self.gamma is not None):
            raise InputError("step_size and gamma belong to the `paper` recipe; `auto` has nothing to tune.")

    @property
    def budget(self) -> int:
        return self.steps or RECIPES[self.recipe]


class Candidates(PerImage):
    """Images with what the real model makes of them."""

    def __init__(self, images: Tensor, logits: Tensor, maps: Tensor) -> None:
        self.images, self.logits, self.maps = images, logits, maps

    @property
    def predictions(self) -> Tensor:
        return self.logits.argmax(1)

    def replaced(self, rows: Tensor, others: "Candidates") -> "Candidates":
        return Candidates(
            *(mine.index_copy(0, rows, theirs) for mine, theirs in zip(vars(self).values(), vars(others).values()))
        )


class Problem(PerImage):
    def __init__(
        self, goal: Goal, settings: AttackSettings, clean: Candidates, labels: Tensor, target: Tensor, aim: int | None
    ) -> None:
        self.goal, self.settings, self.clean, self.labels, self.aim = goal, settings, clean, labels, aim
        self.ball = NORMS[settings.norm](clean.images, settings.eps)
        self.reference = target.to(clean.maps).expand_as(clean.maps) if goal.explanation == "match" else clean.maps

    def met(self, predictions: Tensor) -> Tensor:
        """Is the prediction as the goal wants it?"""
        if self.goal.prediction == "change":
            return predictions != self.labels if self.aim is None else predictions == self.aim
        return (predictions == self.clean.predictions) | (self.goal.prediction == "ignore")

    def distance(self, maps: Tensor) -> Tensor:
        """The explanation term, signed so that the attacker wants it low."""
        if self.goal.explanation == "disrupt":
            return -OBJECTIVES[self.settings.objective](maps, self.reference)
        return mse(maps, self.reference) * (self.goal.explanation != "ignore")

    def cost(self, predictions: Tensor, maps: Tensor) -> Tensor:
        return self.distance(maps) + MISSED * ~self.met(predictions)

    def broken(self, found: Candidates, tau: float) -> Tensor:
        """Images on which the attacker has plainly won, so that more search would not change the verdict."""
        distance = mse(found.maps, self.reference)
        won = {
            "ignore": torch.ones_like(distance, dtype=torch.bool),
            "keep": distance < 0.001,
            "match": distance < tau / 3,
            "disrupt": (distance > 0.25) | (pcc(found.maps, self.reference) < 0),
        }[self.goal.explanation]
        return won & self.met(found.predictions)

    def wanted_classes(self) -> Tensor:
        """The class to aim the prediction at."""
        if self.goal.prediction != "change":
            return self.clean.predictions
        if self.aim is not None:
            return torch.full_like(self.labels, self.aim)
        if self.settings.strategy == "random":
            count = self.clean.logits.shape[1]
            draw = uniform_per_image(self.clean.images, self.settings.seed, "class").flatten(1)[:, 0] / 2 + 0.5
            return (self.labels + 1 + (draw * (count - 1)).long().clamp_max(count - 2)) % count
        return self.wrong_classes(1)[:, 0]

    def wrong_classes(self, most: int) -> Tensor:
        """The likeliest first."""
        others = self.clean.logits.scatter(1, self.labels[:, None], -torch.inf)
        return others.topk(min(most, others.shape[1] - 1)).indices

    def start(self, radius: float, *key: object) -> Tensor:
        return self.ball.around(uniform_per_image(self.clean.images, self.settings.seed, *key), radius)

    def noise(self) -> Tensor:
        """The control: a random change that spends all of ε."""
        return self.ball.around(uniform_per_image(self.clean.images, self.settings.seed, "noise").sign())
