"""The second paper's defenses, and every serving setting by name."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.attacks.balls import LInfinity
from heatproof.attacks.loop import Loss, descend
from heatproof.attacks.optimisers import APGD, FixedSteps
from heatproof.errors import InputError
from heatproof.models.classifier import Classifier
from heatproof.serving import protect

DEFAULT_SETTINGS = ("coarse:4", "coarse:2", "quantised:2", "top:0.15", "noise:0.4", "noise:0.8")
MAP_EPS = 8 / 255
MAP_ATTACKS = {"fgsm": (lambda: FixedSteps(MAP_EPS), 1), "apgd": (APGD, 10)}
SCORE_EPS = 0.5


def map_treatment(setting: str | None, model: Classifier | None, channels: int) -> Callable[[Tensor], Tensor]:
    if setting is None:
        return lambda maps: maps
    if setting not in MAP_ATTACKS:
        protect(torch.zeros(1, 2, 2), setting)  # refuses a bad setting now
        return partial(protect, setting=setting)
    if model is None:
        raise InputError(f"{setting} needs the victim's gradients, so it works only with a local model.")
    return partial(_perturbed, setting, model, channels)


def _perturbed(setting: str, model: Classifier, channels: int, maps: Tensor) -> Tensor:
    """Section 5.7: the map, taken as a grey image, becomes an adversarial example for the victim."""
    optimiser, steps = MAP_ATTACKS[setting]
    clean = maps[:, None].relu().to(model.device)
    with torch.no_grad():
        classes = model(clean.expand(-1, channels, -1, -1)).argmax(1)
    loss = Loss(lambda grey: -F.cross_entropy(model(grey.expand(-1, channels, -1, -1)), classes, reduction="none"))
    return descend(loss, optimiser(), LInfinity(clean, MAP_EPS, whole_levels=False), clean, steps).images[:, 0].cpu()


def poisoned(scores: Tensor) -> Tensor:
    """Orekondy et al.'s MAD with the label kept, against an untrained proxy, whose softmax is uniform.

    Against that proxy, the best set of classes of any size is the label with the least likely others.
    """
    count = scores.shape[1]
    label = F.one_hot(scores.argmax(1), count).bool()
    ranks = scores.masked_fill(label, -1).argsort(1).argsort(1)
    candidates = (ranks[:, None] <= torch.arange(count)[:, None]) + 1e-5 * label[:, None]
    candidates = candidates / candidates.sum(2, keepdim=True)
    turn = F.cosine_similarity(candidates - 1 / count, scores[:, None] - 1 / count, dim=2)
    farthest = candidates[torch.arange(len(scores)), turn.argmin(1)]
    return scores.lerp(
        farthest, (SCORE_EPS / (farthest - scores).norm(1, dim=1, keepdim=True).clamp_min(1e-7)).clamp_max(1)
    )
