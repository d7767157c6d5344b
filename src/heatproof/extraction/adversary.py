"""What the adversary holds: images, an oracle, and the lessons bought from it."""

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
from heatproof.explainers.perturbation import lime, rise
from heatproof.extraction.oracle import Oracle
from heatproof.extraction.victim import Answers
from heatproof.runtime.randomness import seeded

LARGEST_SIDE = 64
"""Substitutes see larger images scaled down to this."""
QUERY_BATCH = 64

MAP_BUILDERS = {
    "rise": lambda scorer, images, queries: rise(scorer, images, None, False, queries - 1, 4, 0),
    "lime": lambda scorer, images, queries: lime(scorer, images, None, False, queries, 0),
}
"""Each spends `queries` per image, the image itself included."""


@dataclass(frozen=True)
class Lessons:
    images: Tensor
    labels: Tensor
    scores: Tensor | None
    maps: Tensor | None

    def shuffled(self, seed: int) -> Self:
        """Each image gets another's map: the same kind of training signal, with nothing true in it."""
        assert self.maps is not None
        order = torch.randperm(len(self.maps), generator=seeded("shuffle", seed))
        return replace(self, maps=self.maps[order.roll(1)][order.argsort()])

    def joined(self, *others: "Lessons") -> "Lessons":
        columns = zip(*(vars(each).values() for each in (self, *others)))
        return Lessons(*(None if parts[0] is None else torch.cat(parts) for parts in columns))  # type: ignore[arg-type]

    def each(self, change: Callable[[Tensor], Tensor]) -> "Lessons":
        return Lessons(*(None if part is None else change(part) for part in vars(self).values()))  # type: ignore[arg-type]

    def digest(self) -> bytes:
        parts = [b"-" if part is None else part.contiguous().numpy().tobytes() for part in vars(self).values()]
        return hashlib.sha256(b"".join(parts)).digest()


@dataclass(frozen=True)
class Adversary:
    pool: ImageSet
    oracle: Oracle
    map_builder: str | None = None
    """Section 6: the victim serves no map, so the adversary makes one from its scores."""
    queries_per_image: int = 1

    @property
    def affordable(self) -> int:
        return self.oracle.budget // self.queries_per_image

    def buy(self, count: int) -> Lessons:
        """Ask about the first images of the pool."""
        return Lessons.joined(*(self.ask(images) for _, images in self.pool.subset(slice(count)).batches(QUERY_BATCH)))

    def ask(self, images: Tensor) -> Lessons:
        answers = self._with_built_maps(images) if self.map_builder else self.oracle.ask(images)
        maps = None if answers.maps is None else shrunk(answers.maps[:, None])[:, 0]
        return Lessons(shrunk(images), answers.labels, answers.scores, maps)

    def ask_about_own(self, small: Tensor) -> Lessons:
        """For images that were made at the substitute's size."""
        size = self.pool.read(slice(1)).shape[2:]
        return Lessons.joined(
            *(self.ask(F.interpolate(part, size, mode="bilinear")) for part in small.split(QUERY_BATCH))
        )

    def _with_built_maps(self, images: Tensor) -> Answers:
        def scorer(variants: Tensor) -> Tensor:
            scores = self.oracle.ask(variants).scores
            assert scores is not None
            return scores.clamp_min(1e-30).log()

        logits, attributions = MAP_BUILDERS[str(self.map_builder)](scorer, images, self.queries_per_image)
        return Answers(logits.argmax(1), logits.softmax(1), to_maps(attributions.relu(), tuple(images.shape[2:])))


def shrunk(images: Tensor) -> Tensor:
    scale = min(1, LARGEST_SIDE / max(images.shape[2:]))
    return Preprocessing((max(1, round(images.shape[2] * scale)), max(1, round(images.shape[3] * scale)))).apply(images)
