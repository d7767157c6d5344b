"""Ways to train a substitute. None of them sees the victim, only what it served."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.explainers.base import to_maps
from heatproof.explainers.gradients import input_gradient
from heatproof.extraction.adversary import Adversary, TransferSet
from heatproof.extraction.joint import GRADIENT_WEIGHT, comparable, joint
from heatproof.extraction.networks import WIDTH, Autoencoder, Substitute, classifier_on, encoder, of_class
from heatproof.extraction.trainer import PAPER_SCHEDULE, Trainer, answer_loss
from heatproof.metrics.maps import mse, pcc
from heatproof.models.smoothing import SmoothReLUs
from heatproof.training.fit import Losses

MILLI_MAP_WEIGHT = 5.0
PRADA_DOUBLINGS, PRADA_STEP = 3, 0.1


@dataclass(frozen=True)
class ExtractionMethod:
    name: str
    train: Callable[[TransferSet, Trainer], Substitute]
    uses_maps: bool = True
    gather: Callable[[Adversary, Trainer], TransferSet] | None = None
    """Its own way to choose queries. Without one, it asks about the pool in order."""
    version: int = 1
    """Raise it when a change makes stored results stale."""


def baseline(transfer: TransferSet, trainer: Trainer) -> Substitute:
    return _fitted_to_answers(classifier_on([encoder(transfer.images)], WIDTH, trainer.classes), transfer, trainer)


def single_encoder(transfer: TransferSet, trainer: Trainer) -> Substitute:
    """SET: start from an encoder that has learnt to predict the maps."""
    return _fitted_to_answers(
        classifier_on([_map_encoder(transfer, trainer)], WIDTH, trainer.classes), transfer, trainer
    )


def double_encoder(transfer: TransferSet, trainer: Trainer) -> Substitute:
    """DET: that encoder beside one that has learnt to reproduce the images."""
    branches = [_map_encoder(transfer, trainer), _pretrained_encoder(transfer, lambda some: some.images, trainer)]
    return _fitted_to_answers(classifier_on(branches, 2 * WIDTH, trainer.classes), transfer, trainer)


def logits_and_encoder(transfer: TransferSet, trainer: Trainer) -> Substitute:
    """LET: that encoder beside the logits of a classifier that has learnt the labels."""
    first = baseline(transfer, replace(trainer, epochs=trainer.pretrain_epochs))
    branches = [_map_encoder(transfer, trainer), nn.Sequential(first.features, first.project, nn.AdaptiveAvgPool2d(1))]
    return _fitted_to_answers(classifier_on(branches, WIDTH + trainer.classes, trainer.classes), transfer, trainer)


def milli(transfer: TransferSet, trainer: Trainer) -> Substitute:
    """After Milli et al. 2019: make the substitute's own explanation equal the served one."""
    network = classifier_on([encoder(transfer.images)], WIDTH, trainer.classes)
    signed = transfer.signed

    def losses(batch: TransferSet, _: Tensor) -> Losses:
        images, labels = batch.images, batch.labels
        if signed and batch.attributions is not None:
            with SmoothReLUs(10):
                logits, slope = input_gradient(network, images, labels, True)
            likeness = pcc(*comparable(slope, batch.attributions))
            return {"answer": answer_loss(logits, batch), "map": GRADIENT_WEIGHT * (1 - likeness).mean()}
        if trainer.explainer == "gradient":
            with SmoothReLUs(10):
                logits, slope = input_gradient(network, images, labels, True)
            attributions = slope.abs().sum(1)
        else:
            dense = network.dense(images)
            logits, attributions = dense.mean((2, 3)), of_class(dense, labels).relu()
        terms = {"answer": answer_loss(logits, batch)}
        if batch.maps is not None:
            terms["map"] = MILLI_MAP_WEIGHT * mse(to_maps(attributions, batch.maps.shape[1:]), batch.maps).mean()
        return terms

    trainer.fit(network, transfer, losses, PAPER_SCHEDULE, trainer.epochs)
    return network


def jacobian_queries(adversary: Adversary, trainer: Trainer) -> TransferSet:
    """PRADA's attack: from a few real images, double the set by stepping along the substitute's gradient."""
    transfer = replace(adversary.buy(torch.arange(max(2, adversary.affordable >> PRADA_DOUBLINGS))), rows=None)
    while (left := adversary.affordable - len(transfer.images)) > 0:
        network = baseline(transfer, replace(trainer, classes=max(trainer.classes, int(transfer.labels.max()) + 1)))
        batches = zip(
            transfer.images[:left].to(trainer.device).split(128), transfer.labels[:left].to(trainer.device).split(128)
        )
        steps = [input_gradient(network, images, labels, False)[1].sign().cpu() for images, labels in batches]
        transfer = transfer.joined(
            adversary.ask_about_own((transfer.images[:left] + PRADA_STEP * torch.cat(steps)).clamp(0, 1))
        )
    return transfer


METHODS = {
    method.name: method
    for method in (
        ExtractionMethod("baseline", baseline, uses_maps=False),
        ExtractionMethod("prada", baseline, uses_maps=False, gather=jacobian_queries),
        ExtractionMethod("milli", milli),
        ExtractionMethod("set", single_encoder),
        ExtractionMethod("det", double_encoder),
        ExtractionMethod("let", logits_and_encoder),
        ExtractionMethod("joint", joint, version=4),
    )
}
PRETRAINED = ("set", "det", "let")


def _fitted_to_answers(network: Substitute, transfer: TransferSet, trainer: Trainer) -> Substitute:
    def losses(batch: TransferSet, _: Tensor) -> Losses:
        return {"answer": answer_loss(network(batch.images), batch)}

    trainer.fit(network, transfer, losses, PAPER_SCHEDULE, trainer.epochs)
    return network


def _map_encoder(transfer: TransferSet, trainer: Trainer) -> nn.Module:
    """The control without maps pretrains just as long, on the grey images."""
    return _pretrained_encoder(transfer, lambda x: (x.images.mean(1) if x.maps is None else x.maps)[:, None], trainer)


def _pretrained_encoder(transfer: TransferSet, target: Callable[[TransferSet], Tensor], trainer: Trainer) -> nn.Module:
    network = Autoencoder(transfer.images, target(transfer).shape[1])

    def losses(batch: TransferSet, _: Tensor) -> Losses:
        return {"picture": F.mse_loss(network(batch.images), target(batch))}

    trainer.fit(network, transfer, losses, PAPER_SCHEDULE, trainer.pretrain_epochs)
    return network.encoder
