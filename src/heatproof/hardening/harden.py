"""`heatproof.harden`: fine-tune with a defense."""

import os
import time
import warnings
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from heatproof.attacks.criterion import Attacker
from heatproof.attacks.targets import make_target
from heatproof.data.imageset import ImageSet
from heatproof.defenses.base import Defense, Setup
from heatproof.defenses.table import DEFAULT_DEFENSE, DEFENSES, get_defense
from heatproof.errors import InputError, choose
from heatproof.explainers.foreign import with_known_sign
from heatproof.explainers.table import get_explainer
from heatproof.hardening.recipes import choose_recipe
from heatproof.hardening.stages import LEVEL, StagedTraining, held_eps
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.models.loading import adjusted
from heatproof.results.harden import Budget, FineTuneResults
from heatproof.results.record import Part, Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.harden import USUAL_ACCURACY_DROP, USUAL_EPS, HardenSettings
from heatproof.speedups.copies import following_copy, frozen_copy, trainable_copy
from heatproof.systems.gradient_check import is_differentiable
from heatproof.systems.stand_ins import find_twin
from heatproof.training.augment import may_mirror
from heatproof.training.classifiers import Trained, Trainer, prepare_training
from heatproof.training.evaluate import accuracy, with_labels

MOST_BUDGET_IMAGES = 1000


def harden(
    model: Model, images: Any, labels: Any = None, defense: str | Defense = DEFAULT_DEFENSE, **options: Any
) -> Classifier:
    """A new, fine-tuned classifier. The given one is not changed. See `fine_tune` for the options."""
    trained = fine_tune(model, images, labels, defense, **options)
    if setback := trained.record.results.setback:
        warnings.warn(setback, stacklevel=2)
    return trained.model


