"""The smallest ε that breaks each answer, image by image."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from heatproof.attacks.base import AttackResult
from heatproof.attacks.criterion import Attacker, Batch
from heatproof.attacks.goals import GOALS
from heatproof.attacks.recipes import get_attack
from heatproof.metrics.maps import has_moved
from heatproof.systems.base import Outputs, System

MOST_LEVELS = 16
SEARCHED = {"stable": "pp-untargeted", "undisguised": "ep"}


def radius_levels(attacker: Attacker) -> list[float]:
    """Whole grey levels up to ε where there are few of them, and else its eighths."""
    count = math.floor(attacker.eps * 255 + 1e-4)
    if attacker.settings.norm == "linf" and 1 <= count <= MOST_LEVELS:
        return [level / 255 for level in range(1, count + 1)]
    return [attacker.eps * eighth / 8 for eighth in range(1, 9)]


def radius_columns(system: System, batch: Batch, results: dict[str, AttackResult]) -> dict[str, Tensor]:
    """By bisection, each step from the image that last broke the answer. NaN where it held at ε itself."""
    levels, clean, columns = radius_levels(batch.attacker), batch.clean, {}
    for answer, goal in SEARCHED.items():
        images, broken = clean.images, torch.zeros_like(batch.labels, dtype=torch.bool)
        for found in (result.best for result in results.values()):
            new = _breaks(answer, clean, found) & ~broken
            images, broken = found.images.where(new.view(-1, 1, 1, 1), images), broken | new
        held_at, broken_at = torch.zeros_like(batch.labels), torch.full_like(batch.labels, len(levels))
        while (open_ := broken & (broken_at - held_at > 1)).any():
            middle = (held_at + broken_at) // 2
            for level in middle[open_].unique().tolist():
                rows = (open_ & (middle == level)).nonzero()[:, 0]
                attacker = replace(batch.attacker, eps=levels[level - 1], steps=math.ceil(batch.attacker.steps / 2))
                found = _attack(system, Batch(attacker, clean[rows]), goal, images[rows])
                won = _breaks(answer, clean[rows], found)
                broken_at[rows[won]], held_at[rows[~won]] = level, level
                images = images.index_copy(0, rows[won], found.images[won])
        columns[f"{answer}_radius"] = torch.tensor(levels).to(images)[broken_at - 1].masked_fill(~broken, torch.nan)
    return columns


def _attack(system: System, batch: Batch, goal: str, start: Tensor) -> Outputs:
    """The earlier image, clipped to the smaller ball, often still wins. Only the others are searched again."""
    result = AttackResult.of_clean(batch, GOALS[goal]).offered(system(batch.ball.snap(batch.ball.project(start))))
    return get_attack(batch.attacker.settings.recipe).improve(system, result, ~result.success).best


def _breaks(answer: str, clean: Outputs, found: Outputs) -> Tensor:
    moved = has_moved(found.maps, clean.maps)
    return moved if answer == "stable" else ~moved & (found.predictions != clean.predictions)
