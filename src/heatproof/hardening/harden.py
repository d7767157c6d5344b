"""`heatproof.harden`: fine-tune with a defense."""

import math
import os
import time
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from heatproof.attacks.criterion import Attacker
from heatproof.attacks.targets import make_target
from heatproof.defenses.base import DEFAULT_GOAL, Defense, Recipe, Setup, TrainingBatch
from heatproof.defenses.table import DEFAULT_DEFENSE, DEFENSES, get_defense
from heatproof.errors import InputError, choose
from heatproof.explainers.table import get_explainer
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.results.record import Record
from heatproof.results.train import TrainResults
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.harden import HardenSettings
from heatproof.speedups.copies import Tuned, following_copy, frozen_copy, trainable_copy
from heatproof.systems.gradient_check import is_differentiable
from heatproof.training.augment import SHIFT, may_mirror, shift_and_mirror
from heatproof.training.classifiers import Trained, Trainer, within_memory
from heatproof.training.evaluate import predict
from heatproof.training.fit import Losses

TUNED_FOR_PARAMETERS = 300_000
"""The default rates suit a ResNet-20. Larger networks get them divided by the square root of their excess."""
FEWEST_STEPS, SMALLEST_BATCH, MOST_EPOCHS = 1000, 128, 20
"""By default, a small data set gets smaller batches and then more epochs, within these bounds."""


def harden(
    model: Model, images: Any, labels: Any = None, defense: str | Defense = DEFAULT_DEFENSE, **options: Any
) -> Classifier:
    """A new, fine-tuned classifier. The given one is not changed. `options` are those of `HardenSettings`."""
    return fine_tune(model, images, labels, defense, **options).model


def fine_tune(
    model: Model,
    images: Any,
    labels: Any = None,
    defense: str | Defense = DEFAULT_DEFENSE,
    *,
    workdir: str | os.PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Trained[TrainResults]:
    """With `workdir`, a killed run resumes from there."""
    started, settings = time.perf_counter(), HardenSettings.of(options | {"defense": defense})
    chosen, seed = get_defense(defense), settings.seed
    built_in = (chosen.loss, chosen.adversary) in [(each.loss, each.adversary) for each in DEFENSES.values()]
    for name in ("goal", "gamma"):
        if built_in and not chosen.takes_goal and getattr(settings, name) is not None:
            raise InputError(f"{chosen.name} trains against no goal. Leave out --{name}, or choose an x- defense.")
    for name in settings.lambdas or ():
        choose(f"loss weight of {chosen.name}", name, dict.fromkeys(chosen.used_weights))
    with isolated(seed):
        inputs = prepare(model, images, labels, device=settings.device, limit=settings.limit, seed=seed, split="train")
        data = inputs.data
        if len(data) < 3:
            raise InputError("Hardening needs at least three images, and thousands to work well.")
        if data.labels is None:
            data = replace(data, labels=predict(inputs.model, data, inputs.model.device))
        validation, data = data.split(min(500, max(1, len(data) // 50)), seed)
        setup = build_setup(inputs, chosen, settings)
        recipe, mirror = setup.recipe, may_mirror(inputs.probe) if settings.mirror is None else settings.mirror
        attacking = 0.0

        def losses(pixels: Tensor, targets: Tensor, done: Tensor) -> Losses:
            nonlocal attacking
            if isinstance(setup.attacked_model, Tuned) and setup.attacked_model is not setup.model:
                setup.attacked_model.follow(setup.model)
            batch = TrainingBatch(setup, shift_and_mirror(pixels, mirror, SHIFT), targets, done)
            terms, attacking = chosen.loss(batch, recipe.weights), batch.attack_seconds
            return terms

        trainer = Trainer(replace(inputs, data=data), setup.model, validation, settings, workdir, progress)
        log = trainer.fit(losses, recipe.schedule, built_in and not setup.explainer.foreign, lambda: attacking)
        result = trainer.model()
    used = settings.model_dump(include={"recipe", "eps", "step_size", "gamma", "seed"}) | asdict(recipe.schedule)
    used |= {"defense": chosen.name, "goal": setup.goal.name if chosen.takes_goal else None, "mirror": mirror}
    used |= {"explainer": setup.explainer.name, "target": setup.attacker.target.name, "softplus": recipe.softplus}
    used |= {"attack_steps": recipe.attack_steps, "lambdas": asdict(recipe.weights)}
    run = machine_facts(result.device) | {"seconds": time.perf_counter() - started, "time_spent": log.seconds}
    results = {"settings": inputs.describe() | used, "limits": chosen.limits, "epochs": log.epochs, "run": run}
    return Trained(result, Record(TrainResults.model_validate(results | {"kind": "fine-tune"})))


def build_setup(inputs: Inputs, defense: Defense, settings: HardenSettings) -> Setup:
    model, probe, explainer = inputs.model, inputs.probe, get_explainer(settings.explainer)
    if defense.uses_maps and not is_differentiable(explainer, model, probe):
        raise InputError(f"{defense.name} needs a differentiable explainer, and {explainer.name} is not. Try trades.")
    target = make_target("square" if settings.target is None else settings.target, (probe.shape[2], probe.shape[3]))
    attacker = Attacker(settings.eps, replace(target, map=target.map.to(model.device)))
    recipe = _recipe(defense, settings, inputs)
    recipe = replace(
        recipe,
        schedule=recipe.schedule.overridden(settings.epochs, settings.lr, settings.batch_size),
        weights=replace(recipe.weights, **(settings.lambdas or {})),
        attack_steps=settings.attack_steps or recipe.attack_steps,
    )
    if explainer.foreign:  # it may rely on the module's layers being as they were
        learner = model.clone().thawed()
        return Setup(defense, recipe, learner, learner, model, explainer, attacker, settings)
    order = 1 if explainer.uses_layer else 2
    learner = trainable_copy(model, probe, closed_form=True, order=order)
    original, follower = frozen_copy(model, probe, order=order), following_copy(model, probe, order) or learner
    return Setup(defense, recipe, learner, follower, original, explainer, attacker, settings)


def _recipe(defense: Defense, settings: HardenSettings, inputs: Inputs) -> Recipe:
    if settings.recipe == "paper":
        if defense.paper is None:
            raise InputError(f"{defense.name} is not from the paper, so it has no `paper` recipe. Leave out --recipe.")
        return defense.paper(settings.goal or DEFAULT_GOAL)
    usual, count = defense.default.schedule, len(inputs.data)
    batch = min(usual.batch_size, max(SMALLEST_BATCH, int(count * (settings.epochs or usual.epochs) / FEWEST_STEPS)))
    schedule = within_memory(replace(usual, batch_size=batch), inputs).stretched(count, FEWEST_STEPS, MOST_EPOCHS)
    size = sum(weight.numel() for weight in inputs.model.parameters())
    rate = usual.lr * math.sqrt(batch / usual.batch_size * min(1, TUNED_FOR_PARAMETERS / max(size, 1)))
    return replace(defense.default, schedule=replace(schedule, lr=rate))
