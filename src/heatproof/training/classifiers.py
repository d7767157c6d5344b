"""What `train` and `harden` share: the training loop around a user's classifier and images."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError
from heatproof.models.batching import fitting_batch_size
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs
from heatproof.models.saving import save
from heatproof.results.record import Record
from heatproof.runtime.devices import send
from heatproof.runtime.progress import Progress
from heatproof.training.evaluate import accuracy
from heatproof.training.fit import Checkpoint, Diverged, Log, fit
from heatproof.training.schedule import Schedule


@dataclass(frozen=True)
class Trained:
    model: Classifier
    record: Record


def fit_classifier(
    inputs: Inputs,
    learner: Classifier,
    data: ImageSet,
    validation: ImageSet,
    losses: Any,
    schedule: Schedule,
    settings: dict[str, Any],
    workdir: str | os.PathLike | None,
    log: Log,
    progress: Progress,
    repeatable: bool = True,
) -> tuple[Classifier, Log]:
    """Train `learner`, and hand its weights back in a plain copy of the user's module."""
    key = repr(settings) + data.fingerprint() if workdir else ""
    checkpoint = Checkpoint(Path(workdir, "checkpoint.pt"), key) if workdir else None

    def plain() -> Classifier:
        result = inputs.model.clone().eval()
        result.module.load_state_dict(learner.module.state_dict())
        result.classes = inputs.data.classes
        return result

    try:
        fit(
            learner.module,
            len(data),
            losses,
            schedule,
            fetch=_fetcher(data, learner.device),
            repeatable=repeatable,
            seed=settings["seed"],
            validate=lambda: accuracy(learner, validation, learner.device),
            checkpoint=checkpoint,
            log=log,
            progress=progress,
        )
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"The GPU has too little free memory for batches of {schedule.batch_size}. Lower --batch-size."
        ) from error
    except Diverged as error:
        if not checkpoint:
            raise
        save(plain(), kept := checkpoint.path.with_name("last-good.safetensors"))
        checkpoint.path.unlink(missing_ok=True)  # resuming would only diverge again
        raise Diverged(f"{error} The last good weights are in {kept}.") from error
    return plain(), log


def _fetcher(data: ImageSet, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Rows to images and labels. Arrays stay on a GPU that has room; a Dataset may augment, so it is read anew."""
    labels = data.labels
    assert labels is not None
    room = torch.cuda.get_device_properties(device).total_memory // 8 if device.type == "cuda" else 0
    if not data.steady or len(data) * data.read(slice(1)).nbytes > room:
        return lambda rows: (data.read(rows), labels[rows])
    images = torch.cat([part for _, part in data.batches(1024, device)])
    return lambda rows: (images[send(rows, device)], labels[rows])


def within_memory(schedule: Schedule, inputs: Inputs) -> Schedule:
    """Large images get smaller batches. A batch may leave the caches, which an attack's should not."""
    fitting = 8 * fitting_batch_size(inputs.model, inputs.probe, inputs.model)
    return replace(schedule, batch_size=min(schedule.batch_size, max(2, fitting // (1 if fitting > 64 else 4))))
