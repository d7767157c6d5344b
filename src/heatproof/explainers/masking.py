"""RISE, LIME, occlusion and Kernel SHAP: a weighted sum of the class's probability under masks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.explainers.base import Explainer, copies_per_pass, explained_classes
from heatproof.runtime.randomness import seeded

SHAP_ANCHOR = 1e6
"""The weight that holds Kernel SHAP's fit to the whole image and to the empty one."""


@dataclass(frozen=True)
class Masking:
    """How one image is masked, and how the scores become its map."""

    count: int
    masks: Callable[[Tensor], Tensor]
    """Numbers of masks to M×H×W, where 1 keeps a pixel."""
    weigh: Callable[[Tensor, Tensor], Tensor]
    """The masked copies' scores, and the image's own, to H×W attributions."""
    fill: Callable[[Tensor], Tensor] = torch.zeros_like
    """The image to what takes the place of hidden pixels."""

    def apply(self, image: Tensor, numbers: Tensor) -> Tensor:
        return self.fill(image).lerp(image, self.masks(numbers)[:, None])


def rise(image: Tensor, samples: int, cells: int, seed: Any) -> Masking:
    """Petsiuk et al. 2018: Σ p(x·M)·M over smooth random masks M.

    The probabilities are centred first, or a few hundred masks would mostly draw their own uneven coverage.
    """
    rows, grids, columns = (part.to(image) for part in _rise_factors(image.shape[1:], samples, cells, seed))

    def weigh(scores: Tensor, _: Tensor) -> Tensor:
        total = torch.einsum("m,mhc,mcw->hw", scores - scores.mean(), rows, grids @ columns)
        return total - total.min()

    return Masking(samples, lambda at: rows[at] @ grids[at] @ columns[at], weigh)


def occlusion(image: Tensor, cells: int) -> Masking:
    """Zeiler and Fergus 2014: the mean loss of probability under the black windows that cover a pixel.

    A window is two cells of a `cells`×`cells` grid wide, and moves by one.
    """

    def spans(side: int) -> Tensor:
        stride = math.ceil(side / cells)
        offsets = torch.arange(side) - stride * torch.arange(max(1, math.ceil(side / stride) - 1))[:, None]
        return ((offsets >= 0) & (offsets < 2 * stride)).to(image)

    down, across = map(spans, image.shape[1:])

    def weigh(scores: Tensor, own: Tensor) -> Tensor:
        return down.T @ (own - scores).view(len(down), -1) @ across / down.sum(0).outer(across.sum(0))

    def masks(at: Tensor) -> Tensor:
        return 1 - down[at // len(across), :, None] * across[at % len(across), None]

    return Masking(len(down) * len(across), masks, weigh)


def lime(image: Tensor, samples: int, seed: Any) -> Masking:
    """Ribeiro et al. 2016: weighted ridge regression of the probability on which superpixels are kept."""
    segments = superpixels(image)
    kept = torch.rand(int(segments.max()) + 1, samples, generator=seeded(seed)).T < 0.5
    kept[0] = True
    closeness = torch.exp(-((1 - kept.double().mean(1).sqrt()) ** 2) / (2 * 0.25**2))
    return _regression(segments, kept, closeness, ridge=1)


def kernel_shap(image: Tensor, samples: int, seed: Any) -> Masking:
    """Lundberg and Lee 2017: the same regression, on coalitions from the Shapley kernel and their complements."""
    segments, generator = superpixels(image), seeded(seed)
    count = int(segments.max()) + 1
    sizes = torch.arange(1, max(2, count))
    drawn = 1 + torch.multinomial(1 / (sizes * (count - sizes)).clamp_min(1), samples, True, generator=generator)
    kept = torch.rand(samples, count, generator=generator).argsort(1) < drawn[:, None]
    kept[0] = True
    kept[1::2] = ~kept[: samples - 1 : 2]
    weights = torch.ones(samples, dtype=torch.float64).index_fill(0, torch.arange(2), SHAP_ANCHOR)
    return _regression(segments, kept, weights, ridge=1e-6)


def superpixels(image: Tensor) -> Tensor:
    """About fifty SLIC segments, numbered from 0. LIME's own quickshift finds one or two in a small image."""
    from skimage.segmentation import slic

    pixels = image.permute(1, 2, 0).cpu().numpy()
    segments = slic(pixels, n_segments=50, compactness=20 if len(image) == 3 else 0.3, start_label=0)
    return torch.from_numpy(segments).to(image.device)


def masking_explainer(name: str, design: Callable[..., Masking], **options: int) -> Explainer:
    """It needs no more of a model than a function from images to logits."""

    @torch.no_grad()
    def compute(model: Any, images: Tensor, classes: Tensor | None, _: bool, **chosen: Any) -> tuple[Tensor, Tensor]:
        logits, maps = model(images), []
        # No graph is kept, so even large images go eight at a time, which spreads the cost of reading the weights.
        size = max(copies_per_pass(images[:1]), min(8, 2**19 // images[0, 0].numel()))
        for image, own, label in zip(images, logits.softmax(1), explained_classes(logits, classes)):
            masking = design(image, **chosen)
            groups = torch.arange(masking.count, device=image.device).split(size)
            scores = torch.cat([model(masking.apply(image, at)).softmax(1)[:, label] for at in groups])
            maps.append(masking.weigh(scores, own[label]))
        return logits, torch.stack(maps)

    return Explainer(name, compute, dict(options), masking=design, random="seed" in options, fewest_samples=2)


def _regression(segments: Tensor, kept: Tensor, weights: Tensor, ridge: float) -> Masking:
    """The first row of `kept` is the image itself, whose score is not asked for twice, since a query may cost money."""
    kept, weights, count = kept.to(segments.device), weights.to(segments.device), kept.shape[1]

    def fill(image: Tensor) -> Tensor:
        sums = image.new_zeros(len(image), count).index_add(1, segments.flatten(), image.flatten(1))
        return (sums / segments.flatten().bincount().clamp_min(1))[:, segments]

    def weigh(scores: Tensor, own: Tensor) -> Tensor:
        features = kept.double() - weights @ kept.double() / weights.sum()
        weighted = features.T * weights
        normal = weighted @ features + ridge * torch.eye(count, device=kept.device)
        return torch.linalg.solve(normal, weighted @ torch.cat([own[None], scores]).double()).to(scores)[segments]

    return Masking(len(kept) - 1, lambda at: kept[at + 1][:, segments].float(), weigh, fill)


@lru_cache(maxsize=4)
def _rise_factors(size: torch.Size, samples: int, cells: int, seed: Any) -> tuple[Tensor, ...]:
    """A mask is a random grid between two matrices, which upsample it and cut it out at a random shift."""
    strides = [math.ceil(side / cells) for side in size]
    down, across = (F.interpolate(torch.eye(cells)[None], (cells + 1) * each, mode="linear")[0] for each in strides)
    factors = []
    for number in range(samples):
        generator = seeded(seed, number)
        grid = (torch.rand(cells, cells, generator=generator) < 0.5).float()
        top, left = (int(torch.randint(stride, (), generator=generator)) for stride in strides)
        factors.append((down.T[top : top + size[0]], grid, across[:, left : left + size[1]]))
    return tuple(map(torch.stack, zip(*factors)))
