"""The two defenses that use noise in place of an attack (section 2.4 of the first paper)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.defenses.adversaries import kl
from heatproof.defenses.base import LossWeights, TrainingBatch
from heatproof.explainers.gradients import input_gradient
from heatproof.models.classifier import class_gradient
from heatproof.training.fit import Losses

ATEX_TEMPERATURE = 4
CRC_RADIUS = 4 / 255


def atex_points(batch: TrainingBatch) -> Tensor:
    """1 + draws stacks of images: an anchor along the SmoothGrad direction, then noise at right angles to it."""
    images, eps, recipe = batch.images, batch.setup.attacker.eps, batch.setup.recipe
    noisy = (images + eps * torch.randn_like(images) for _ in range(recipe.attack_steps))
    slope = sum((input_gradient(batch.setup.attacked_model, x, batch.labels, False)[1] for x in noisy), images * 0)
    along = 4 * eps * slope / slope.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12)
    anchors = images - along * torch.randint(2, (len(images), 1, 1, 1), device=images.device)
    unit = slope / slope.norm(dim=(2, 3), keepdim=True).clamp_min(1e-12)
    noise = 4 * eps * (torch.rand(8 if recipe.published else 1, *images.shape, device=images.device) * 2 - 1)
    return torch.cat([anchors[None], anchors + noise - (noise * unit).sum((3, 4), keepdim=True) * unit])


def atex(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Tang et al. 2022: around each anchor, predict what the original model predicts at it."""
    anchors, around = batch.attacked_images[0], batch.attacked_images[1:]
    with torch.no_grad():
        teacher = batch.setup.original(anchors).repeat(len(around), 1)
    with batch.learning():
        # BatchNorm must see clean images too, or its statistics fit only the noise.
        student = batch.setup.model(torch.cat([*around, batch.images]))[: len(teacher)]
    return {"distillation": kl(teacher / ATEX_TEMPERATURE, student).mean() / student.shape[1]}


def crc_points(batch: TrainingBatch) -> Tensor:
    return batch.images + CRC_RADIUS * (torch.rand_like(batch.images) * 2 - 1)


def crc(batch: TrainingBatch, w: LossWeights) -> Losses:
    """Joo et al. 2023: the input gradient keeps its length and direction under noise. λ_e1 is λ₂, λ_e2 is λ_cos."""
    model, images, noisy = batch.setup.model, batch.images.detach().requires_grad_(), batch.attacked_images
    # All passes see one kind of BatchNorm statistics, or smaller filters would meet the loss.
    with batch.learning(), batch.smoothing(needs_curvature=True):
        logits = model(images)
        clean = class_gradient(logits, batch.labels, images, differentiable=False, again=True)
        moved = input_gradient(model, noisy, batch.labels, True)[1]
    clean, moved = ((each * model.std).flatten(1) for each in (clean, moved))
    return {
        "cross_entropy": F.cross_entropy(logits, batch.labels),
        "length": w.fidelity * (clean - moved).square().sum(1).mean(),
        "direction": w.stability * (1 - F.cosine_similarity(clean, moved)).mean() / 2,
    }
