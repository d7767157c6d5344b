"""What the adversary holds: images, a query budget, and the transfer set that it buys."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.data.preprocessing import Preprocessing
from heatproof.explainers.base import to_maps
from heatproof.explainers.table import EXPLAINERS
from heatproof.runtime.randomness import seeded
from heatproof.settings.leak import LeakSettings
from heatproof.systems.service import Answers, Budget

LARGEST_SIDE = 64
"""Copies from nothing see larger images scaled down to this."""
QUERY_BATCH = 64

MAP_BUILDERS = {
    "rise": lambda scorer, images, queries: EXPLAINERS["rise"].compute(
        scorer, images, None, False, samples=queries - 1, cells=4, seed=0
    ),
    "lime": lambda scorer, images, queries: EXPLAINERS["lime"].compute(
        scorer, images, None, False, samples=queries, seed=0
    ),
}
"""Each spends `queries` per image, the image itself included."""


@dataclass(frozen=True)
class TransferSet:
    images: Tensor
    labels: Tensor
    scores: Tensor | None
    maps: Tensor | None
    """N×H×W in [0, 1]: what was served, as a heat map."""
    attributions: Tensor | None = None
    """N×C×H×W, with the sign, channels and scale that were served."""
    rows: Tensor | None = None
    """Which of the adversary's images these are."""

    @property
    def signed(self) -> bool:
        """Beyond what the upsampling of an unsigned map may overshoot by."""
        return self.attributions is not None and bool(self.attributions.min() < -0.1 * self.attributions.max())

    def without_maps(self) -> Self:
        return replace(self, maps=None, attributions=None)

    def with_maps(self, maps: Tensor) -> Self:
        return replace(self, maps=maps, attributions=maps[:, None])

    def shuffled(self, seed: int) -> Self:
        """Each image gets another's map: the same kind of training signal, with nothing true in it."""
        assert self.maps is not None and self.attributions is not None
        order = torch.randperm(len(self.maps), generator=seeded("shuffle", seed))
        others = order.roll(1)[order.argsort()]
        return replace(self, maps=self.maps[others], attributions=self.attributions[others])

    def joined(self, *others: "TransferSet") -> "TransferSet":
        columns = zip(*(vars(each).values() for each in (self, *others)))
        return TransferSet(*(None if parts[0] is None else torch.cat(parts) for parts in columns))  # type: ignore[arg-type]

    def each(self, change: Callable[[Tensor], Tensor]) -> "TransferSet":
        return TransferSet(*(None if part is None else change(part) for part in vars(self).values()))  # type: ignore[arg-type]

    def digest(self) -> bytes:
        parts = [b"-" if part is None else part.contiguous().numpy().tobytes() for part in vars(self).values()]
        return hashlib.sha256(b"".join(parts)).digest()


@dataclass(frozen=True)
class Adversary:
    pool: ImageSet
    serve: Callable[[Tensor], Answers]
    """What the victim lets out."""
    budget: Budget
    settings: LeakSettings

    @property
    def affordable(self) -> int:
        return (self.budget.limit or 0) // self.settings.queries_per_image

    def buy(self, rows: Tensor) -> TransferSet:
        """Ask about these images of the pool."""
        answers = (self.ask(images) for _, images in self.pool.subset(rows).batches(QUERY_BATCH))
        return replace(TransferSet.joined(*answers), rows=rows)

    def ask(self, images: Tensor) -> TransferSet:
        answers = self._with_built_maps(images) if self.settings.build_maps else self._query(images)
        transfer = TransferSet(shrunk(images), answers.labels, answers.scores, None)
        if answers.maps is None:
            return transfer
        served = answers.maps[:, None] if answers.attributions is None else answers.attributions
        return replace(
            transfer,
            maps=shrunk(as_heat(answers.maps)[:, None])[:, 0],
            attributions=F.interpolate(served, transfer.images.shape[2:], mode="bilinear", antialias=True),
        )

    def ask_about_own(self, small: Tensor) -> TransferSet:
        """For images that were made at the substitute's size."""
        size = self.pool.read(slice(1)).shape[2:]
        return TransferSet.joined(
            *(self.ask(F.interpolate(part, size, mode="bilinear")) for part in small.split(QUERY_BATCH))
        )

    def _query(self, images: Tensor) -> Answers:
        self.budget.charge(len(images))
        return self.serve(images)

    def _with_built_maps(self, images: Tensor) -> Answers:
        """Section 6: the victim serves no map, so the adversary makes one from its scores."""

        def scorer(variants: Tensor) -> Tensor:
            scores = self._query(variants).scores
            assert scores is not None
            return scores.clamp_min(1e-30).log()

        logits, attributions = MAP_BUILDERS[str(self.settings.build_maps)](scorer, images, self.settings.map_queries)
        return Answers(logits.argmax(1), logits.softmax(1), to_maps(attributions.relu(), tuple(images.shape[2:])))


def as_heat(maps: Tensor) -> Tensor:
    """Signed maps in [0, 1]. A smooth one is only rescaled. A rough one would cancel out, so it gives its magnitude."""
    smooth = F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False).var((1, 2), keepdim=True) > 0.6 * maps.var(
        (1, 2), keepdim=True
    )
    heat = to_maps(maps.where(smooth, maps.abs()), maps.shape[1:])
    return heat.where(maps.amin((1, 2), keepdim=True) < 0, maps)


def shrunk(images: Tensor) -> Tensor:
    scale = min(1, LARGEST_SIDE / max(images.shape[2:]))
    return Preprocessing((max(1, round(images.shape[2] * scale)), max(1, round(images.shape[3] * scale)))).apply(images)
