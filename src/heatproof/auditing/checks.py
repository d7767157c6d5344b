"""Reasons not to trust an audit."""

import math
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from heatproof.attacks.goals import GOALS
from heatproof.attacks.recipes import get_attack
from heatproof.auditing.shard import Plan, Shard
from heatproof.auditing.verdict import TOLERATED_SHARE
from heatproof.errors import listing
from heatproof.metrics.logits import logit_scale
from heatproof.metrics.maps import mse
from heatproof.models.borrowing import watching
from heatproof.models.classifier import Classifier
from heatproof.results.audit import AuditResults
from heatproof.results.record import Check, check
from heatproof.systems.gradient_check import TOLERATED_ERROR, GradientCheck
from heatproof.systems.module import ModuleSystem

OF_MAPS = ["disguise", "redraw", "move"]
ATTACKED = ["flip", *OF_MAPS]
LEAST_SPREAD = 1 / 3
"""Leaving out the usual std of 0.22 leaves that share of it."""


def system_checks(plan: Plan) -> list[Check]:
    if not (isinstance(plan.system, ModuleSystem) and plan.system.gradient_check):
        return []
    trial, draws = plan.system.gradient_check, any(GOALS[goal].explanation == "match" for goal in plan.goals)
    checks = [_gradients(trial), _determinism(plan.system, trial.images[:16])]
    return checks + _normalisation(plan.system.model, trial.images[:12]) + ([_resolution(plan)] if draws else [])


def result_checks(plan: Plan, shard: Shard, results: AuditResults) -> list[Check]:
    controls, count, hidden = results.controls, results.settings.images, results.without_shared
    blank, repeats = controls.blank_maps, int(shard.table("clean")["digest"].duplicated().sum())
    painted = round(hidden["unstable_rate"] * hidden["images"]) if hidden else 0
    checks = [
        _accuracy(plan, shard, results),
        check(
            "repeats",
            repeats <= 0.1 * count,
            f"{repeats} of {count} images repeat another.",
            f"{repeats} of {count} images repeat another, so the intervals are too narrow. Remove the repeats.",
        ),
        check(
            "blank-maps",
            blank <= 0.05 * count,
            f"{blank} of {count} clean maps are blank.",
            f"{blank} of {count} clean maps are blank: they show nothing, and have no map figures. Try another layer.",
        ),
        check(
            "collapse",
            controls.spread is None or controls.spread > 0.1 * (controls.contrast or 0),
            "The maps differ from image to image.",
            f"The maps are nearly the same for every image (spread {controls.spread or 0:.4f}): stable, but empty.",
            OF_MAPS,
        ),
        check(
            "shared-part",
            painted <= 0.05 * count,
            "The maps do not owe their stability to a part that all classes share.",
            f"{painted} of {count} maps hold only because of a part that all classes share, which has no say in the "
            "decision. Without that part they can be forged.",
            OF_MAPS,
        ),
        _noise(results),
        _weak_class(results),
    ]
    if results.settings.service:  # it explains only its prediction, and its search is judged by its own curve
        return [each for each in checks if each.name != "shared-part"]
    return checks if results.stop and results.stop.bounds else [*checks, _convergence(plan, shard)]


def _gradients(trial: GradientCheck) -> Check:
    errors = trial.errors
    sizes = " and ".join(f"{error:.0%} for the {name}" for name, error in errors.items())
    return check(
        "gradients",
        trial.passed,
        f"The gradients agree with finite differences. Their error is {sizes}; {TOLERATED_ERROR:.0%} would fail.",
        f"The gradients are masked or wrong: against finite differences, their error is {sizes}. The attack fell "
        "back on a straight-through gradient and on queries, which can show weakness but not strength. "
        "Remove rounding, detach(), no_grad or a custom backward pass, and audit again.",
        OF_MAPS if errors["prediction"] < TOLERATED_ERROR else ATTACKED,
    )


@torch.no_grad()
def _determinism(system: ModuleSystem, images: Tensor) -> Check:
    half = math.ceil(len(images) / 2)
    first, second = system(images)[:half], system(images[:half])
    drift = (first.logits - second.logits).abs().amax(1) / logit_scale(first.logits)
    return check(
        "determinism",
        not system.is_random
        and drift.median() < 1e-3
        and drift.max() < 1e-2
        and mse(first.maps, second.maps).median() < 1e-5,
        "The same image gives the same logits and map twice, in whichever batch.",
        "The same image gave different results: the forward pass or the explainer is random, or depends on the rest "
        "of the batch. Random results were averaged over a few draws, which can show weakness but not strength. "
        "Audit a deterministic version.",
    )


