"""What `train` and `harden` share: the training loop around a user's classifier and images."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

import torch
from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError
from heatproof.models.batching import fitting_batch_size
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.models.loading import adjusted
from heatproof.models.saving import save
from heatproof.results.record import R, Record
from heatproof.runtime.devices import send
from heatproof.runtime.progress import Progress
from heatproof.settings.train import FitSettings
from heatproof.training.evaluate import accuracy
from heatproof.training.fit import Checkpoint, Diverged, Log, Losses, fit
from heatproof.training.schedule import Schedule

STAGE_SEEDS = 1_000_003
SCARCE_IMAGES, LARGEST_BATCH, BATCH_NORM_BATCH = 6400, 128, 64


def prepare_training(model: Model, images: Any, labels: Any, settings: FitSettings) -> Inputs:
    options = settings.model_dump(include={"device", "limit", "seed", "window"})
    inputs = prepare(model, images, labels, split="train", multi_label=True, **options)
    if inputs.multi_label:
        raise InputError("The model or the data is multi-label, and heatproof trains only with one class an image.")
    return inputs


@dataclass(frozen=True)
class Trained(Generic[R]):
    model: Classifier
    record: Record[R]


@dataclass(frozen=True)
class Trainer:
    """Trains `learner`, a private copy of the model in `inputs`, on the images in `inputs`."""

    inputs: Inputs
    learner: Classifier
    validation: ImageSet
    settings: FitSettings
    workdir: str | os.PathLike | None
    progress: Progress
    stage: int = 0
    """Each stage of a run has a checkpoint and a seed of its own."""

    def fit(self, losses: Callable[..., Losses], schedule: Schedule, **options: Any) -> Log:
        """`options` go to `fit`."""
        learner, data, checkpoint = self.learner, self.inputs.data, None
        if self.workdir:
            images = data.fingerprint(), self.validation.fingerprint()
            key = repr((self.settings.key(), self.inputs.model.fingerprint(), images, schedule))
            checkpoint = Checkpoint(Path(self.workdir, f"checkpoint{self.stage or ''}.pt"), key)
        try:
            return fit(
                learner.module,
                len(data),
                losses,
                schedule,
                fetch=_fetcher(data, learner.device),
                seed=self.settings.seed + STAGE_SEEDS * self.stage,
                validate=lambda: accuracy(learner, self.validation, learner.device),
                checkpoint=checkpoint,
                progress=self.progress,
                **options,
            )
        except torch.OutOfMemoryError as error:
            raise InputError(f"Batches of {schedule.batch_size} do not fit the GPU. Lower --batch-size.") from error
        except Diverged as error:
            if not checkpoint:
                raise
            save(self.model(), kept := checkpoint.path.with_name("last-good.safetensors"))
            for path in kept.parent.glob("checkpoint*.pt"):  # resuming would only diverge again
                path.unlink()
            raise Diverged(f"{error} The last good weights are in {kept}.") from error

    def model(self) -> Classifier:
        """The learner's weights in a plain copy of the user's module."""
        result = self.inputs.model.clone().eval()
        if self.learner.softplus != result.softplus:
            result = adjusted(result, softplus=self.learner.softplus).eval()
        result.module.load_state_dict(self.learner.module.state_dict())
        result.classes = self.inputs.data.classes
        return result


def _fetcher(data: ImageSet, device: torch.device) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Rows to images and labels. Arrays stay on a GPU that has room; a Dataset may augment, so it is read anew."""
    labels = data.labels
    assert labels is not None
    room = torch.cuda.get_device_properties(device).total_memory // 8 if device.type == "cuda" else 0
    if not data.steady or len(data) * data.read(slice(1)).nbytes > room:
        return lambda rows: (data.read(rows), labels[rows])
    images = torch.cat([part for _, part in data.batches(1024, device)])
    return lambda rows: (images[send(rows, device)], labels[rows])


def for_fine_tuning(schedule: Schedule, inputs: Inputs, batch_size: int | None) -> Schedule:
    """More images get larger batches, and the rate follows the square root of the batch."""
    wanted = min(LARGEST_BATCH, max(schedule.batch_size, len(inputs.data) // 100))
    batch = batch_size or within_memory(replace(schedule, batch_size=wanted), inputs).batch_size
    return replace(schedule, batch_size=batch, lr=schedule.lr * math.sqrt(min(batch, wanted) / schedule.batch_size))


def is_scarce(data: ImageSet) -> bool:
    return len(data) < SCARCE_IMAGES


def keeps_batch_norm(schedule: Schedule, inputs: Inputs) -> bool:
    """Few images or small batches would replace a trained network's statistics with worse ones."""
    return is_scarce(inputs.data) or schedule.batch_size < BATCH_NORM_BATCH


def within_memory(schedule: Schedule, inputs: Inputs) -> Schedule:
    """Large images get smaller batches. A batch may leave the caches, which an attack's should not."""
    fitting = 8 * fitting_batch_size(inputs.model, inputs.probe, inputs.model)
    return replace(schedule, batch_size=min(schedule.batch_size, max(2, fitting // (1 if fitting > 64 else 4))))
