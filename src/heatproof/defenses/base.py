"""What a defense is, and the batch that its loss is given."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from heatproof.attacks.balls import Ball, LInfinity
from heatproof.attacks.criterion import Attacker
from heatproof.attacks.goals import GOALS, Goal
from heatproof.defenses.evidence import Evidence, read_evidence
from heatproof.explainers.base import Explained, Explainer
from heatproof.models.classifier import Classifier
from heatproof.models.smoothing import SmoothReLUs
from heatproof.settings.harden import HardenSettings
from heatproof.systems.surrogate import Surrogate
from heatproof.training.fit import Losses
from heatproof.training.schedule import Schedule

DEFAULT_GOAL = "dual-untargeted"


@dataclass(frozen=True)
class LossWeights:
    prediction: float = 1.0
    """λ_p"""
    fidelity: float = 1.0
    """λ_e1: on the distance to the original model's map."""
    stability: float = 1.0
    """λ_e2: on the distance between the clean and the attacked map."""


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    weights: LossWeights = LossWeights()
    attack_steps: int = 2
    softplus: float | None = None
    """The papers' β smoothing, which the trained network keeps. None leaves the network as it is."""
    published: bool = False
    eps_share: float = 1.0
    """Training at a little under the audited ε keeps more clean accuracy than it costs in robustness."""
    first_eps_share: float = 0.3
    eps_ramp: float = 0.2
    """The share of the run over which ε grows: the full ε at once wipes out pretrained features."""
    adapts_batch_norm: bool = True
    refits_batch_norm: bool = False
    """Training ends by taking BatchNorm's statistics from clean images, since it saw mostly heavy noise."""
    warps: bool = False
    """Images are zoomed, turned and relit, where otherwise they are only shifted."""


@dataclass(frozen=True)
class Defense:
    name: str
    loss: Callable[["TrainingBatch", LossWeights], Losses]
    adversary: Callable[["TrainingBatch"], Tensor]
    default: Recipe
    paper: Callable[[str], Recipe] | None = None
    """The published recipe for training against a goal."""
    uses_maps: bool = False
    uses_clean_pass: bool = True
    limits: str = "Nothing is promised beyond this ε, this explainer and this kind of image."
    """What it does not protect, for the report."""
    searched_weights: tuple[str, ...] = ()
    """For a defense that trains against a goal: the `LossWeights` that a study's search varies."""
    version: int = 1
    """Raise it when a change makes a study's stored models stale."""
    used_weights: tuple[str, ...] = ("prediction", "fidelity", "stability")
    """Those of the `LossWeights` that its loss reads."""
    distils: bool = False
    """It learns from the original alone: it keeps the head, reads no labels, and can find its own ε."""

    @property
    def takes_goal(self) -> bool:
        return bool(self.searched_weights)


@dataclass(frozen=True)
class Setup:
    """What stays the same through a run."""

    defense: Defense
    recipe: Recipe
    model: Classifier
    attacked_model: Classifier
    """Has the weights of `model`, frozen and in evaluation mode."""
    original: Classifier
    explainer: Explainer
    attacker: Attacker
    settings: HardenSettings

    @property
    def goal(self) -> Goal:
        return GOALS[self.settings.goal or DEFAULT_GOAL]


@dataclass
class TrainingBatch:
    """Each part is computed when a loss first asks for it."""

    setup: Setup
    images: Tensor
    labels: Tensor
    progress: float | Tensor = 1.0
    attack_seconds: float = 0.0

    @property
    def eps(self) -> float | Tensor:
        recipe, eps = self.setup.recipe, self.setup.attacker.eps
        grown = recipe.first_eps_share + (1 - recipe.first_eps_share) / recipe.eps_ramp * self.progress
        return eps if recipe.published else eps * torch.as_tensor(grown).clamp_max(recipe.eps_share)

    @property
    def surrogate(self) -> Surrogate:
        return Surrogate(self._explained(self.setup.attacked_model), self.setup.explainer)

    @cached_property
    def ball(self) -> Ball:
        return LInfinity(self.images, self.eps, whole_levels=False)

    @cached_property
    def attacked_images(self) -> Tensor:
        started = time.perf_counter()
        images = self.setup.defense.adversary(self).detach()
        self.attack_seconds = time.perf_counter() - started
        return images

    @cached_property
    def original(self) -> Explained:
        return self.setup.explainer(self._explained(self.setup.original), self.images)

    @cached_property
    def original_evidence(self) -> Evidence:
        return read_evidence(self.setup.original, self.images).detach()

    @property
    def clean(self) -> Explained:
        return self._passes[0]

    @property
    def attacked(self) -> Explained:
        return self._passes[-1]

    def learning(self) -> AbstractContextManager[Any]:
        """The model in training mode, with BatchNorm as the recipe wants it."""
        return self.setup.model.learning(self.setup.recipe.adapts_batch_norm)

    def smoothing(self, needs_curvature: bool = False) -> AbstractContextManager[Any]:
        """Lets a loss on a ReLU network's input gradient have a derivative."""
        return SmoothReLUs(10) if needs_curvature else nullcontext()

    def _explained(self, model: Classifier) -> Classifier:
        """A map term on the plain logits is met most cheaply by painting one stable map under all classes."""
        return model if self.setup.recipe.published else model.centred()

    @cached_property
    def _passes(self) -> list[Explained]:
        """One pass for both, so that BatchNorm trains on the mixture that it will later average."""
        setup, size = self.setup, tuple(self.images.shape[2:])
        parts = [self.images] * setup.defense.uses_clean_pass + [self.attacked_images]
        images, sizes = torch.cat(parts), [len(part) for part in parts]
        curved = setup.defense.uses_maps and setup.explainer.gradient != "direct"
        with self.learning(), self.smoothing(curved):
            if setup.defense.uses_maps:
                found = setup.explainer(self._explained(setup.model), images, None, True)
            else:
                found = Explained(setup.model(images), images.new_empty(len(images), 0, 0), size)
        pairs = zip(found.logits.split(sizes), found.attributions.split(sizes))
        return [Explained(logits, attributions, size, found.signed) for logits, attributions in pairs]
