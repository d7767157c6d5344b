"""Optimisers and their learning rates."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

USUAL_FAN_IN, ADAM_SHARE = 512, 0.25
"""For relative rates. Adam's steps line up with a layer's inputs more than Muon's, so they must be smaller."""


@dataclass(frozen=True)
class Schedule:
    epochs: float
    lr: float
    batch_size: int = 128
    optimiser: Literal["sgd", "adam", "muon", "relative"] = "adam"
    """Under `relative`, the rate is a share of each tensor's own size, so that one rate suits any trained network."""
    weight_decay: float = 0.01
    drops: tuple[float, ...] | None = None
    """Fractions of the run at which the rate falls tenfold. None warms it up, then lets it fall to zero."""
    plateau: float = 0.1
    """The share of the run after which a warmed-up rate starts to fall."""
    clip: float = math.inf
    keep_best: bool = False
    """End with the best epoch by validation, not the last."""

    def overridden(self, epochs: float | None, lr: float | None = None, batch_size: int | None = None) -> Self:
        """None keeps a setting."""
        return replace(self, epochs=epochs or self.epochs, lr=lr or self.lr, batch_size=batch_size or self.batch_size)

    def stretched(self, count: int, fewest_steps: int, most_epochs: int) -> Self:
        """With more epochs, if `count` images would give too few steps."""
        return replace(
            self, epochs=max(self.epochs, min(most_epochs, math.ceil(fewest_steps * self.batch_size / count)))
        )

    def optimisers(self, module: nn.Module) -> list[torch.optim.Optimizer]:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        on_gpu = any(weight.is_cuda for weight in weights)
        options: Any = {"weight_decay": self.weight_decay, "fused" if on_gpu else "foreach": True}

        def group(members: list[nn.Parameter], rate: float) -> Any:
            """A recorded step can follow only a rate that lives on the GPU."""
            return [{"params": members, "lr": torch.tensor(rate, device=weights[0].device) if on_gpu else rate}]

        if self.optimiser == "sgd":
            return [torch.optim.SGD(group(weights, self.lr), momentum=0.9, **options)]
        if self.optimiser == "relative":
            narrow = [w.ndim == 4 and len(w) <= FilterMuon.MOST_FILTERS and bool(w.any()) for w in weights]
            groups: dict[bool, Any] = {True: [], False: []}
            for weight, by_muon in zip(weights, narrow):
                # A wide layer adds up the changes of more inputs.
                rate = self.lr * math.sqrt(USUAL_FAN_IN / max(USUAL_FAN_IN, weight[0].numel() if weight.ndim else 1))
                size = max(weight.detach().square().mean().sqrt().item(), 1e-3)
                groups[by_muon] += group([weight], rate if by_muon else rate * size * ADAM_SHARE)
            muon: list[torch.optim.Optimizer] = [FilterMuon(groups[True], {})] if groups[True] else []
            rest = groups[False] or group([], 0)
            return [torch.optim.AdamW(rest, betas=(0.8, 0.99), capturable=on_gpu, **options), *muon]
        filters = [w for w in weights if self.optimiser == "muon" and w.ndim == 4 and w[0, 0].numel() > 1]
        others = [w for w in weights if all(w is not each for each in filters)]
        adam = torch.optim.AdamW(group(others, self.lr), capturable=on_gpu, **options)
        return [adam, FilterMuon(group(filters, self.lr * FilterMuon.RATE_RATIO), {})] if filters else [adam]

    def scheduler(self, optimiser: torch.optim.Optimizer, first: int, steps: int) -> LambdaLR:
        """For a run of `steps` that goes on from step `first`."""

        def factor(step: int) -> float:
            if self.drops is None:
                return min((step + 1) / (0.1 * steps), (1 - step / steps) / (1 - self.plateau), 1)
            return 0.1 ** sum(step / steps >= drop for drop in self.drops)

        return LambdaLR(optimiser, lambda step: factor(first + step))


class FilterMuon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for convolutions ahead of BatchNorm. PyTorch's own takes only matrices."""

    RATE_RATIO, MOMENTUM = 25, 0.8
    MOST_FILTERS = 256
    """For a wider layer, a step would cost more than a small batch's passes."""
    NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
                    if not self.state[weight]:
                        self.state[weight]["velocity"] = torch.zeros_like(weight)
            for weights in by_shape.values():
                self._step_together(weights, group["lr"])

    def _step_together(self, weights: list[Any], rate: float | Tensor) -> None:
        a, b, c = self.NEWTON_SCHULZ
        gradients, velocities = [w.grad for w in weights], [self.state[w]["velocity"] for w in weights]
        torch._foreach_mul_(velocities, self.MOMENTUM)
        torch._foreach_add_(velocities, gradients)
        update = _as_matrices(torch._foreach_add(gradients, velocities, alpha=self.MOMENTUM))
        update = update / (_norms(update) + 1e-7)
        for _ in range(3):  # toward the nearest orthogonal matrix
            gram = update @ update.mT
            update = torch.baddbmm(update, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), update, beta=a)
        # BatchNorm ignores a filter's scale, so holding it fixed keeps the rate meaningful.
        before = _as_matrices(weights)
        size = _norms(before)
        after = before - update * (size * (rate / before.shape[1] ** 0.5))
        after = after * (size / _norms(after).clamp_min(1e-12))
        torch._foreach_copy_(weights, after.view(len(weights), *weights[0].movedim(1, 3).shape).movedim(4, 2).unbind())


def _as_matrices(filters: Any) -> Tensor:
    """With the input channels last, as they lie in memory."""
    return torch.stack([each.movedim(1, 3) for each in filters]).flatten(2)


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
