"""A defense's recipe, fitted to the model and the data."""

import math
from dataclasses import replace

from heatproof.defenses.base import DEFAULT_GOAL, Defense, Recipe
from heatproof.errors import InputError
from heatproof.models.inputs import Inputs
from heatproof.settings.harden import HardenSettings
from heatproof.training.classifiers import for_fine_tuning, is_scarce, keeps_batch_norm, within_memory

TUNED_FOR_PARAMETERS = 300_000
"""The default rates suit a ResNet-20. Larger networks get them divided by the square root of their excess."""
FEWEST_STEPS, SMALLEST_BATCH, MOST_EPOCHS = 1000, 128, 20
"""By default, a small data set gets smaller batches and then more epochs, within these bounds."""
FEWEST_DISTILLING_STEPS, MOST_DISTILLING_EPOCHS = 720, 60
"""The original answers anew for each warped image, so a small set bears many more epochs than its labels would."""


def choose_recipe(defense: Defense, settings: HardenSettings, inputs: Inputs) -> Recipe:
    if settings.recipe == "paper":
        if defense.paper is None:
            raise InputError(f"{defense.name} is not from the paper, so it has no `paper` recipe. Leave out --recipe.")
        recipe = defense.paper(settings.goal or DEFAULT_GOAL)
    else:
        recipe = (_distilling if defense.distils else _adversarial)(defense.default, settings, inputs)
    return replace(
        recipe,
        schedule=recipe.schedule.overridden(settings.epochs, settings.lr, settings.batch_size),
        weights=replace(recipe.weights, **(settings.lambdas or {})),
        attack_steps=settings.attack_steps or recipe.attack_steps,
    )


def _adversarial(recipe: Recipe, settings: HardenSettings, inputs: Inputs) -> Recipe:
    usual, count = recipe.schedule, len(inputs.data)
    batch = min(usual.batch_size, max(SMALLEST_BATCH, int(count * (settings.epochs or usual.epochs) / FEWEST_STEPS)))
    schedule = within_memory(replace(usual, batch_size=batch), inputs).stretched(count, FEWEST_STEPS, MOST_EPOCHS)
    size = sum(weight.numel() for weight in inputs.model.parameters())
    rate = usual.lr * math.sqrt(batch / usual.batch_size * min(1, TUNED_FOR_PARAMETERS / max(size, 1)))
    return replace(recipe, schedule=replace(schedule, lr=rate), adapts_batch_norm=not is_scarce(inputs.data))


def _distilling(recipe: Recipe, settings: HardenSettings, inputs: Inputs) -> Recipe:
    schedule = for_fine_tuning(recipe.schedule, inputs, settings.batch_size)
    return replace(
        recipe,
        schedule=schedule.stretched(len(inputs.data), FEWEST_DISTILLING_STEPS, MOST_DISTILLING_EPOCHS),
        adapts_batch_norm=not keeps_batch_norm(schedule, inputs),
        warps=is_scarce(inputs.data),
    )
