"""Choosing which images to ask about."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.extraction.probe import with_intercept
from heatproof.runtime.randomness import seeded

TYPICAL_QUERIES, MOST_COMPARED, NEAR_ENOUGH = 64, 2000, 0.7


def choose_queries(features: Tensor, count: int, ask: Callable[[Tensor], Tensor], seed: int) -> Tensor:
    """Rows of `features`, in an order of which every start is a good choice for its length.

    First come typical images, then in rounds those that a probe is least sure of. `ask` gives labels and no maps, so
    that a copy and its controls share their queries.
    """
    inputs, order = with_intercept(features), torch.randperm(len(features), generator=seeded("queries", seed))
    compared = order[: max(TYPICAL_QUERIES, min(len(order) // 2, MOST_COMPARED))]
    rows = compared[_typical(features[compared], min(count, TYPICAL_QUERIES))]
    labels = ask(rows)
    while len(rows) < count:
        asked, targets = inputs[rows], F.one_hot(labels, max(2, int(labels.max()) + 1)).float()
        weights = torch.linalg.solve(asked.T @ asked + torch.eye(asked.shape[1]), asked.T @ (targets - targets.mean()))
        first, second = (inputs @ weights).topk(2).values.T
        new = (first - second).index_fill(0, rows, torch.inf).argsort()[: min(count - len(rows), len(rows) // 4)]
        rows, labels = torch.cat([rows, new]), torch.cat([labels, ask(new)])
    return rows


def _typical(features: Tensor, count: int) -> Tensor:
    """Greedy facility location: each next image is the one that stands for most of those not yet stood for."""
    directions = F.normalize(features, dim=1)
    likeness, covered = (directions @ directions.T).clamp_max(NEAR_ENOUGH), torch.zeros(len(features))
    chosen: list[int] = []
    for _ in range(count):
        gains = (likeness - covered).relu().sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(likeness[chosen[-1]])
    return torch.tensor(chosen)
