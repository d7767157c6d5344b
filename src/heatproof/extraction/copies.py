"""What every kind of copy takes and gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.networks import Substitute, of_class
from heatproof.extraction.trainer import Trainer
from heatproof.training.augment import may_mirror

HELD_OUT_EVERY, GALLERY_IMAGES = 8, 8


@dataclass(frozen=True)
class Fitted:
    predictions: Tensor
    """For the test set."""
    maps: Tensor
    """For its first images."""
    held_out: Tensor
    """For each query, whether the copy got it right without having learnt it. NaN where that is not known."""
    own_maps: Tensor
    """For each query, the copy's class activation map of the answered class."""


@dataclass(frozen=True)
class Copy:
    name: str
    fit: Callable[[TransferSet, Trainer], Fitted]
    key: str | None = None
    """What its stored results depend on, beside its data. A copy that is solved for, not trained, is not stored."""
    challenger: bool = False
    """It costs so much that it gets one trial, at the full budget, and more only if it wins that."""

    @property
    def trained(self) -> bool:
        return self.key is not None


def held_out_rows(transfer: TransferSet, wanted: bool = True) -> Tensor:
    return (torch.arange(len(transfer.labels)) % HELD_OUT_EVERY == HELD_OUT_EVERY - 1) & wanted


def evaluated(on_test: Iterable[Tensor], on_queries: Iterable[Tensor], labels: Tensor, held_out: Tensor) -> Fitted:
    """From batches of N×classes×h×w class activation maps, whose means are the logits."""
    predictions, maps, right, own_maps = [], [], list[Tensor](), []
    for dense in on_test:
        predictions.append(dense.mean((2, 3)).argmax(1))
        maps.append(of_class(dense, predictions[-1]))
    for dense in on_queries:
        answered = labels[sum(map(len, right)) :][: len(dense)].to(dense.device)
        right.append(dense.mean((2, 3)).argmax(1) == answered)
        own_maps.append(of_class(dense, answered))
    known = torch.cat(right).cpu().float().where(held_out, torch.nan)
    return Fitted(
        torch.cat(predictions).cpu(), torch.cat(maps)[:GALLERY_IMAGES].cpu(), known, torch.cat(own_maps).cpu()
    )


def from_nothing(
    train: Callable[[TransferSet, Trainer], Substitute],
    test_images: Tensor,
    hold_out: bool,
    transfer: TransferSet,
    trainer: Trainer,
) -> Fitted:
    held_out = held_out_rows(transfer, hold_out)
    network = train(transfer.each(lambda part: part[~held_out]), trainer)

    @torch.no_grad()
    def dense(images: Tensor) -> Tensor:
        """Averaged with the mirrored image's, where that is allowed."""
        images = images.to(trainer.device)
        return network.dense(images) + (network.dense(images.flip(3)).flip(3) if may_mirror(images) else 0)

    return evaluated(
        map(dense, test_images.split(128)), map(dense, transfer.images.split(128)), transfer.labels, held_out
    )
