"""The one attack loop. Audits, defenses and extraction all hand it an objective and a step rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heatproof.attacks.balls import Ball, PerImage
from heatproof.attacks.rules import Rule


@dataclass
class Outcome:
    """Per image, and lower is better for the attacker."""

    loss: Tensor
    """What is differentiated."""
    cost: Tensor | None = None
    """What iterates are ranked by."""
    done: Tensor | None = None


class Objective(PerImage, ABC):
    @abstractmethod
    def __call__(self, images: Tensor, progress: float) -> Outcome: ...


class Loss(Objective):
    """A plain per-image loss, for searches that drop no image."""

    def __init__(self, loss: Callable[[Tensor], Tensor]) -> None:
        self.loss = loss

    def __call__(self, images: Tensor, progress: float) -> Outcome:
        return Outcome(self.loss(images))


def descend(
    objective: Objective,
    rule: Rule,
    ball: Ball,
    start: Tensor,
    steps: int,
    keep_best: bool = False,
    observe: Callable[[Tensor, Tensor], None] | None = None,
) -> Tensor:
    """Return the last iterate, or with `keep_best` each image's best, on the 8-bit grid where it belongs there.

    `observe` is told the rows still being searched and their costs, at each step.
    """
    current, best = start, start.clone()
    rows = torch.arange(len(start), device=start.device)
    lowest = torch.full_like(rows, torch.inf, dtype=torch.float32)
    active = torch.ones_like(rows, dtype=torch.bool)
    for step in range(steps + keep_best):
        images = (ball.snap(current) if keep_best else current).detach().requires_grad_()
        outcome = objective(images, step / steps)
        cost = (outcome.loss if outcome.cost is None else outcome.cost).detach().float()
        if observe:
            observe(rows[active], cost[active])
        if keep_best:
            better = active & (cost < lowest)
            best[rows[better]], lowest = images.detach()[better], cost.where(better, lowest)
            if outcome.done is not None:
                active = active & ~outcome.done
            if step == steps or not active.any():
                break
        current = rule(ball, current, input_gradient(outcome.loss, images), outcome.loss.detach(), step, steps)
        if keep_best and (kept := _rows_to_keep(active)) is not None:
            objective, rule, ball = objective[kept], rule[kept], ball[kept]
            current, rows, lowest, active = current[kept], rows[kept], lowest[kept], active[kept]
    return best if keep_best else current


def input_gradient(loss: Tensor, images: Tensor) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(loss.sum(), images, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0).contiguous()


def _rows_to_keep(active: Tensor) -> Tensor | None:
    """Each new batch size makes the backend prepare new kernels, so batches shrink in multiples of eight."""
    count = int(active.sum())
    size = count if count < 8 else -(-count // 8) * 8
    return active.byte().argsort(descending=True, stable=True)[:size] if size < len(active) else None
