"""Adversarial training and its explanation-aware extensions (sections 3.6 and 3.7 of the first paper)."""

import torch.nn.functional as F

from heatproof.defenses.adversaries import kl
from heatproof.defenses.base import LossWeights, TrainingBatch
from heatproof.metrics.maps import mse
from heatproof.training.fit import Losses


def pgd_at(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Madry et al. 2018: cross-entropy on the attacked image."""
    return {"cross_entropy": F.cross_entropy(batch.attacked.logits, batch.labels)}


def trades(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Zhang et al. 2019: cross-entropy on the clean image, and the attacked prediction tied to the clean one."""
    return {
        "cross_entropy": F.cross_entropy(batch.clean.logits, batch.labels),
        "boundary": w.prediction * kl(batch.clean.logits, batch.attacked.logits).mean(),
    }


def mart(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Wang et al. 2020: boosted cross-entropy, and TRADES' tie weighted toward misclassified images."""
    labels = batch.labels[:, None]
    rival = batch.attacked.logits.softmax(1).scatter(1, labels, 0).amax(1)
    doubt = 1 - batch.clean.logits.softmax(1).gather(1, labels)[:, 0]
    return pgd_at(batch, w) | {
        "boost": -(1.0001 - rival).log().mean(),
        "boundary": w.prediction * (kl(batch.clean.logits, batch.attacked.logits) * doubt).mean(),
    }


def x_pgd_at(batch: TrainingBatch, w: LossWeights) -> Losses:
    """PGD-AT, with the attacked map tied to the original model's. Also known as FAR."""
    return pgd_at(batch, w) | {"fidelity": w.fidelity * mse(batch.attacked.maps, batch.original.maps).mean()}


def x_trades(batch: TrainingBatch, w: LossWeights) -> Losses:
    """TRADES, with the clean map tied to the original model's and the attacked map to the clean one."""
    return trades(batch, w) | {
        "fidelity": w.fidelity * mse(batch.clean.maps, batch.original.maps).mean(),
        "stability": w.stability * mse(batch.clean.maps, batch.attacked.maps).mean(),
    }


def x_mart(batch: TrainingBatch, w: LossWeights) -> Losses:
    """MART, with the attacked map tied to the original's, and to the clean one as far as that is faithful."""
    faithful = 1 - mse(batch.clean.maps, batch.original.maps)
    return mart(batch, w) | {
        "fidelity": w.fidelity * mse(batch.attacked.maps, batch.original.maps).mean(),
        "stability": w.stability * (mse(batch.clean.maps, batch.attacked.maps) * faithful).mean(),
    }


def rar(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Chen et al. 2019: PGD-AT, with the attacked map tied to the clean one and nothing to the original."""
    return pgd_at(batch, w) | {"stability": w.stability * mse(batch.clean.maps, batch.attacked.maps).mean()}
