"""The one attack loop. Audits, defenses and extraction all hand it an objective and a step rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from heatproof.attacks.balls import Ball, PerImage, per_pixel
from heatproof.attacks.rules import Rule

GPU_STEPS_BETWEEN_LOOKS = 8
"""Counting the finished images waits for the GPU."""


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
    observe: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Return the last iterate, or with `keep_best` each image's best, on the 8-bit grid where it belongs there.

    At the end, `observe` is given the N×steps costs, with NaN where an image had finished.
    """
    current = best = result = start
    rows = torch.arange(len(start), device=start.device)
    lowest = torch.full_like(rows, torch.inf, dtype=torch.float32)
    active = torch.ones_like(rows, dtype=torch.bool)
    costs = lowest.new_full((steps + keep_best, len(start)), torch.nan)
    for step in range(steps + keep_best):
        images = (ball.snap(current) if keep_best else current).detach().requires_grad_()
        outcome = objective(images, step / steps)
        cost = (outcome.loss if outcome.cost is None else outcome.cost).detach().float()
        if observe:
            costs[step].index_copy_(0, rows, cost.where(active, torch.nan))
        kept = None
        if keep_best:
            better = active & (cost < lowest)
            best, lowest = images.detach().where(per_pixel(better), best), cost.where(better, lowest)
            if outcome.done is not None:
                active = active & ~outcome.done
                kept = _rows_to_keep(active, step)
            if step == steps or (kept is not None and not len(kept)):
                break
        current = rule(ball, current, loss_gradient(outcome.loss, images), outcome.loss.detach(), step, steps)
        if kept is not None:
            result = result.index_copy(0, rows, best)
            objective, rule, ball = objective[kept], rule[kept], ball[kept]
            current, best, rows, lowest, active = (each[kept] for each in (current, best, rows, lowest, active))
    if observe:
        observe(costs.T)
    return result.index_copy(0, rows, best) if keep_best else current


def loss_gradient(loss: Tensor, images: Tensor) -> Tensor:
    if not loss.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(loss.sum(), images, materialize_grads=True)
    return gradient.nan_to_num(0, 0, 0).contiguous()


def _rows_to_keep(active: Tensor, step: int) -> Tensor | None:
    """None to keep all. Each new batch size makes the backend prepare new kernels, so few sizes are used."""
    if active.is_cuda and step % GPU_STEPS_BETWEEN_LOOKS != 2:
        return None
    count = int(active.sum())
    size = count if count < 8 else 1 << (count - 1).bit_length() if active.is_cuda else -(-count // 8) * 8
    return active.byte().argsort(descending=True, stable=True)[:size] if size < len(active) else None
