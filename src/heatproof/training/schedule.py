"""Optimisers and their learning rates."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import nn

from heatproof.errors import require_positive


@dataclass(frozen=True)
class Schedule:
    epochs: float
    lr: float
    batch_size: int = 128
    optimiser: Literal["sgd", "adam", "muon"] = "adam"
    weight_decay: float = 0.01
    drops: tuple[float, ...] | None = None
    """Fractions of the run at which the rate falls tenfold. None warms it up, then lets it fall to zero."""
    clip: float = math.inf
    keep_best: bool = False
    """End with the best epoch by validation, not the last."""

    def overridden(self, **changes: Any) -> Self:
        """None keeps a setting."""
        require_positive(**changes)
        return replace(self, **{name: value for name, value in changes.items() if value is not None})

    def stretched(self, count: int, fewest_steps: int, most_epochs: int) -> Self:
        """With more epochs, if `count` images would give too few steps."""
        return replace(
            self, epochs=max(self.epochs, min(most_epochs, math.ceil(fewest_steps * self.batch_size / count)))
        )

    def optimisers(self, module: nn.Module) -> list[torch.optim.Optimizer]:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        if self.optimiser == "sgd":
            return [torch.optim.SGD(weights, self.lr, momentum=0.9, weight_decay=self.weight_decay, foreach=True)]
        filters = [w for w in weights if self.optimiser == "muon" and w.ndim == 4 and w[0, 0].numel() > 1]
        others = [w for w in weights if all(w is not each for each in filters)]
        adam = torch.optim.AdamW([{"params": others}], self.lr, weight_decay=self.weight_decay, foreach=True)
        return [adam, FilterMuon(filters, self.lr * FilterMuon.RATE_RATIO)] if filters else [adam]

    def set_rate(self, optimisers: list[torch.optim.Optimizer], step: int, steps: int) -> None:
        if self.drops is None:
            factor = min((step + 1) / (0.1 * steps), (1 - step / steps) / 0.9, 1)
        else:
            factor = 0.1 ** sum(step / steps >= drop for drop in self.drops)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * factor


class FilterMuon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for convolutions ahead of BatchNorm. PyTorch's own takes only matrices."""

    RATE_RATIO, MOMENTUM = 25, 0.8
    NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)

    def __init__(self, filters: list[nn.Parameter], lr: float) -> None:
        super().__init__(filters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        a, b, c = self.NEWTON_SCHULZ
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            velocity.mul_(self.MOMENTUM).add_(weight.grad)
            update = weight.grad.add(velocity, alpha=self.MOMENTUM).flatten(1)
            update = update / (update.norm() + 1e-7)
            for _ in range(3):  # toward the nearest orthogonal matrix
                gram = update @ update.T
                update = torch.addmm(update, torch.addmm(gram, gram, gram, beta=b, alpha=c), update, beta=a)
            # BatchNorm ignores a filter's scale, so holding it fixed keeps the rate meaningful.
            step = group["lr"] * weight.norm() / len(weight) ** 0.5
            norm = weight.norm()
            weight.sub_(update.view(weight.shape) * step)
            weight.mul_(norm / weight.norm().clamp_min(1e-12))
