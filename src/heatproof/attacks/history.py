"""How each image's search went, step by step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.problem import MISSED


class History:
    """Costs by each image's own step count, since images take part in different rounds."""

    def __init__(self, first_costs: Tensor, best_so_far: bool) -> None:
        self.best_so_far = best_so_far
        self.costs = first_costs.cpu()[:, None].clone()
        self.steps = torch.zeros(len(first_costs), dtype=torch.long)
        self.borrowed = torch.full_like(self.costs[:, 0], torch.inf)

    def credit(self, costs: Tensor) -> None:
        """Note what other searches found, so that it does not pass for a late gain of this one."""
        self.borrowed = torch.minimum(self.borrowed, costs.cpu())

    def record(self, rows: Tensor, held: Tensor, costs: Tensor) -> None:
        """Append a round's N×steps costs, which are NaN once an image has finished.

        `held` are the judged costs before the round. A search counts a prediction as won only by a safe margin, and
        reaching that margin is no gain where the real model had given way already.
        """
        rows, costs = rows.cpu(), costs.cpu()
        first, taken = self.steps[rows], (~costs.isnan()).sum(1)
        if self.best_so_far:
            before = torch.minimum(self.costs[rows, first], held.cpu())
            costs = torch.minimum(costs.nan_to_num(torch.inf).cummin(1).values, before[:, None])
        columns = first[:, None] + 1 + torch.arange(costs.shape[1])
        self.costs = F.pad(self.costs, (0, max(0, int(columns.max()) + 1 - self.costs.shape[1])))
        self.costs[rows[:, None], columns] = costs
        self.steps[rows] += taken

    def curves(self) -> tuple[Tensor, Tensor]:
        """N×steps: whether the prediction was as wanted, and the size of the map term."""
        at = torch.arange(int(self.steps.max()) + 1).minimum(self.steps[:, None])
        return _split(self.costs.gather(1, at))

    def late_gain(self) -> Tensor:
        """What the last quarter of an image's steps gained on the map, or 1 if they first won the prediction."""
        costs = self.costs.gather(1, torch.stack([self.steps * 3 // 4, self.steps], dim=1))
        met, distance = _split(costs.minimum(self.borrowed[:, None]))
        return torch.where(met[:, 1] & ~met[:, 0], 1.0, (distance[:, 0] - distance[:, 1]) * met[:, 0])


def _split(costs: Tensor) -> tuple[Tensor, Tensor]:
    missed = costs > MISSED / 2
    return ~missed, costs - MISSED * missed
