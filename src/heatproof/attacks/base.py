"""The attack interface. An attack only proposes images; the real system says what they achieve."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor

from heatproof.attacks.criterion import Batch, Criterion, Score
from heatproof.attacks.goals import Goal
from heatproof.attacks.history import History
from heatproof.attacks.loop import Descent
from heatproof.runtime.devices import in_halves
from heatproof.systems.base import Outputs, System

S = TypeVar("S", bound=System)


@dataclass(frozen=True)
class AttackResult:
    """The best image so far for each clean one, as the real system sees it."""

    criterion: Criterion
    best: Outputs
    history: History
    known: Mapping[str, "AttackResult"] = field(default_factory=dict)
    """Other goals' results on the same batch, which an attack may build on."""

    @classmethod
    def of_clean(cls, batch: Batch, goal: Goal, known: Mapping[str, "AttackResult"] | None = None) -> Self:
        criterion = Criterion(goal, batch)
        return cls(criterion, batch.clean, History.starting_at(criterion.score(batch.clean)), known or {})

    @cached_property
    def score(self) -> Score:
        return self.criterion.score(self.best)

    @property
    def success(self) -> Tensor:
        return self.criterion.is_adversarial(self.best)

    @cached_property
    def unsettled(self) -> Tensor:
        return ~self.criterion.is_settled(self.best)

    def offered(self, found: Outputs, rows: Tensor | None = None) -> Self:
        """With whichever of these images serve the goal better than those held."""
        rows = torch.arange(len(found.images), device=found.images.device) if rows is None else rows
        better = self.criterion[rows].score(found).beats(self.score[rows])
        return replace(self, best=self.best.replaced(rows[better], found[better]))


class Attack(ABC, Generic[S]):
    default_steps = 48

    def run(self, system: S, batch: Batch, goal: Goal, known: Mapping[str, AttackResult] | None = None) -> AttackResult:
        start = AttackResult.of_clean(batch, goal, known)
        return self.improve(system, start, torch.ones_like(start.score.missed))

    @abstractmethod
    def improve(self, system: S, result: AttackResult, chosen: Tensor) -> AttackResult:
        """Go on from `result`, on the `chosen` images."""


class Search(Attack[S]):
    """One search of the ε-ball. Whatever it returns is clipped to the ball and evaluated again."""

    keeps_best = True
    """If not, its images replace those held even where they are worse."""

    @abstractmethod
    def search(self, system: S, criterion: Criterion, best: Outputs) -> Tensor | Descent:
        """A new image for each of a batch, given the best so far."""

    def improve(self, system: S, result: AttackResult, chosen: Tensor) -> AttackResult:
        for rows in filter(len, chosen.nonzero()[:, 0].split(system.batch_size)):

            def propose(at: slice, rows: Tensor = rows, held: AttackResult = result) -> tuple[Tensor, Descent]:
                found = self.search(system, held.criterion[rows[at]], held.best[rows[at]])
                return rows[at], found if isinstance(found, Descent) else Descent(found)

            for part, found in in_halves(propose, len(rows)):
                result = self._evaluated(system, result, part, found)
        return result

    def _evaluated(self, system: S, result: AttackResult, rows: Tensor, found: Descent) -> AttackResult:
        ball, earlier = result.criterion.batch.ball[rows], result.score[rows, None]
        outputs = system(ball.snap(ball.project(found.images.detach())))
        result = (
            result.offered(outputs, rows)
            if self.keeps_best
            else replace(result, best=result.best.replaced(rows, outputs))
        )
        judged, trace = result.score[rows, None], found.trace
        if not trace or found.steps is None:
            return replace(result, history=result.history.extended(rows, judged, torch.ones_like(rows)))
        if self.keeps_best:
            # A search wins a prediction only by a safe margin, which is no gain where the model had given way already.
            trace = trace.best(result.history.scores[rows, -1:].best(earlier))
            trace = judged.where(trace.beats(judged), trace)  # a stand-in may promise more than the real map gives
        return replace(result, history=result.history.extended(rows, trace, found.steps))