def fine_tune(
    model: Model,
    images: Any,
    labels: Any = None,
    defense: str | Defense = DEFAULT_DEFENSE,
    *,
    validation: Any = None,
    workdir: str | os.PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Trained[FineTuneResults]:
    """`options` are those of `HardenSettings`. With `workdir`, a killed run resumes from there.

    The accuracy budget is measured on `validation`, or else on some of `images`, set aside.
    """
    started, settings = time.perf_counter(), HardenSettings.of(options | {"defense": defense})
    chosen, seed, searching = get_defense(defense), settings.seed, searches_eps(settings)
    built_in = (chosen.loss, chosen.adversary) in [(each.loss, each.adversary) for each in DEFENSES.values()]
    _refuse_unused(settings, chosen, built_in)
    with isolated(seed):
        given = prepare_training(model, images, labels, settings)
        inputs, checked_on = _training_and_validation(given, validation, settings)
        setup = build_setup(inputs, chosen, settings)
        mirror = may_mirror(inputs.probe) if settings.mirror is None else settings.mirror
        keyed = settings.model_copy(update={"unlabelled": None})  # these count by their pixels, with the other images
        trainer = Trainer(
            inputs, setup.model, checked_on.sample(max(1, len(inputs.data) // 4), seed), keyed, workdir, progress
        )
        training = StagedTraining(setup, trainer, checked_on, mirror, built_in and not setup.explainer.foreign)
        eps, budget = setup.attacker.eps, None
        if searching:
            budget = Budget(
                drop=USUAL_ACCURACY_DROP if settings.max_accuracy_drop is None else settings.max_accuracy_drop,
                images=len(checked_on),
                original_accuracy=accuracy(inputs.model, checked_on, inputs.model.device),
                from_training_data=validation is None,
            )
        trained_eps = (
            training.train_within(budget.original_accuracy, budget.drop) if budget else training.train_for(eps)
        )
        result = trainer.model()
        if budget:
            budget.held_eps = held_eps(result, checked_on, trained_eps, seed)
            eps = budget.held_eps or LEVEL
    recipe = setup.recipe
    used = settings.model_dump(include={"recipe", "step_size", "gamma", "seed"}) | asdict(recipe.schedule)
    used |= {"defense": chosen.name, "eps": eps, "goal": setup.goal.name if chosen.takes_goal else None}
    used |= {"explainer": setup.explainer.name, "target": setup.attacker.target.name, "softplus": recipe.softplus}
    used |= {"attack_steps": recipe.attack_steps, "lambdas": asdict(recipe.weights), "mirror": mirror}
    used |= {"batch_norm": "adapts" if recipe.adapts_batch_norm else "frozen", "images_per_epoch": len(inputs.data)}
    run = machine_facts(result.device) | {"seconds": time.perf_counter() - started, "time_spent": training.log.seconds}
    results = FineTuneResults(
        kind="fine-tune",
        settings=Part(**given.describe() | used),
        limits=chosen.limits,
        epochs=[dict(epoch) for epoch in training.log.epochs],
        stages=training.stages,
        budget=budget,
        trained_eps=trained_eps,
        run=Part(**run),
    )
    return Trained(result, Record(results))


def searches_eps(settings: HardenSettings) -> bool:
    return settings.eps is None and get_defense(settings.defense).distils


def build_setup(inputs: Inputs, defense: Defense, settings: HardenSettings) -> Setup:
    model, probe, explainer = inputs.model, inputs.probe, get_explainer(settings.explainer)
    if defense.uses_maps and explainer.foreign:
        explainer = with_known_sign(explainer, model, probe)
        if twin := find_twin(explainer, model, probe):
            model, explainer = twin
    # Another library's object holds the original model, so it would never see the weights change.
    if defense.uses_maps and (explainer.module is not None or not is_differentiable(explainer, model, probe)):
        raise InputError(f"{defense.name} needs a differentiable explainer, and {explainer.name} is not. Try anchor.")
    target = make_target("square" if settings.target is None else settings.target, (probe.shape[2], probe.shape[3]))
    attacker = Attacker(settings.eps or USUAL_EPS, replace(target, map=target.map.to(model.device)))
    recipe = choose_recipe(defense, settings, inputs)
    start = adjusted(model, softplus=recipe.softplus) if recipe.softplus else model
    if explainer.foreign and not defense.distils:  # it may rely on the module's layers being as they were
        learner = start.clone().thawed()
        return Setup(defense, recipe, learner, learner, model, explainer, attacker, settings)
    order = 1 if explainer.uses_layer or defense.distils else 2
    learner = trainable_copy(start, probe, closed_form=True, order=order)
    if defense.distils and learner.has_layer(probe):
        _freeze_head(learner, probe)
    original, follower = frozen_copy(model, probe, order=order), following_copy(start, probe, order) or learner
    return Setup(defense, recipe, learner, follower, original, explainer, attacker, settings)


def _refuse_unused(settings: HardenSettings, defense: Defense, built_in: bool) -> None:
    for name in ("goal", "gamma"):
        if built_in and not defense.takes_goal and getattr(settings, name) is not None:
            raise InputError(f"{defense.name} trains against no goal. Leave out --{name}, or choose an x- defense.")
    if settings.max_accuracy_drop is not None and not searches_eps(settings):
        raise InputError("--max-accuracy-drop is for `anchor` without --eps, which then finds its own. Leave one out.")
    for name in settings.lambdas or ():
        choose(f"loss weight of {defense.name}", name, dict.fromkeys(defense.used_weights))


def _training_and_validation(given: Inputs, validation: Any, settings: HardenSettings) -> tuple[Inputs, ImageSet]:
    if len(given.data) < 3:
        raise InputError("Hardening needs at least three images, and hundreds to work well.")
    model, data = given.model, with_labels(given.data, given.model)
    if validation is not None:
        validation = with_labels(prepare(model, validation, window=settings.window).data, model)
    else:
        count = min(MOST_BUDGET_IMAGES, len(data) // 6) if searches_eps(settings) else min(500, len(data) // 50)
        validation, data = data.split(max(1, count), settings.seed)
    if settings.unlabelled is not None:
        further = prepare(model, settings.unlabelled, split="train", labelled=False, window=settings.window)
        if further.probe.shape[1:] != given.probe.shape[1:]:
            shapes = (tuple(each.probe.shape[1:]) for each in (further, given))
            raise InputError("The unlabelled images are {} and the others {} (C×H×W). Set --size.".format(*shapes))
        data = _joined(data, with_labels(further.data, model))
    return replace(given, data=data), validation


def _joined(own: ImageSet, further: ImageSet) -> ImageSet:
    """The task's own images are repeated, so that many others do not drown them."""
    assert own.labels is not None and further.labels is not None
    rows = torch.arange(len(own)).repeat(max(1, round(len(further) / len(own))))

    def fetch(positions: list[int], _: object) -> Tensor:
        places = [(own, int(rows[at])) if at < len(rows) else (further, at - len(rows)) for at in positions]
        return torch.cat([source.read(slice(row, row + 1)) for source, row in places])

    labels = torch.cat([own.labels[rows], further.labels])
    return ImageSet(fetch, torch.arange(len(labels)), labels, own.classes, steady=own.steady and further.steady)


def _freeze_head(learner: Classifier, probe: Tensor) -> None:
    """All that follows the explained layer, unless the user has left nothing else to train."""
    weights = [weight for weight in learner.parameters() if weight.requires_grad]
    activations = learner.layer_pass(probe, differentiable=True).activations
    slopes = torch.autograd.grad(activations.sum(), weights, allow_unused=True) if activations.requires_grad else ()
    if any(slope is not None for slope in slopes):
        for weight, slope in zip(weights, slopes):
            weight.requires_grad_(slope is not None)
