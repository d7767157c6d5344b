"""heatproof's own defense: under attack, see what the original sees in the clean image.

The tie on the activations follows FARE (Schlarmann et al. 2024). No term reads a label, or changes when one vector is
added to every row of the head.
"""

from torch import Tensor

from heatproof.attacks.loop import Loss
from heatproof.defenses.adversaries import kl, pgd
from heatproof.defenses.base import LossWeights, TrainingBatch
from heatproof.defenses.evidence import read_evidence
from heatproof.models.classifier import Classifier
from heatproof.training.fit import Losses


def anchor(batch: TrainingBatch, w: LossWeights) -> Losses:
    attacked = batch.attacked_images
    with batch.learning():
        return {name: term.mean() for name, term in _drift(batch.setup.model, attacked, batch, w).items()}


def against_anchor(batch: TrainingBatch) -> Tensor:
    """The model's error on the clean image gives even the first step a direction, so one step is often enough."""
    model, w = batch.setup.attacked_model, batch.setup.recipe.weights
    return pgd(batch, Loss(lambda images: -sum(_drift(model, images, batch, w).values(), images.new_zeros(()))))


def _drift(model: Classifier, images: Tensor, batch: TrainingBatch, w: LossWeights) -> Losses:
    """For each image, how far the model is from the original on the clean one."""
    original = batch.original_evidence
    found = read_evidence(model, images, original.classes)
    # Sharp logits give no gradient until an image is nearly flipped, and then drown the other terms.
    temperature = original.logits.std(1).mean().clamp_min(1)
    # A served map is scaled to its own range, so a faint one must be held more tightly than a strong one.
    strength = _power(original.maps).lerp(_power(original.maps).mean(), 0.5)
    variance = original.activations.var()
    return {
        "prediction": w.prediction * kl(original.logits / temperature, found.logits / temperature),
        "activations": w.fidelity * _power(found.activations - original.activations) / variance.clamp_min(1e-20),
        "evidence": w.stability * _power(found.maps - original.maps) / strength.clamp_min(1e-20),
    }


def _power(values: Tensor) -> Tensor:
    return values.square().mean((1, 2, 3))
