"""A linear probe on frozen features, which learns the answers and the maps in closed form."""

from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.copies import GALLERY_IMAGES, Fitted
from heatproof.extraction.features import Features
from heatproof.extraction.trainer import Trainer

PENALTIES = ((0.0, 1.0), (0.1, 0.5), (0.3, 0.1), (0.1, 2.0), (1.0, 0.05))
"""The weight of the map loss, and the ridge."""
MAP_SIZES = (0.5, 1.0, 2.0, 4.0)
"""How large the served maps may be beside the answers, which no service tells."""
INTERCEPT, CHUNK, TEMPERATURE = 0.2, 128, 3.0


@dataclass(frozen=True)
class Solution:
    weights: Tensor
    """(D + 1)×classes."""
    left_out: Tensor
    """Each query's logits, had it been left out."""


class Probe:
    """Ridge regression of the answers on the pooled features, and of the maps on each cell's departure from those.

    A cell's target is the served map for the answered class, and zero for the others. Without maps it is zero for all,
    so a control has the same penalties. The solutions for several penalties and sizes of the maps are averaged, each by
    how well it predicts left-out queries. One size is zero, so maps that do not help are dropped.
    """

    def __init__(self, features: Features) -> None:
        self.features = features
        self._factors = lru_cache(maxsize=32)(self._factorise)
        """They depend on the images alone, so arms and serving settings share them."""

    def __call__(self, transfer: TransferSet, trainer: Trainer) -> Fitted:
        assert transfer.rows is not None
        features, solution = self.features, self.solve(transfer, trainer.classes)
        predictions = (with_intercept(features.pooled[features.test_rows]) @ solution.weights).argmax(1)

        def maps(rows: Tensor, classes: Tensor) -> Tensor:
            return torch.einsum("nhwd,dn->nhw", with_intercept(features.cells(rows)), solution.weights[:, classes])

        return Fitted(
            predictions,
            maps(features.test_rows[:GALLERY_IMAGES], predictions[:GALLERY_IMAGES]),
            (solution.left_out.argmax(1) == transfer.labels).float(),
            torch.cat(list(map(maps, transfer.rows.split(CHUNK), transfer.labels.split(CHUNK)))),
        )

    def solve(self, transfer: TransferSet, classes: int) -> Solution:
        assert transfer.rows is not None
        inputs = with_intercept(self.features.pooled[transfer.rows])
        targets = (F.one_hot(transfer.labels, classes) if transfer.scores is None else transfer.scores) - 1 / classes
        chosen = F.one_hot(transfer.labels, classes) - 1 / classes
        hot = None if transfer.attributions is None else self._hot_features(transfer)

        def solutions(map_weight: float, factor: Tensor) -> list[Solution]:
            solved = torch.cholesky_solve(inputs.T, factor).T
            rest = (1 - (solved * inputs).sum(1, keepdim=True)).clamp_min(1e-4)

            def part(rows: Tensor, values: Tensor) -> Solution:
                """Leaving a query out follows from Sherman and Morrison's formula."""
                weights = torch.cholesky_solve(rows.T @ values, factor)
                return Solution(weights, (inputs @ weights - (solved * rows).sum(1, keepdim=True) * values) / rest)

            plain = part(inputs, targets)
            if hot is None or not map_weight:
                return [plain]
            more = part(map_weight * hot, chosen)
            sized = (Solution(plain.weights + s * more.weights, plain.left_out + s * more.left_out) for s in MAP_SIZES)
            return [plain, *sized]

        factors = zip(PENALTIES, self._factors(tuple(sorted(transfer.rows.tolist()))))
        found = [each for (map_weight, _), factor in factors for each in solutions(map_weight, factor)]
        fits = torch.stack([F.cosine_similarity(each.left_out.flatten(), targets.flatten(), 0) for each in found])
        # A Gaussian likelihood, tempered since a few queries cannot tell the solutions apart.
        shares = (-len(inputs) / 2 * (1 - fits.clamp(0, 0.999) ** 2).log() / TEMPERATURE).softmax(0)
        shares = (
            shares * targets.norm() / torch.stack([(inputs @ each.weights).norm() for each in found]).clamp_min(1e-6)
        )
        return Solution(
            torch.stack([each.weights for each in found], 2) @ shares,
            torch.stack([each.left_out for each in found], 2) @ shares,
        )

    def _factorise(self, numbers: tuple[int, ...]) -> list[Tensor]:
        rows = torch.tensor(numbers)
        inputs = with_intercept(self.features.pooled[rows])
        gram, cell_gram = inputs.T @ inputs, torch.zeros(inputs.shape[1] - 1, inputs.shape[1] - 1)
        for cells in (self.features.cells(part).flatten(1, 2) for part in rows.split(CHUNK)):
            departures = (cells - cells.mean(1, keepdim=True)).flatten(0, 1)
            cell_gram.addmm_(departures.T, departures, alpha=1 / cells.shape[1])
        cell_gram, identity = F.pad(cell_gram, (0, 1, 0, 1)), torch.eye(len(gram))
        return [torch.linalg.cholesky(gram + weight * cell_gram + ridge * identity) for weight, ridge in PENALTIES]

    def _hot_features(self, transfer: TransferSet) -> Tensor:
        """Each image's cells weighted by its centred map, which is all that the regression needs of that map."""
        assert transfer.rows is not None and transfer.maps is not None and transfer.attributions is not None
        low, high = transfer.attributions.sum(1).flatten(1).aminmax(dim=1)
        served = transfer.maps * F.normalize(high - low, torch.inf, dim=0, eps=1e-30)[:, None, None]
        maps = F.adaptive_avg_pool2d(served, self.features.layer.grid)
        maps = maps - maps.mean((1, 2), keepdim=True)
        maps = maps / maps.square().mean().sqrt().clamp_min(1e-6)
        parts = zip(transfer.rows.split(CHUNK), maps.split(CHUNK))
        hot = torch.cat([torch.einsum("nhwd,nhw->nd", self.features.cells(rows), part) for rows, part in parts])
        return F.pad(hot / maps[0].numel(), (0, 1))


def with_intercept(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=INTERCEPT)
