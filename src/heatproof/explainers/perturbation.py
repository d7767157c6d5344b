"""Maps from how the class's probability changes as parts of the image are hidden."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.data.pixels import blur
from heatproof.explainers.base import copies_per_pass, explained_classes, resize
from heatproof.models.classifier import Classifier
from heatproof.runtime.randomness import seeded

Scorer = Callable[[Tensor], Tensor]
"""Images to logits. `rise` and `lime` need no more of a model than this."""
Result = tuple[Tensor, Tensor]


@torch.no_grad()
def rise(model: Scorer, images: Tensor, classes: Tensor | None, _: bool, samples: int, cells: int, seed: int) -> Result:
    """Petsiuk et al. 2018: Σ p(x·M)·M over smooth random masks M.

    The probabilities are centred first, or a few hundred masks would mostly draw their own uneven coverage.
    """
    logits = model(images)
    classes = explained_classes(logits, classes)
    weighted, coverage, total = torch.zeros_like(images[:, 0]), torch.zeros_like(images[0, 0]), 0 * logits[:, 0]
    for group in torch.arange(samples).split(_variants_per_pass(images)):
        masks = torch.stack([_rise_mask(images.shape[2:], cells, seeded(seed, i)) for i in group.tolist()]).to(images)
        scores = _probabilities(model, images * masks[:, None, None], classes)
        weighted += torch.einsum("mn,mhw->nhw", scores, masks)
        coverage += masks.sum(0)
        total += scores.sum(0)
    attributions = weighted - total[:, None, None] / samples * coverage
    return logits, attributions - attributions.amin((1, 2), keepdim=True)


@torch.no_grad()
def lime(model: Scorer, images: Tensor, classes: Tensor | None, _: bool, samples: int, seed: int) -> Result:
    """Ribeiro et al. 2016: weighted ridge regression of the probability on which superpixels are kept."""
    logits = model(images)
    classes = explained_classes(logits, classes)
    known = logits.softmax(1).gather(1, classes[:, None])
    maps = [_lime_one(model, *each, samples, seed) for each in zip(images, classes, known)]
    return logits, torch.stack(maps)


def mask(model: Classifier, images: Tensor, classes: Tensor | None, _: bool, samples: int) -> Result:
    """Fong and Vedaldi 2017: the smallest smooth region whose blurring removes the class. `samples` counts steps."""
    images = images.detach()
    with torch.no_grad():
        logits = model(images)
    classes = explained_classes(logits, classes)
    size = tuple(images.shape[2:])
    blurred = blur(images, max(size) / 10)
    coarse = [min(side, max(8, side // 8)) for side in size]
    removed = images.new_full((len(images), *coarse), 0.5).requires_grad_()
    optimiser = torch.optim.Adam([removed], lr=0.1)
    for _step in range(samples):
        with torch.enable_grad():
            scores = model(images.lerp(blurred, resize(removed, size)[:, None]))
            # -log(1 - p): p itself has no gradient while the model is sure, and the mask would shrink to nothing.
            remaining = scores.logsumexp(1) - scores.scatter(1, classes[:, None], -torch.inf).logsumexp(1)
            roughness = sum(removed.diff(dim=axis).abs().pow(3).mean((1, 2)) for axis in (1, 2))
            loss = remaining + removed.mean((1, 2)) + roughness
            (removed.grad,) = torch.autograd.grad(loss.sum(), removed)
        optimiser.step()
        removed.detach().clamp_(0, 1)
    return logits, removed.detach()


def superpixels(image: Tensor) -> Tensor:
    """About fifty SLIC segments, numbered from 0. LIME's own quickshift finds one or two in a small image."""
    from skimage.segmentation import slic

    pixels = image.permute(1, 2, 0).cpu().numpy()
    segments = slic(pixels, n_segments=50, compactness=20 if len(image) == 3 else 0.3, start_label=0)
    return torch.from_numpy(segments).to(image.device)


def _lime_one(model: Scorer, image: Tensor, label: Tensor, known: Tensor, samples: int, seed: int) -> Tensor:
    """`known` is the image's own score, which is not asked for twice, since a query may cost money."""
    segments = superpixels(image)
    count = int(segments.max()) + 1
    sums = image.new_zeros(len(image), count).index_add_(1, segments.flatten(), image.flatten(1))
    faded = (sums / segments.flatten().bincount().clamp_min(1))[:, segments]
    kept = (torch.rand(count, samples, generator=seeded(seed)).T < 0.5).to(image.device)
    kept[0] = True  # the image itself
    scores = [known]
    for group in kept[1:].split(_variants_per_pass(image[None])):
        variants = torch.where(group[:, None, segments], image, faded)
        scores.append(_probabilities(model, variants[:, None], label[None])[:, 0])
    features = kept.double()
    closeness = torch.exp(-((1 - features.mean(1).sqrt()) ** 2) / (2 * 0.25**2))
    features = features - closeness @ features / closeness.sum()
    weighted = features.T * closeness
    ridge = weighted @ features + torch.eye(count, device=image.device)
    return torch.linalg.solve(ridge, weighted @ torch.cat(scores).double()).to(image)[segments]


def _variants_per_pass(images: Tensor) -> int:
    """No graph is kept, so even large images go eight at a time, which spreads the cost of reading the weights."""
    return max(copies_per_pass(images), min(8 // len(images), 2**19 // images[:, 0].numel()))


def _probabilities(model: Scorer, variants: Tensor, classes: Tensor) -> Tensor:
    """M×N×C×H×W variants of N images to M×N probabilities of their classes."""
    scores = model(variants.flatten(0, 1)).softmax(1)
    return scores.gather(1, classes.repeat(len(variants))[:, None]).view(len(variants), -1)


def _rise_mask(size: torch.Size, cells: int, generator: torch.Generator) -> Tensor:
    cell = [math.ceil(side / cells) for side in size]
    grid = (torch.rand(1, 1, cells, cells, generator=generator) < 0.5).float()
    smooth = F.interpolate(grid, [(cells + 1) * side for side in cell], mode="bilinear")[0, 0]
    top, left = (int(torch.randint(side, (), generator=generator)) for side in cell)
    return smooth[top : top + size[0], left : left + size[1]]
