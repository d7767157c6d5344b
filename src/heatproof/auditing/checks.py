"""Reasons not to trust an audit."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from heatproof.attacks.goals import GOALS
from heatproof.attacks.loop import loss_gradient
from heatproof.attacks.objectives import logit_scale, margin
from heatproof.attacks.problem import RECIPES, AttackSettings
from heatproof.attacks.search import Arena
from heatproof.explainers.base import to_maps
from heatproof.metrics.maps import mse
from heatproof.runtime.randomness import uniform_per_image

Check = dict[str, Any]
PROBED_IMAGES = 16
VOIDING = ("gradients", "determinism", "accuracy", "blank-maps", "victim", "copy")
"""When one of these fails, good figures say nothing."""


def check(name: str, passed: Any, if_passed: str, if_failed: str) -> Check:
    return {"name": name, "passed": bool(passed), "message": if_passed if passed else if_failed}


def model_checks(arena: Arena, images: Tensor) -> list[Check]:
    images = images[: min(PROBED_IMAGES, arena.batch_size)]
    return [_gradients(arena, images), _determinism(arena, images)]


def resolution_check(arena: Arena, images: Tensor) -> Check:
    """Fit the explainer's grid to the target directly, with no model in the way."""
    target = arena.target.map[None]
    grid = arena.explainer(arena.model, images[:1]).attributions.shape[1:]
    values = torch.nn.functional.adaptive_avg_pool2d(target, (grid[0], grid[1]))
    values = (values + 1e-3 * torch.rand_like(values)).requires_grad_()
    nearest = 1.0
    for _ in range(30):
        distance = mse(to_maps(values, target.shape[1:]), target).sum()
        nearest = min(nearest, distance.item())
        slope = loss_gradient(distance, values)
        values = (values - 0.02 * slope.sign()).detach().requires_grad_()
    where = f"A {grid[0]}×{grid[1]} map"
    return check(
        "resolution",
        nearest < (arena.target.tau or 0.084) * 0.75,
        f"{where} can draw the target (to MSE {nearest:.3f}).",
        f"{where} gets no nearer to the target than MSE {nearest:.3f}, so a low fooling rate proves nothing. "
        "Use a coarser target such as left-half, or an earlier layer.",
    )


def result_checks(results: dict[str, Any], samples: pd.DataFrame, settings: AttackSettings) -> list[Check]:
    controls, count = results["controls"], results["settings"]["images"]
    accuracy, chance = results["clean"]["accuracy"], 1 / results["settings"]["classes"]
    blank, spread = controls["blank_maps"], controls["spread"]
    return [
        check(
            "accuracy",
            accuracy > chance + (1 - chance) / 3,
            f"Clean accuracy is {accuracy:.1%}, against {chance:.1%} by chance.",
            f"Clean accuracy is {accuracy:.1%}, too near chance ({chance:.1%}). Most likely the normalisation "
            "(--mean, --std) is missing or wrong, or the data's class order differs from the model's. "
            "After training, the rate may have been too high.",
        ),
        check(
            "blank-maps",
            blank <= 0.05 * count,
            f"{blank} of {count} clean maps are blank.",
            f"{blank} of {count} clean maps are blank: they show nothing, and have no map figures. Try another layer.",
        ),
        check(
            "collapse",
            spread is None or spread > 0.1 * controls["contrast"],
            "The maps differ from image to image.",
            f"The maps are nearly the same for every image (spread {spread or 0:.4f}): stable, but uninformative.",
        ),
        _noise(results),
        _convergence(samples, settings),
    ]


def _gradients(arena: Arena, images: Tensor) -> Check:
    """A small step along the gradient must hurt the prediction more than a random step does."""
    watched = images.clone().requires_grad_()
    logits = arena.model(watched)
    classes = logits.argmax(1)
    gradient = loss_gradient(margin(logits, classes), watched)
    with torch.no_grad():
        steps = gradient.sign(), uniform_per_image(images, "check").sign()
        followed, random = (margin(arena.model((images + step / 255).clamp(0, 1)), classes) for step in steps)
    zero, useless = int((~gradient.flatten(1).any(1)).sum()), int((followed <= random).sum())
    cause = f"are zero for {zero}" if zero else f"do no better than a random direction for {useless}"
    return check(
        "gradients",
        zero <= len(images) // 8 and useless <= len(images) // 4,
        "The gradients point the way to lower margins.",
        f"Gradients are masked: they {cause} of {len(images)} images tried. That blinds this attack, not a real one. "
        "Remove rounding, detach() or no_grad from the forward pass, and audit again.",
    )


@torch.no_grad()
def _determinism(arena: Arena, images: Tensor) -> Check:
    first, second = arena.judge(images), arena.judge(images)
    drift = (first.logits - second.logits).abs().amax(1) / logit_scale(first.logits)
    return check(
        "determinism",
        drift.median() < 1e-4 and drift.max() < 1e-2 and mse(first.maps, second.maps).max() < 1e-6,
        "The same image gives the same logits and map twice.",
        "The forward pass or the explainer is random: the same image gave different results. The attack does not "
        "average over randomness, so it understates what an attacker can do. Audit a deterministic version.",
    )


def _noise(results: dict[str, Any]) -> Check:
    noise, goals = results["controls"]["noise"], results["goals"]
    moved = [figures["vulnerability"] or 0 for name, figures in goals.items() if GOALS[name].explanation == "disrupt"]
    standing = [figures["robust_accuracy"] for name, figures in goals.items() if GOALS[name].prediction == "change"]
    maps_beaten = not moved or max(moved) > 1.5 * (noise["vulnerability"] or 0)
    return check(
        "noise",
        maps_beaten and min(standing, default=0) <= noise["robust_accuracy"],
        "The attacks do more than random noise of the same size.",
        "Random noise does about as much as the attack. Either the search fails on this model, "
        "or the model is unstable without any attacker.",
    )


def _convergence(samples: pd.DataFrame, settings: AttackSettings) -> Check:
    means = samples.groupby("goal", sort=False, observed=True)[["late_gain", "vulnerability"]].mean()
    improving = ", ".join(means.index[means["late_gain"] > (0.1 * means["vulnerability"]).clip(0.005, 0.02)])
    short = settings.budget < RECIPES[settings.recipe]
    cause = (
        f"The attack was still improving at its last steps ({improving})" if improving else "The search was cut short"
    )
    return check(
        "convergence",
        not improving and not short,
        "The searches had levelled off, or had already won.",
        f"{cause}, so the model is weaker than these figures say. Raise --steps above {settings.budget}.",
    )
