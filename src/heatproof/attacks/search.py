"""One goal's search: rounds of the loop, each judged on the real model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from heatproof.attacks.history import History
from heatproof.attacks.loop import Objective, descend
from heatproof.attacks.objectives import Surrogate
from heatproof.attacks.problem import Candidates, Problem
from heatproof.attacks.rules import Rule
from heatproof.attacks.targets import Target
from heatproof.explainers.base import Explainer
from heatproof.explainers.table import EXPLAINERS, is_differentiable
from heatproof.models.batching import fitting_batch_size
from heatproof.models.classifier import Classifier
from heatproof.runtime.devices import in_halves
from heatproof.speedups.copies import Tuned, frozen_copy


@dataclass(frozen=True)
class Arena:
    """The real model and explainer, which judge, and the surrogates that are searched."""

    model: Classifier
    explainer: Explainer
    surrogates: tuple[Surrogate, ...]
    target: Target
    batch_size: int

    @classmethod
    def build(
        cls, model: Classifier, explainer: Explainer, target: Target, probe: Tensor, tuned: bool, batch_size: int | None
    ) -> "Arena":
        explainer(model, probe)
        fast = frozen_copy(model, probe, order=1 if explainer.uses_layer else 2) if tuned else model
        if isinstance(fast, Tuned) and explainer.uses_layer:
            fast.record_passes()
        surrogates = []
        if is_differentiable(explainer, model, probe):
            # A user's function may hold on to parts of the real module.
            surrogates.append(Surrogate(model if explainer.foreign else fast, explainer))
        if explainer.gradient in (None, "unknown"):
            names = ["gradcam", "gradient"] if model.has_layer(probe) else ["gradient"]
            surrogates += [Surrogate(fast, EXPLAINERS[name]) for name in names]
        batch_size = batch_size or min(
            fitting_batch_size(model, probe, lambda x, s=s: Surrogate(model, s.explainer)(x, None, 0))  # type: ignore[misc]
            for s in surrogates
        )
        return cls(model, explainer, tuple(surrogates), target, batch_size)

    @property
    def by_transfer(self) -> bool:
        return self.surrogates[0].explainer is not self.explainer

    def judge(self, images: Tensor) -> Candidates:
        parts = [self.explainer(self.model, part) for part in images.split(self.batch_size)]
        return Candidates(images, torch.cat([p.logits for p in parts]), torch.cat([p.maps for p in parts]))


class Search:
    def __init__(self, arena: Arena, problem: Problem, keep_best: bool) -> None:
        self.arena, self.problem, self.keep_best = arena, problem, keep_best
        self.best = problem.clean
        self.history = History(self.costs, keep_best)

    @property
    def costs(self) -> Tensor:
        return self.problem.cost(self.best.predictions, self.best.maps)

    @property
    def met(self) -> Tensor:
        return self.problem.met(self.best.predictions)

    @property
    def unbroken(self) -> Tensor:
        return ~self.problem.broken(self.best, self.arena.target.tau or 0.084)

    def offer(self, found: Candidates, rows: Tensor | None = None) -> None:
        """Keep whichever of these images serve the goal better than those held."""
        rows = torch.arange(len(found.images), device=found.images.device) if rows is None else rows
        better = (self.problem[rows].cost(found.predictions, found.maps) < self.costs[rows]).nonzero()[:, 0]
        self.best = self.best.replaced(rows[better], found[better])

    def run(
        self,
        chosen: Tensor,
        steps: int,
        objective: Callable[[Problem, Tensor], Objective],
        rule: Callable[[], Rule],
        start: Callable[[Problem, Tensor], Tensor],
    ) -> None:
        """One round on the `chosen` images. `objective` and `start` get a batch's problem and its rows."""

        def attack(rows: Tensor) -> Tensor:
            part, observe = self.problem[rows], partial(self.history.record, rows, self.costs[rows])
            images = descend(
                objective(part, rows), rule(), part.ball, start(part, rows), steps, self.keep_best, observe
            )
            return part.ball.snap(part.ball.project(images))

        for rows in filter(len, chosen.nonzero()[:, 0].split(self.arena.batch_size)):
            found = self.arena.judge(torch.cat(in_halves(lambda at, rows=rows: attack(rows[at]), len(rows))))  # type: ignore[misc]
            if self.keep_best or len(self.arena.surrogates) > 1:
                self.offer(found, rows)
            else:
                self.best = self.best.replaced(rows, found)