@torch.no_grad()
def _normalisation(model: Classifier, images: Tensor) -> list[Check]:
    """Without its normalisation a model may still be accurate, but feels only a quarter of ε. BatchNorm remembers."""
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d) and part.running_var is not None]
    if not norms or model.mean.any() or (model.std != 1).any():
        return []
    spreads = list[float]()

    def note(part: Any, inputs: Any, _: Any) -> None:
        if not spreads:
            spreads.append((inputs[0].var((0, 2, 3)) / part.running_var).nanmedian().sqrt().item())

    with watching(norms, note):
        model(images)
    return [
        check(
            "normalisation",
            not spread < LEAST_SPREAD,
            "No mean or std was given, and the first BatchNorm sees about the spread that it was trained on.",
            f"No mean or std was given, and the first BatchNorm sees only {spread:.0%} of the spread that it was "
            "trained on. Give the normalisation of your training as --mean and --std, or to heatproof.Classifier.",
        )
        for spread in spreads
    ]


def _resolution(plan: Plan) -> Check:
    target = plan.attacker.target
    return check(
        "resolution",
        target.is_drawable,
        f"The map's grid can draw the target (to MSE {target.nearest:.3f}).",
        f"The map's grid gets no nearer to the target than MSE {target.nearest:.3f}, so a low fooling rate proves "
        "nothing. Use a coarser target such as left-half, or an earlier layer.",
        ["redraw"],
    )


def _accuracy(plan: Plan, shard: Shard, results: AuditResults) -> Check:
    """Recall by class decides, since always naming the commonest class can have a high accuracy."""
    rows, accuracy = shard.table("clean"), results.clean["accuracy"]
    recalls, commonest = rows.groupby("label")["correct"].mean(), rows["label"].value_counts(normalize=True).max()
    chance = 1 / results.settings.classes
    beats_constant = accuracy > commonest + (1 - commonest) / 3 or recalls.mean() > (1 + 2 / len(recalls)) / 3
    if len(recalls) == 1:  # with one class in the data, only an attack can show that the model is not constant
        beats_constant = any((shard.table(goal)["prediction"] != rows["label"]).any() for goal in plan.goals)
    figures = f"Clean accuracy is {accuracy:.1%}, against {commonest:.1%} for always naming the commonest class."
    if results.settings.labels != "given":
        figures = f"There are no labels, so accuracy is unknown. The commonest class gets {commonest:.1%}."
    if len(recalls) == 1:
        figures += f" The images are all of one class, and {'an' if beats_constant else 'no'} attack led to another."
    return check(
        "accuracy",
        beats_constant and accuracy > chance + (1 - chance) / 3,
        figures,
        f"{figures} That does not show a working model. The normalisation (--mean, --std) or --size may be wrong, the "
        "data's class order may differ from the model's, or training collapsed.",
    )


def _weak_class(results: AuditResults) -> Check:
    """A rare class can fail on every image while the mean stays under what is tolerated."""
    rates = [name for name in ("unreliable_rate", "disguised_rate") if results.worst_case[name] <= TOLERATED_SHARE]
    weak = [name for name, each in results.by_class.items() if any(each.intervals[rate][0] > 0.5 for rate in rates)]  # type: ignore[index]
    return check(
        "weak-class",
        not weak,
        "No weak class hides in the mean.",
        f"The mean hides that the maps of {listing(weak)} fail on most of their images.",
        OF_MAPS,
    )


def _noise(results: AuditResults) -> Check:
    noise, goals = results.controls.noise, results.goals
    moved = [figures["vulnerability"] or 0 for name, figures in goals.items() if "move" in GOALS[name].threats]
    standing = [figures["robust_accuracy"] for name, figures in goals.items() if "flip" in GOALS[name].threats]
    maps_beaten = not moved or max(moved) > 1.5 * (noise["vulnerability"] or 0)
    return check(
        "noise",
        maps_beaten and min(standing, default=0) <= noise["robust_accuracy"],
        "The attacks do more than random noise of the same size.",
        "Random noise does about as much as the attack. Either the search fails on this model, "
        "or the model is unstable without any attacker.",
        ATTACKED,
    )


def _convergence(plan: Plan, shard: Shard) -> Check:
    means = pd.DataFrame({goal: shard.table(goal)[["late_gain", "vulnerability"]].mean() for goal in plan.goals}).T
    improving = ", ".join(means.index[means["late_gain"] > (0.1 * means["vulnerability"]).clip(0.005, 0.02)])
    steps, usual = plan.attacker.steps, get_attack(plan.attacker.settings.recipe).default_steps
    cause = f"was still improving at its last steps ({improving})" if improving else "was cut short"
    return check(
        "convergence",
        not improving and steps >= usual,
        "The searches had levelled off, or had already won.",
        f"The attack {cause}, so the model is weaker than these figures say. Use --steps {max(usual, 2 * steps)}.",
        ATTACKED,
    )
