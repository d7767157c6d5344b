"""Hardening in stages: going back after a collapse, and finding the ε that an accuracy budget allows."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from heatproof.attacks.api import attack
from heatproof.data.imageset import ImageSet
from heatproof.defenses.base import Setup, TrainingBatch
from heatproof.models.classifier import Classifier
from heatproof.results.harden import Stage
from heatproof.settings.harden import USUAL_EPS
from heatproof.speedups.copies import Tuned
from heatproof.training.augment import SHIFT, shift_and_mirror, warp
from heatproof.training.classifiers import Trainer
from heatproof.training.evaluate import accuracy, kappa
from heatproof.training.fit import Collapsed, Log, Losses, snapshot

LEVEL = 1 / 255
SEARCH = ((1, 3), (1, 2), (1, 1.5), (0.7, 1.2), (0.4, 1))
"""For each stage of a search: its share of the rate, and the largest factor by which ε may grow after it."""
LEAST_EPS, LEAST_FACTOR = LEVEL / 2, 0.6
SPENT_SHARE, AIMED_SHARE = 0.8, 0.75
"""Of the budget. A model chosen for its accuracy on some images does a little worse on others."""
HELD_SHARE, HELD_IMAGES, HELD_STEPS = 0.8, 300, 8
"""A model is held to an ε if a short attack leaves this share of its accuracy."""
RETREATS = ((1, 1), (1 / 3, 1), (1 / 3, 1 / 2), (1 / 9, 1 / 4))
"""The shares of the rate and of ε that are tried in turn while training collapses."""
COLLAPSED_SHARE, WATCHED_IMAGES = 0.3, 128
"""Training has collapsed when the model keeps less than this share of the original's lead over chance."""
REFITTING_BATCHES = 50
"""At BatchNorm's usual momentum, these leave under 1% of the old statistics."""
ONE_STEP_EPS = 3 / 255
"""Above it a model learns to blunt a one-step attack, and stays open to a longer one."""


