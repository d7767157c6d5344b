"""`heatproof.attack`."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from heatproof.arguments import checked
from heatproof.attacks.goals import GOALS
from heatproof.attacks.problem import AttackSettings
from heatproof.attacks.recipes import Campaign
from heatproof.attacks.search import Arena
from heatproof.attacks.targets import make_target
from heatproof.errors import choose, require_counts, unknown
from heatproof.explainers.table import ExplainerLike, get_explainer
from heatproof.models.inputs import Device, Inputs, Model, prepare
from heatproof.runtime.state import isolated

BATCHES_PER_CAMPAIGN = 2
"""Later rounds take only the images that held, so a campaign needs more than one batch to fill theirs."""


@dataclass(frozen=True)
class Attacked:
    """As the real model sees them, in float32."""

    images: Tensor
    maps: Tensor
    predictions: Tensor
    clean_maps: Tensor
    clean_predictions: Tensor
    prediction_as_wanted: Tensor


@checked
def attack(
    model: Model,
    images: Any,
    labels: Any = None,
    goal: str = "dual-targeted",
    recipe: str = "auto",
    eps: float = 8 / 255,
    steps: int | None = None,
    seed: int = 0,
    *,
    explainer: ExplainerLike = "gradcam",
    device: Device = None,
    batch_size: int | None = None,
    tuned: bool = True,
    **options: Any,
) -> Attacked:
    """Search each image's ε-ball for one goal. `options` are the other fields of `AttackSettings`."""
    choose("goal", goal, GOALS)
    settings = attack_settings(recipe=recipe, eps=eps, steps=steps, seed=seed, **options)
    home = images.device if isinstance(images, Tensor) else "cpu"
    with isolated(seed):
        inputs = prepare(model, images, labels, device=device)
        parts = []
        for _, campaign in campaigns(inputs, build_arena(inputs, explainer, settings, tuned, batch_size), settings):
            search, clean = campaign[goal], campaign.clean
            found = search.best.images, search.best.maps, search.best.predictions
            parts.append([part.to(home) for part in (*found, clean.maps, clean.predictions, search.met)])
    return Attacked(*map(torch.cat, zip(*parts)))


def attack_settings(**options: Any) -> AttackSettings:
    names = [field.name for field in fields(AttackSettings)]
    for name in options.keys() - names:
        raise unknown("option", name, names)
    return AttackSettings(**options)


def build_arena(
    inputs: Inputs,
    explainer: ExplainerLike,
    settings: AttackSettings,
    tuned: bool = True,
    batch_size: int | None = None,
) -> Arena:
    require_counts(batch_size=batch_size)
    target = make_target(settings.target, (inputs.probe.shape[2], inputs.probe.shape[3]), settings.tau)
    return Arena.build(inputs.model, get_explainer(explainer), target, inputs.probe, tuned, batch_size)


def campaigns(inputs: Inputs, arena: Arena, settings: AttackSettings) -> Iterator[tuple[Tensor, Campaign]]:
    data, device = inputs.data, inputs.model.device
    aim = None if settings.target_class is None else inputs.class_number(settings.target_class)
    for rows, images in data.batches(arena.batch_size * BATCHES_PER_CAMPAIGN, device):
        labels = None if data.labels is None else data.labels[rows].to(device)
        yield rows, Campaign(arena, settings, images, labels, aim)
