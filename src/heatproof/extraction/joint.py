"""The copy from nothing: a small network that learns the answers and the maps together."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.networks import DEEP_WIDTH, Substitute, deep_encoder, of_class
from heatproof.extraction.trainer import PAPER_SCHEDULE, Trainer, answer_loss
from heatproof.metrics.maps import pcc
from heatproof.models.classifier import class_gradient
from heatproof.training.augment import may_mirror, shift_and_mirror
from heatproof.training.fit import Losses

JOINT_SCHEDULE = replace(PAPER_SCHEDULE, epochs=45, optimiser="muon")
MAP_WEIGHT, PAINTING_WEIGHT, REGION_WEIGHT = 4.0, 2.0, 0.4
GRADIENT_WEIGHT = 20.0
SPARED_EVERY = 8
SMALLEST_BATCH = 16
"""Few queries in large batches would give too few steps to learn from the maps."""


class Trust:
    """How far to learn from the served maps: as far as those that were spared from training can be predicted.

    Maps that cannot be, such as noise, would only mislead the copy, and an adversary is free to ignore them.
    """

    FIRST_SKILL, NO_SKILL, FULL_SKILL, RATE = 0.25, 0.05, 0.18, 0.03

    def __init__(self, device: torch.device, leniency: float = 1) -> None:
        """`leniency` multiplies the skill, for maps so fine that even a good copy predicts little of them."""
        self._skill, self._leniency = torch.full((), self.FIRST_SKILL, device=device), leniency

    @torch.no_grad()
    def weigh(self, own: Tensor, served: Tensor, spared: Tensor) -> Tensor:
        """A weight for each image, after taking this batch into account."""
        excess = pcc(own, served) - pcc(own, served.roll(1, 0))  # any two maps share a taste for the centre
        self._skill.lerp_(self._leniency * (excess * spared).sum() / spared.sum().clamp_min(1), self.RATE)
        return ((self._skill - self.NO_SKILL) / (self.FULL_SKILL - self.NO_SKILL)).clamp(0, 1) * ~spared


def comparable(slope: Tensor, served: Tensor) -> tuple[Tensor, Tensor]:
    """An input gradient and a served one, with their channels stacked into one map, or summed if they differ."""
    if slope.shape[1] != served.shape[1]:
        return slope.sum(1), served.sum(1)
    return slope.flatten(1, 2), served.flatten(1, 2)


def joint(transfer: TransferSet, trainer: Trainer) -> Substitute:
    """Learn the answers and the maps together, with each map moved along with its augmented image.

    The class activation map must correlate with the served one, and must name the class wherever that is hot.
    A second head paints the served map too, for maps that are unlike a class activation map. A signed map is
    also matched by the copy's own input gradient, after Milli et al. 2019.
    """
    network, painter = (
        Substitute(deep_encoder(transfer.images), DEEP_WIDTH, trainer.classes),
        nn.Conv2d(DEEP_WIDTH, 1, 1),
    )
    channels, mirror = transfer.images.shape[1], may_mirror(transfer.images)
    trust_in_map, trust_in_painting = Trust(trainer.device), Trust(trainer.device)
    signed, trust_in_gradient = transfer.signed, Trust(trainer.device, leniency=5)

    def losses(batch: TransferSet, rows: Tensor) -> Losses:
        stacks = batch.images if batch.maps is None else torch.cat([batch.images, batch.maps[:, None]], dim=1)
        stacks = torch.cat([stacks, batch.attributions], 1) if signed and batch.attributions is not None else stacks
        moved = shift_and_mirror(stacks, mirror, reach=0.1)
        images = moved[:, :channels].requires_grad_(signed)
        features = network.encode(images)
        dense = network.project(features)
        terms = {"answer": answer_loss(dense.mean((2, 3)), batch, smoothing=0.1)}
        # Without maps every place counts alike, so that the control has all but the maps' content.
        heat = torch.ones_like(dense[:, 0])
        if batch.maps is not None:
            served = F.adaptive_avg_pool2d(moved[:, channels], (dense.shape[2], dense.shape[3]))
            own, painting, spared = of_class(dense, batch.labels), painter(features)[:, 0], rows % SPARED_EVERY == 0
            trust = trust_in_map.weigh(own, served, spared)
            heat = heat.lerp(served / served.mean().clamp_min(1e-6), trust[:, None, None])
            terms["map"] = MAP_WEIGHT * (trust * (1 - pcc(own, served))).mean()
            trust = trust_in_painting.weigh(painting, served, spared) + 0.05 * ~spared  # it can always earn trust back
            terms["painting"] = PAINTING_WEIGHT * (trust * (1 - pcc(painting, served))).mean()
            if signed:
                slope = class_gradient(dense.mean((2, 3)), batch.labels, images, differentiable=True)
                # Strided layers stamp a chequerboard on a gradient, which says nothing and which any shift upsets.
                own, served = comparable(*(F.avg_pool2d(each, 2, 1) for each in (slope, moved[:, channels + 1 :])))
                trust = trust_in_gradient.weigh(own, served, spared) + 0.05 * ~spared
                terms["gradient"] = GRADIENT_WEIGHT * (trust * (1 - pcc(own, served))).mean()
        surprise = -of_class(dense.log_softmax(1), batch.labels)
        return terms | {"region": REGION_WEIGHT * (surprise * heat).sum() / heat.sum().clamp_min(1e-6)}

    batch_size = min(JOINT_SCHEDULE.batch_size, max(SMALLEST_BATCH, len(transfer.images) // 8))
    schedule = replace(JOINT_SCHEDULE, batch_size=batch_size)
    trainer.fit(nn.ModuleList([network, painter]), transfer, losses, schedule, trainer.epochs)
    return network
