"""`heatproof.harden`: fine-tune with a defense."""

import math
import os
import time
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from heatproof.arguments import checked
from heatproof.attacks.goals import GOALS
from heatproof.attacks.problem import RECIPES, AttackSettings
from heatproof.attacks.targets import make_target
from heatproof.defenses.base import Batch, Defense, Recipe, Setup
from heatproof.defenses.table import DEFAULT_DEFENSE, DEFENSES, get_defense
from heatproof.errors import InputError, choose, require_counts, require_positive
from heatproof.explainers.base import Explainer
from heatproof.explainers.table import ExplainerLike, get_explainer, is_differentiable
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Device, Inputs, Model, prepare
from heatproof.results.record import Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.speedups.copies import Tuned, following_copy, frozen_copy, trainable_copy
from heatproof.training.augment import SHIFT, may_mirror, shift_and_mirror
from heatproof.training.classifiers import Trained, fit_classifier, within_memory
from heatproof.training.evaluate import predict
from heatproof.training.fit import Losses

TUNED_FOR_PARAMETERS = 300_000
"""The default rates suit a ResNet-20. Larger networks get them divided by the square root of their excess."""
FEWEST_STEPS, SMALLEST_BATCH, MOST_EPOCHS = 1000, 128, 20
"""By default, a small data set gets smaller batches and then more epochs, within these bounds."""


def harden(
    model: Model, images: Any, labels: Any = None, defense: str | Defense = DEFAULT_DEFENSE, **options: Any
) -> Classifier:
    """A new, fine-tuned classifier. The given one is not changed. See `fine_tune` for the options."""
    return fine_tune(model, images, labels, defense, **options).model


@checked
def fine_tune(
    model: Model,
    images: Any,
    labels: Any = None,
    defense: str | Defense = DEFAULT_DEFENSE,
    *,
    recipe: str = "auto",
    goal: str = "dual-untargeted",
    explainer: ExplainerLike = "gradcam",
    target: Any = "square",
    eps: float = 8 / 255,
    epochs: float | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    attack_steps: int | None = None,
    lambdas: dict[str, float] | None = None,
    step_size: float | None = None,
    gamma: float | None = None,
    mirror: bool | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: Device = None,
    workdir: str | os.PathLike | None = None,
    progress: Progress = silent,
) -> Trained:
    """`goal` and `target` are what the x- defenses train against. With `workdir`, a killed run resumes."""
    started = time.perf_counter()
    chosen, aim, method = get_defense(defense), choose("goal", goal, GOALS), get_explainer(explainer)
    attack = AttackSettings(recipe, eps, target=target, step_size=step_size, gamma=gamma, seed=seed)
    require_positive(eps=eps, epochs=epochs)
    require_counts(attack_steps=attack_steps)
    for name, weight in (lambdas or {}).items():
        choose(f"loss weight of {chosen.name}", name, dict.fromkeys(chosen.used_weights))
        if not isinstance(weight, int | float) or weight < 0:
            raise InputError(f"The loss weight {name} must be a number of 0 or more, not {weight!r}.")
    with isolated(seed):
        inputs = prepare(model, images, labels, device=device, limit=limit, seed=seed, split="train")
        data = inputs.data
        if len(data) < 3:
            raise InputError("Hardening needs at least three images, and thousands to work well.")
        if data.labels is None:
            data = replace(data, labels=predict(inputs.model, data, inputs.model.device))
        validation, data = data.split(min(500, max(1, len(data) // 50)), seed)
        plan = _recipe(chosen, recipe, goal, inputs, epochs)
        plan = replace(
            plan,
            schedule=plan.schedule.overridden(epochs=epochs, lr=lr, batch_size=batch_size),
            weights=replace(plan.weights, **(lambdas or {})),
            attack_steps=attack_steps or plan.attack_steps,
        )
        setup = build_setup(inputs, chosen, plan, method, goal, attack)
        mirror = may_mirror(inputs.probe) if mirror is None else mirror
        settings = inputs.describe() | asdict(plan.schedule) | {"lambdas": asdict(plan.weights)}
        settings |= {"defense": chosen.name, "recipe": recipe, "goal": aim.name, "explainer": method.name, "eps": eps}
        settings |= {"attack_steps": plan.attack_steps, "softplus": plan.softplus, "mirror": mirror, "seed": seed}
        settings |= {"target": os.path.basename(target) if isinstance(target, str | os.PathLike) else "custom"}

        def losses(pixels: Tensor, targets: Tensor, done: Tensor) -> Losses:
            if isinstance(setup.attacked_model, Tuned) and setup.attacked_model is not setup.model:
                setup.attacked_model.follow(setup.model)
            moved = shift_and_mirror(pixels, mirror, SHIFT)
            return chosen.loss(Batch(setup, moved, targets, done), plan.weights)

        parts = chosen.loss, chosen.adversary
        built_in = not method.foreign and parts in [(each.loss, each.adversary) for each in DEFENSES.values()]
        result, log = fit_classifier(
            inputs,
            setup.model,
            data,
            validation,
            losses,
            plan.schedule,
            settings,
            workdir,
            setup.log,
            progress,
            built_in,
        )
    run = machine_facts(result.device) | {"seconds": time.perf_counter() - started, "time_spent": log.seconds}
    results = {"kind": "fine-tune", "settings": settings, "limits": chosen.limits, "epochs": log.epochs, "run": run}
    return Trained(result, Record(results))


def build_setup(
    inputs: Inputs, defense: Defense, recipe: Recipe, explainer: Explainer, goal: str, attack: AttackSettings
) -> Setup:
    model, probe = inputs.model, inputs.probe
    if defense.uses_maps and not is_differentiable(explainer, model, probe):
        raise InputError(f"{defense.name} needs a differentiable explainer, and {explainer.name} is not. Try trades.")
    target = make_target(attack.target, (probe.shape[2], probe.shape[3])).map.to(model.device)
    if explainer.foreign:  # it may rely on the module's layers being as they were
        learner = model.clone().thawed()
        return Setup(defense, recipe, learner, learner, model, explainer, GOALS[goal], attack, target)
    learner = trainable_copy(model, probe, closed_form=True)
    original, follower = frozen_copy(model, probe), following_copy(model, probe) or learner
    return Setup(defense, recipe, learner, follower, original, explainer, GOALS[goal], attack, target)


def _recipe(defense: Defense, name: str, goal: str, inputs: Inputs, epochs: float | None) -> Recipe:
    choose("recipe", name, RECIPES)
    if name == "paper":
        if defense.paper is None:
            raise InputError(f"{defense.name} is not from the paper, so it has no `paper` recipe. Leave out --recipe.")
        return defense.paper(goal)
    usual, count = defense.default.schedule, len(inputs.data)
    batch = min(usual.batch_size, max(SMALLEST_BATCH, int(count * (epochs or usual.epochs) / FEWEST_STEPS)))
    schedule = within_memory(replace(usual, batch_size=batch), inputs).stretched(count, FEWEST_STEPS, MOST_EPOCHS)
    size = sum(weight.numel() for weight in inputs.model.parameters())
    rate = usual.lr * math.sqrt(batch / usual.batch_size * min(1, TUNED_FOR_PARAMETERS / max(size, 1)))
    return replace(defense.default, schedule=replace(schedule, lr=rate))
