"""`heatproof.train`."""

import os
import time
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.data.preprocessing import Preprocessing
from heatproof.data.sources import open_data
from heatproof.errors import InputError
from heatproof.models.architectures import is_built_in
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Model, first_images, prepare
from heatproof.models.loading import CHECKPOINT_SUFFIXES, adjusted, load
from heatproof.models.zoo import HUBS, build
from heatproof.results.record import Record
from heatproof.results.train import TrainResults
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.subject import LoadSettings
from heatproof.settings.train import TrainSettings
from heatproof.speedups.copies import trainable_copy
from heatproof.training.augment import SHIFT, may_mirror, shift_and_mirror
from heatproof.training.classifiers import Trained, Trainer, within_memory
from heatproof.training.evaluate import accuracy
from heatproof.training.fit import Losses
from heatproof.training.schedule import Schedule

SCHEDULES = {
    "auto": (Schedule(epochs=15, lr=0.003, weight_decay=0.05), 0.05),
    "paper": (Schedule(200, 0.1, 128, "sgd", 1e-4, drops=(0.5, 0.75), keep_best=True), 0.2),
}
"""A schedule, and the share of the images held out for validation. `paper` is appendix C.1."""


def train(model: Model, images: Any, labels: Any = None, **options: Any) -> Classifier:
    """A new classifier, trained from an architecture's name or onward from a model. See `run_training`."""
    return run_training(model, images, labels, **options).model


def run_training(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    workdir: str | os.PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Trained[TrainResults]:
    """With `workdir`, a killed run resumes from there. `options` are `TrainSettings` and `heatproof.load`'s."""
    overrides = {name: options.pop(name) for name in LoadSettings.model_fields & options.keys()}
    started, settings = time.perf_counter(), TrainSettings.of(options)
    (schedule, held_out), seed = SCHEDULES[settings.recipe], settings.seed
    with isolated(seed):
        data = open_data(images, labels, "train").sample(settings.limit, seed)
        if data.labels is None or len(data) < 3:
            raise InputError("Training needs at least three labelled images: class folders, a CSV list, or labels.")
        inputs = prepare(_starting_point(model, data, **overrides), data, device=settings.device)
        validation, data = inputs.data.split(max(1, round(len(data) * held_out)), seed)
        learner = trainable_copy(inputs.model, inputs.probe, closed_form=False, order=1)
        schedule = within_memory(schedule, inputs).overridden(settings.epochs, settings.lr, settings.batch_size)
        mirror = may_mirror(inputs.probe) if settings.mirror is None else settings.mirror

        def losses(pixels: Tensor, targets: Tensor, _: Tensor) -> Losses:
            with learner.learning():
                return {"cross_entropy": F.cross_entropy(learner(shift_and_mirror(pixels, mirror, SHIFT)), targets)}

        trainer = Trainer(replace(inputs, data=data), learner, validation, settings, workdir, progress)
        log, result = trainer.fit(losses, schedule), trainer.model()
        score = accuracy(result, validation, result.device)
    verdict = {"headline": f"The model reaches {score:.1%} on {len(validation):,} images held out from its training."}
    used = inputs.describe() | {"recipe": settings.recipe, "seed": seed, "mirror": mirror} | asdict(schedule)
    results = {"kind": "train", "settings": used, "validation": {"accuracy": score}, "verdict": verdict}
    run = machine_facts(result.device) | {"seconds": time.perf_counter() - started, "time_spent": log.seconds}
    return Trained(result, Record(TrainResults.model_validate(results | {"epochs": log.epochs, "run": run})))


def _starting_point(model: Model, data: ImageSet, **overrides: Any) -> Model:
    """An architecture's name gives fresh weights, shaped and normalised for this data."""
    if isinstance(model, nn.Module) or os.fspath(model).endswith(CHECKPOINT_SUFFIXES) or model == "example":
        return load(model, **overrides)
    name = os.fspath(model)
    assert data.labels is not None
    if not is_built_in(name) and name.partition(":")[0] not in HUBS:
        return adjusted(build({"name": name}, pretrained=False), **overrides)
    size = overrides.get("size") or data.preprocessing.size
    sample = replace(data, preprocessing=replace(data.preprocessing, size=size)).sample(512, 0)
    channels, height, width = first_images(sample).shape[1:]
    count = len(overrides.get("classes") or data.classes or range(int(data.labels.max()) + 1))
    fresh = build({"name": name, "classes": max(2, count), "channels": channels}, pretrained=False)
    fresh.classes = data.classes
    if is_built_in(name):
        moments = torch.cat([torch.stack([x.mean((2, 3)), x.square().mean((2, 3))], 1) for _, x in sample.batches(16)])
        mean, square = moments.mean(0)
        std = (square - mean**2).clamp_min(1e-4).sqrt()
        fresh = adjusted(fresh, mean=mean, std=std, preprocessing=Preprocessing((height, width), channels=channels))
    return adjusted(fresh, **overrides)
