"""The one attack loop. Audits, defenses and extraction all hand it a loss and an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heatproof.attacks.balls import Ball, per_pixel
from heatproof.attacks.criterion import Score
from heatproof.attacks.optimisers import Optimiser
from heatproof.systems.base import PerImage
from heatproof.systems.surrogate import loss_gradient

GPU_STEPS_BETWEEN_LOOKS = 8
"""Counting the finished images waits for the GPU."""


@dataclass
class Iterate:
    """What a loss makes of the present images."""

    loss: Tensor
    """Per image. The attacker descends it."""
    score: Score | None = None
    """What iterates are ranked by, if not by the loss."""
    done: Tensor | None = None


class Objective(PerImage, ABC):
    @abstractmethod
    def __call__(self, images: Tensor, progress: float) -> Iterate: ...


class Loss(Objective):
    """A plain per-image loss, for searches that drop no image."""

    def __init__(self, loss: Callable[[Tensor], Tensor]) -> None:
        self.loss = loss

    def __call__(self, images: Tensor, progress: float) -> Iterate:
        return Iterate(self.loss(images))


@dataclass
class Descent:
    images: Tensor
    trace: Score | None = None
    """N×steps, as the search saw them."""
    steps: Tensor | None = None
    """How many each image took."""


def descend(
    objective: Objective, optimiser: Optimiser, ball: Ball, start: Tensor, steps: int, keep_best: bool = False
) -> Descent:
    """End on the last iterate, or with `keep_best` on each image's best, on the 8-bit grid where it belongs there."""
    current = best = result = start
    rows = torch.arange(len(start), device=start.device)
    active, taken = torch.ones_like(rows, dtype=torch.bool), torch.zeros_like(rows)
    held = seen = Score(active, torch.full_like(rows, torch.inf, dtype=torch.float32))
    trace = []
    for step in range(steps + keep_best):
        images = (ball.snap(current) if keep_best else current).detach().requires_grad_()
        found = objective(images, step / steps)
        score = found.score or Score(torch.zeros_like(active), found.loss.detach().float())
        kept = None
        if keep_best:
            # An image on which the model breaks down is kept, so that the real model gets to report it.
            better = active & (score.beats(held) | score.distance.isnan())
            best, held = images.detach().where(per_pixel(better), best), score.where(better, held)
            score = held
        seen = Score(seen.missed.index_copy(0, rows, score.missed), seen.distance.index_copy(0, rows, score.distance))
        trace.append(seen)
        taken = taken.index_add(0, rows, active.long())
        if keep_best and found.done is not None:
            active = active & ~found.done
            kept = _rows_to_keep(active, step)
        if step == steps or (kept is not None and not len(kept)):
            break
        current = optimiser(ball, current, loss_gradient(found.loss, images), found.loss.detach(), step, steps)
        if kept is not None:
            result = result.index_copy(0, rows, best)
            objective, optimiser, ball, held = objective[kept], optimiser[kept], ball[kept], held[kept]
            current, best, rows, active = (each[kept] for each in (current, best, rows, active))
    scores = Score(torch.stack([each.missed for each in trace], 1), torch.stack([each.distance for each in trace], 1))
    return Descent(result.index_copy(0, rows, best) if keep_best else current, scores, taken)


def _rows_to_keep(active: Tensor, step: int) -> Tensor | None:
    """None to keep all. Each new batch size makes the backend prepare new kernels, so few sizes are used."""
    if active.is_cuda and step % GPU_STEPS_BETWEEN_LOOKS != 2:
        return None
    count = int(active.sum())
    size = count if count < 8 else 1 << (count - 1).bit_length() if active.is_cuda else -(-count // 8) * 8
    return active.byte().argsort(descending=True, stable=True)[:size] if size < len(active) else None
