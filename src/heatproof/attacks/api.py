"""`heatproof.attack`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

import heatproof
from heatproof.attacks.balls import typical_change
from heatproof.attacks.base import Attack
from heatproof.attacks.criterion import Attacker, Batch
from heatproof.attacks.goals import GOALS
from heatproof.attacks.recipes import get_attack
from heatproof.attacks.targets import choose_target
from heatproof.errors import choose
from heatproof.explainers.base import naming_images
from heatproof.explainers.table import get_explainer
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.runtime.state import isolated
from heatproof.settings.attack import AttackSettings
from heatproof.settings.base import InputSettings
from heatproof.systems.base import System
from heatproof.systems.gradient_check import FEWEST_TRIALS, MOST_TRIALS
from heatproof.systems.module import ModuleSystem
from heatproof.systems.service_inputs import DEFAULT_QUERIES, ServiceInputs, open_service

BATCHES_AT_ONCE = 2
"""Later rounds take only the images that held, so it needs more than one batch to fill theirs."""
SPARED_QUERIES = 10
"""Of a service's budget for an image and goal: for the clean image, the controls, and calls that fail meanwhile."""


@dataclass(frozen=True)
class Attacked:
    """As the real model sees them, in float32."""

    images: Tensor
    maps: Tensor
    predictions: Tensor
    clean_maps: Tensor
    clean_predictions: Tensor
    prediction_as_wanted: Tensor
    success: Tensor
    clean_images: Tensor

    def plot(self, count: int = 4) -> Any:
        """A Matplotlib figure of the first images and their maps, before and after."""
        parts = {"image": self.clean_images, "map": self.clean_maps, "attacked": self.images, "its map": self.maps}
        return heatproof.plot({title: part[:count] for title, part in parts.items()})


def attack(
    model: Model | Callable,
    images: Any,
    labels: Any = None,
    goal: str = "dual-targeted",
    recipe: Any = "auto",
    eps: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Attacked:
    """Search each image's ε-ball for one goal. `options` are the other fields of `AttackSettings`."""
    wanted = choose("goal", goal, GOALS)
    settings = AttackSettings.of(options | {"recipe": recipe, "eps": eps, "steps": steps, "seed": seed})
    method, home = get_attack(settings.recipe), images.device if isinstance(images, Tensor) else "cpu"
    with isolated(settings.seed):
        if is_service(model):
            inputs: Inputs | ServiceInputs = open_service(model, images, labels, settings, [goal])
        else:
            inputs = prepare(cast(Model, model), images, labels, **settings.given(InputSettings))
        system, attacker = set_up(inputs, settings)
        parts = []
        for rows, pixels, truth in chunks(inputs, system.batch_size):
            with naming_images(inputs.data, rows, pixels):
                clean = system(pixels)
                result = method.run(system, Batch(attacker, clean, truth), wanted)
            found = result.best.images, result.best.maps, result.best.predictions, clean.maps, clean.predictions
            parts.append([part.to(home) for part in (*found, ~result.score.missed, result.success, pixels)])
    return Attacked(*map(torch.cat, zip(*parts)))


def is_service(model: Any) -> bool:
    return callable(model) and not isinstance(model, torch.nn.Module)


def set_up(inputs: Inputs | ServiceInputs, settings: AttackSettings) -> tuple[System, Attacker]:
    probe, size = inputs.probe, (inputs.probe.shape[2], inputs.probe.shape[3])
    # The usual L2 radius is 0.5 at 32 pixels and about 3 at 224: the same change to a typical pixel.
    usual = 8 / 255 if settings.norm == "linf" else math.sqrt(math.prod(size)) / 64
    eps, steps = (
        usual if settings.eps is None else settings.eps,
        settings.steps or get_attack(settings.recipe).default_steps,
    )
    system: System
    if isinstance(inputs, ServiceInputs):
        system, grid, queries = inputs.service, torch.ones(size), (settings.queries or DEFAULT_QUERIES) - SPARED_QUERIES
    else:
        built = ModuleSystem.build(
            inputs.model, get_explainer(settings.explainer), probe, settings.tuned, settings.batch_size
        )
        trials = min(MOST_TRIALS, max(FEWEST_TRIALS, len(inputs.data) // 8))
        sample = inputs.data.sample(trials, settings.seed).read(device=probe.device)
        reach = typical_change(settings.norm, eps, probe)
        system = built.checked_on(sample, reach) if eps else built
        grid = built.grid(probe)
        # A costly explainer gets fewer, so that falling back on queries does not take over the audit.
        queries = settings.queries or math.ceil(
            DEFAULT_QUERIES * steps / Attack.default_steps / max(1, system.cost / 4)
        )
    target = choose_target(settings.target, size, grid, settings.tau)
    wanted = None if settings.target_class is None else inputs.class_number(settings.target_class)
    return system, Attacker(eps, target, settings, steps, wanted, queries)


def chunks(inputs: Inputs | ServiceInputs, batch_size: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Row numbers, images and labels, as many as are attacked together."""
    data, device = inputs.data, inputs.probe.device
    for rows, images in data.batches(batch_size * BATCHES_AT_ONCE, device):
        yield rows, images, None if data.labels is None else data.labels[rows].to(device)
