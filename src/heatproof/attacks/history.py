"""How each image's search went, step by step."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from heatproof.attacks.criterion import Score


@dataclass(frozen=True)
class History:
    """Scores by each image's own step count, since images take part in different rounds."""

    scores: Score
    """N×steps. An image's last score is repeated to the end."""
    steps: Tensor
    borrowed: Score | None = None
    """What other goals' searches supplied, which must not pass for a late gain of this one."""

    @classmethod
    def starting_at(cls, score: Score) -> Self:
        return cls(score[:, None], torch.zeros_like(score.missed, dtype=torch.long))

    def extended(self, rows: Tensor, trace: Score, taken: Tensor) -> Self:
        """With a round's scores for `rows`, of which each image has its first `taken`."""
        steps = self.steps.index_add(0, rows, taken)
        columns = torch.arange(int(steps.max()) + 1, device=steps.device)
        scores = self.scores[:, columns.clamp_max(self.scores.missed.shape[1] - 1)]
        at = (columns - 1 - self.steps[rows, None]).minimum(taken[:, None] - 1)
        merged = trace[torch.arange(len(rows), device=at.device)[:, None], at.clamp_min(0)].where(at >= 0, scores[rows])
        scores.missed[rows], scores.distance[rows] = merged.missed, merged.distance
        return replace(self, scores=scores, steps=steps)

    def crediting(self, score: Score, chosen: Tensor) -> Self:
        return replace(self, borrowed=score.where(chosen, self.borrowed or self.scores[:, 0]))

    def late_gain(self) -> Tensor:
        """What the last quarter of an image's steps gained on the map, or 1 if they first won the prediction."""
        rows = torch.arange(len(self.steps), device=self.steps.device)
        early, late = (self.scores[rows, at] for at in (self.steps * 3 // 4, self.steps))
        if self.borrowed:
            early, late = early.best(self.borrowed), late.best(self.borrowed)
        return late.gain_over(early) * ~late.missed
