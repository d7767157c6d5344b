"""The backbone's last stage, fine-tuned from the probe. The stages before it stay frozen, and are not run again."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.copies import Fitted, evaluated, held_out_rows
from heatproof.extraction.joint import SPARED_EVERY, Trust
from heatproof.extraction.networks import of_class
from heatproof.extraction.probe import Probe, with_intercept
from heatproof.extraction.trainer import Trainer, answer_loss
from heatproof.metrics.maps import pcc
from heatproof.training.fit import Losses, fit
from heatproof.training.schedule import Schedule

SCHEDULE = Schedule(epochs=3, lr=0.001, batch_size=32)
SHARPNESS, MAP_WEIGHT = 8.0, 1.0
"""The probe's outputs are shares, and `SHARPNESS` makes logits of them."""


def fine_tuned(probe: Probe, transfer: TransferSet, trainer: Trainer) -> Fitted:
    features, device, held_out = probe.features, trainer.device, held_out_rows(transfer)
    assert features.stage is not None and transfer.rows is not None
    learnt = transfer.each(lambda part: part[~held_out])
    stage = copy.deepcopy(features.stage).requires_grad_().eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = nn.Parameter(probe.solve(learnt, trainer.classes).weights.to(device))
    trust, rows = Trust(device), transfer.rows[~held_out]
    on_device = learnt.each(lambda part: part.to(device))

    def dense(inputs: Tensor) -> Tensor:
        cells = features.as_cells(features.layer.as_grid(stage(inputs.to(device))))
        return SHARPNESS * (with_intercept(cells) @ head).movedim(3, 1)

    def losses(inputs: Tensor, numbers: Tensor, _: Tensor) -> Losses:
        batch, found = on_device.each(lambda part: part[numbers]), dense(inputs)
        terms = {"answer": answer_loss(found.mean((2, 3)), batch, smoothing=0.1)}
        if batch.maps is not None:
            own, served = of_class(found, batch.labels), F.adaptive_avg_pool2d(batch.maps, features.layer.grid)
            weights = trust.weigh(own, served, numbers % SPARED_EVERY == 0)
            terms["map"] = MAP_WEIGHT * (weights * (1 - pcc(own, served))).mean()
        return terms

    fit(
        nn.ModuleList([stage, nn.ParameterList([head])]),
        len(rows),
        losses,
        SCHEDULE.overridden(trainer.epochs),
        fetch=lambda numbers: (features.stage_inputs[rows[numbers]], numbers),
        repeatable=False,
        seed=trainer.seed,
    )
    with torch.no_grad():
        on_test, on_queries = (
            (dense(features.stage_inputs[part]) for part in each.split(32))
            for each in (features.test_rows, transfer.rows)
        )
        return evaluated(on_test, on_queries, transfer.labels, held_out)