@dataclass
class StagedTraining:
    setup: Setup
    trainer: Trainer
    validation: ImageSet
    """For the end of a stage. The trainer has a few of them, for the curve by epoch."""
    mirror: bool
    repeatable: bool
    stages: list[Stage] = field(default_factory=list)
    log: Log = field(default_factory=Log)

    def __post_init__(self) -> None:
        self._module, inputs = self.setup.model.module, self.trainer.inputs
        self._watched = inputs.data.sample(WATCHED_IMAGES, self.setup.settings.seed)
        self._lead = kappa(inputs.model, self._watched, inputs.model.device)
        self._done = self._attack_seconds = 0.0

    def train_for(self, eps: float) -> float:
        """Return the ε that was trained for. If every try collapses, that is 0 and the weights are the original's."""
        for rate, reach in RETREATS:
            start = min(0.3 * eps * reach, LEVEL) if self.setup.defense.distils else 0.3 * eps * reach
            if self._stage(start, eps * reach, 1, rate) is not None:
                return eps * reach
        return 0

    def train_within(self, original_accuracy: float, budget: float) -> float:
        """Steer ε by the accuracy that each stage has spent. Return the ε of the result, or 0 if nothing fitted.

        A stage that ends over the budget is not undone, since the next wins the accuracy back at a lower ε.
        """
        floor = original_accuracy - SPENT_SHARE * budget - 1e-6
        kept, reached = snapshot(self._module), 0.0
        trained, eps, caution, fits = 0.0, LEVEL, 1.0, True
        for rate, most in SEARCH:
            score = self._stage(min(eps, trained or 0.3 * eps), eps, 1 / len(SEARCH), rate * caution, floor)
            self._done += 1 / len(SEARCH)
            if score is None:
                caution /= 3
                continue
            trained, fits = eps, score >= floor
            if fits:
                kept, reached = snapshot(self._module), eps
            factor = AIMED_SHARE * budget / spent if (spent := original_accuracy - score) > 0 else most
            eps = min(USUAL_EPS, max(LEAST_EPS, eps * min(most, max(LEAST_FACTOR, factor))))
        return reached if fits else self._step_back(kept, reached, trained, floor)

    def _step_back(self, kept: dict[str, Tensor], reached: float, eps: float, floor: float) -> float:
        """Average the weights with the last that passed, until they fit the budget."""
        trained = snapshot(self._module)
        for share in (0.75, 0.5, 0.25):
            self._module.load_state_dict({name: _blend(kept[name], trained[name], share) for name in kept})
            score, between = self._accuracy(), reached + share * (eps - reached)
            self.stages.append(Stage(eps=between, epochs=0, accuracy=score, outcome=_outcome(score, floor)))
            if score >= floor:
                return between
        self._module.load_state_dict(kept)
        return reached

    def _stage(self, start: float, eps: float, share: float, rate: float, floor: float = 0) -> float | None:
        """Train while ε grows from `start`, and return the validation accuracy. A collapse is undone and gives None."""
        setup, recipe, before = self.setup, self.setup.recipe, snapshot(self._module)
        if setup.defense.distils and not setup.settings.lr:  # a larger ε needs features further from the original's
            rate *= math.sqrt(max(1, eps / LEVEL))
        schedule = replace(recipe.schedule, epochs=recipe.schedule.epochs * share, lr=recipe.schedule.lr * rate)
        recipe = replace(recipe, schedule=schedule, first_eps_share=start / eps)
        if setup.defense.distils and eps > ONE_STEP_EPS and not setup.settings.attack_steps:
            recipe = replace(recipe, attack_steps=max(2, recipe.attack_steps))
        setup = replace(setup, recipe=recipe, attacker=replace(setup.attacker, eps=eps))
        trainer = replace(
            self.trainer,
            settings=self.trainer.settings.model_copy(update={"eps": eps}),
            stage=len(self.stages),
            progress=lambda task, done: self.trainer.progress(
                f"ε {255 * eps:.3g}/255, {task}", self._done + share * done
            ),
        )
        stage = Stage(eps=eps, epochs=schedule.epochs, lr=schedule.lr, accuracy=None, outcome="collapsed")
        self.stages.append(stage)
        try:
            log = trainer.fit(
                lambda *inputs: self._losses(setup, *inputs),
                schedule,
                repeatable=self.repeatable,
                attack_seconds=lambda: self._attack_seconds,
                has_collapsed=None if recipe.published else self._has_collapsed,
            )
        except Collapsed:
            self._module.load_state_dict(before)
            return None
        if recipe.refits_batch_norm and recipe.adapts_batch_norm:
            self._refit_batch_norm(schedule.batch_size)
        self.log.epochs += log.epochs
        self.log.seconds = {name: spent + log.seconds[name] for name, spent in self.log.seconds.items()}
        score = self._accuracy()
        stage.accuracy, stage.outcome = score, _outcome(score, floor)
        return score

    def _losses(self, setup: Setup, images: Tensor, labels: Tensor, done: Tensor) -> Losses:
        if isinstance(setup.attacked_model, Tuned) and setup.attacked_model is not setup.model:
            setup.attacked_model.follow(setup.model)
        images = warp(images, self.mirror) if setup.recipe.warps else shift_and_mirror(images, self.mirror, SHIFT)
        batch = TrainingBatch(setup, images, labels, done)
        terms = setup.defense.loss(batch, setup.recipe.weights)
        self._attack_seconds = batch.attack_seconds
        return terms

    @torch.no_grad()
    def _refit_batch_norm(self, batch_size: int) -> None:
        model, data = self.setup.model, self.trainer.inputs.data
        order = data.balanced_order(self.setup.settings.seed)
        size = min(batch_size, len(order))
        with model.learning():
            for rows in order[torch.arange(REFITTING_BATCHES * size) % len(order)].split(size):
                model(data.read(rows, model.device))

    def _has_collapsed(self) -> bool:
        """An original that is itself near chance has nothing to lose."""
        model = self.setup.model
        return self._lead > COLLAPSED_SHARE and kappa(model, self._watched, model.device) < COLLAPSED_SHARE * self._lead

    def _accuracy(self) -> float:
        return accuracy(self.setup.model, self.validation, self.setup.model.device)


def held_eps(model: Classifier, validation: ImageSet, trained: float, seed: int) -> float:
    """The largest ε, up to the one trained for, to which the model is held. 0 if one grey level is too much."""
    data = validation.sample(HELD_IMAGES, seed)

    def gives_way(levels: int) -> bool:
        found = attack(model, data, goal="po", eps=levels / 255, steps=HELD_STEPS, seed=seed)
        assert data.labels is not None
        clean, robust = (int(each.eq(data.labels).sum()) for each in (found.clean_predictions, found.predictions))
        return robust < HELD_SHARE * clean

    return bisect_left(range(1, max(1, round(trained * 255 + 1e-6)) + 1), True, key=gives_way) / 255


def _outcome(score: float, floor: float) -> str:
    return "passed" if score >= floor else "over budget"


def _blend(start: Tensor, end: Tensor, share: float) -> Tensor:
    return torch.lerp(start, end, share) if start.is_floating_point() else end
