"""What the training of every substitute shares."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.extraction.adversary import TransferSet
from heatproof.training.fit import Losses, fit
from heatproof.training.schedule import Schedule

PAPER_SCHEDULE = Schedule(epochs=8, lr=0.004, batch_size=64, weight_decay=0.1)
FEWEST_STEPS, MOST_EPOCHS = 200, 30


@dataclass(frozen=True)
class Trainer:
    classes: int
    device: torch.device
    seed: int
    epochs: float | None
    pretrain_epochs: float
    explainer: str
    """Only `milli` may know it."""

    def fit(
        self,
        network: nn.Module,
        transfer: TransferSet,
        losses: Callable[[TransferSet, Tensor], Losses],
        schedule: Schedule,
        epochs: float | None,
    ) -> None:
        network.to(self.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        schedule = schedule.stretched(len(transfer.images), FEWEST_STEPS, MOST_EPOCHS).overridden(epochs=epochs)
        held = transfer.each(lambda part: part.to(self.device))

        def on_rows(rows: Tensor, _: Tensor) -> Losses:
            return losses(held.each(lambda part: part[rows]), rows)

        fit(network, len(held.images), on_rows, schedule, seed=self.seed)
        network.eval()


def answer_loss(logits: Tensor, transfer: TransferSet, smoothing: float = 0) -> Tensor:
    answers = transfer.labels if transfer.scores is None else transfer.scores
    return F.cross_entropy(logits, answers, label_smoothing=smoothing)
