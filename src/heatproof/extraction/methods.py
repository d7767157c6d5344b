"""Ways to train a substitute. None of them sees the victim, only what the oracle served."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.explainers.base import to_maps
from heatproof.explainers.gradients import input_gradient
from heatproof.extraction.adversary import Adversary, Lessons
from heatproof.extraction.joint import joint
from heatproof.extraction.networks import WIDTH, Autoencoder, Substitute, classifier_on, encoder, of_class
from heatproof.extraction.teaching import PAPER_SCHEDULE, Training, answer_loss
from heatproof.metrics.maps import mse
from heatproof.models.smoothing import SmoothReLUs
from heatproof.training.augment import may_mirror
from heatproof.training.fit import Losses

MILLI_MAP_WEIGHT = 5.0
PRADA_DOUBLINGS, PRADA_STEP = 3, 0.1


@dataclass(frozen=True)
class Method:
    name: str
    train: Callable[[Lessons, Training], Substitute]
    uses_maps: bool = True
    gather: Callable[[Adversary, Training], Lessons] = lambda adversary, _: adversary.buy(adversary.affordable)
    version: int = 1
    """Raise it when a change makes stored results stale."""


def baseline(lessons: Lessons, how: Training) -> Substitute:
    return _taught(classifier_on([encoder(lessons.images)], WIDTH, how.classes), lessons, how)


def single_encoder(lessons: Lessons, how: Training) -> Substitute:
    """SET: start from an encoder that has learnt to predict the maps."""
    return _taught(classifier_on([_map_encoder(lessons, how)], WIDTH, how.classes), lessons, how)


def double_encoder(lessons: Lessons, how: Training) -> Substitute:
    """DET: that encoder beside one that has learnt to reproduce the images."""
    branches = [_map_encoder(lessons, how), _pretrained_encoder(lessons, lambda some: some.images, how)]
    return _taught(classifier_on(branches, 2 * WIDTH, how.classes), lessons, how)


def logits_and_encoder(lessons: Lessons, how: Training) -> Substitute:
    """LET: that encoder beside the logits of a classifier that has learnt the labels."""
    first = baseline(lessons, replace(how, epochs=how.pretrain_epochs))
    branches = [_map_encoder(lessons, how), nn.Sequential(first.features, first.project, nn.AdaptiveAvgPool2d(1))]
    return _taught(classifier_on(branches, WIDTH + how.classes, how.classes), lessons, how)


def milli(lessons: Lessons, how: Training) -> Substitute:
    """After Milli et al. 2019: make the substitute's own explanation equal the served one."""
    network = classifier_on([encoder(lessons.images)], WIDTH, how.classes)

    def losses(batch: Lessons, _: Tensor) -> Losses:
        images, labels = batch.images, batch.labels
        if how.explainer == "gradient":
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

    how.fit(network, lessons, losses, PAPER_SCHEDULE, how.epochs)
    return network


def jacobian_queries(adversary: Adversary, how: Training) -> Lessons:
    """PRADA's attack: from a few real images, double the set by stepping along the substitute's gradient."""
    lessons = adversary.buy(max(2, adversary.affordable >> PRADA_DOUBLINGS))
    while (left := adversary.affordable - len(lessons.images)) > 0:
        network = baseline(lessons, replace(how, classes=max(how.classes, int(lessons.labels.max()) + 1)))
        batches = zip(lessons.images[:left].to(how.device).split(128), lessons.labels[:left].to(how.device).split(128))
        steps = [input_gradient(network, images, labels, False)[1].sign().cpu() for images, labels in batches]
        lessons = lessons.joined(
            adversary.ask_about_own((lessons.images[:left] + PRADA_STEP * torch.cat(steps)).clamp(0, 1))
        )
    return lessons


METHODS = {
    method.name: method
    for method in (
        Method("baseline", baseline, uses_maps=False),
        Method("prada", baseline, uses_maps=False, gather=jacobian_queries),
        Method("milli", milli),
        Method("set", single_encoder),
        Method("det", double_encoder),
        Method("let", logits_and_encoder),
        Method("joint", joint, version=2),
    )
}
PRETRAINED = ("set", "det", "let")


@torch.no_grad()
def examine(network: Substitute, images: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Predictions and their maps, averaged with the mirrored image's where that is allowed."""
    predictions, maps = [], []
    for part in images.split(128):
        dense = network.dense(part.to(device))
        if may_mirror(part):
            dense = dense + network.dense(part.to(device).flip(3)).flip(3)
        predictions.append(dense.mean((2, 3)).argmax(1))
        maps.append(of_class(dense, predictions[-1]))
    return torch.cat(predictions).cpu(), to_maps(torch.cat(maps)[:8], tuple(images.shape[2:])).cpu()


def _taught(network: Substitute, lessons: Lessons, how: Training) -> Substitute:
    def losses(batch: Lessons, _: Tensor) -> Losses:
        return {"answer": answer_loss(network(batch.images), batch)}

    how.fit(network, lessons, losses, PAPER_SCHEDULE, how.epochs)
    return network


def _map_encoder(lessons: Lessons, how: Training) -> nn.Module:
    """The control without maps pretrains just as long, on the grey images."""
    return _pretrained_encoder(lessons, lambda x: (x.images.mean(1) if x.maps is None else x.maps)[:, None], how)


def _pretrained_encoder(lessons: Lessons, target: Callable[[Lessons], Tensor], how: Training) -> nn.Module:
    network = Autoencoder(lessons.images, target(lessons).shape[1])

    def losses(batch: Lessons, _: Tensor) -> Losses:
        return {"picture": F.mse_loss(network(batch.images), target(batch))}

    how.fit(network, lessons, losses, PAPER_SCHEDULE, how.pretrain_epochs)
    return network.encoder
