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
from heatproof.metrics.intervals import wilson
from heatproof.models.architectures import is_built_in
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Model, first_images, prepare
from heatproof.models.loading import CHECKPOINT_SUFFIXES, adjusted, architecture_for, load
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
from heatproof.training.classifiers import (
    Trained,
    Trainer,
    for_fine_tuning,
    keeps_batch_norm,
    prepare_training,
    within_memory,
)
from heatproof.training.evaluate import accuracy
from heatproof.training.fit import Losses
from heatproof.training.pretrained import fit_head
from heatproof.training.schedule import Schedule

SCHEDULES = {
    "auto": (Schedule(epochs=15, lr=0.003, weight_decay=0.05), 0.05),
    "paper": (Schedule(200, 0.1, 128, "sgd", 1e-4, drops=(0.5, 0.75), keep_best=True), 0.2),
}
"""A schedule, and the share of the images held out for validation. `paper` is appendix C.1."""
FINE_TUNING = Schedule(epochs=4, lr=0.002, batch_size=16, optimiser="relative", weight_decay=0, clip=1.0)
UNFITTED_HEAD_RATE = 3e-4
"""For a pretrained network whose head is not one linear layer, and so must be learnt along with the rest."""
STARTS = {
    "fresh": "It started from fresh weights.",
    "pretrained": "It started from pretrained weights, with a new head.",
    "given": "It went on from the model's own weights.",
}


def train(model: Model, images: Any, labels: Any = None, **options: Any) -> Classifier:
    """A new classifier, trained from an architecture's name or onward from a model. See `run_training`."""
    return run_training(model, images, labels, **options).model


def run_training(
    model: Model,
    images: Any,
    labels: Any = None,
    *,
    test_data: Any = None,
    workdir: str | os.PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Trained[TrainResults]:
    """With `workdir`, a killed run resumes from there. `options` are `TrainSettings` and `heatproof.load`'s.

    `test_data` is only scored, and has no say in the training.
    """
    overrides = {name: options.pop(name) for name in LoadSettings.model_fields & options.keys()}
    started, settings = time.perf_counter(), TrainSettings.of(options)
    (schedule, held_out), seed = SCHEDULES[settings.recipe], settings.seed
    with isolated(seed):
        data = open_data(images, labels, "train", window=settings.window).sample(settings.limit, seed)
        if data.labels is None or len(data) < 3:
            raise InputError("Training needs at least three labelled images: class folders, a CSV list, or labels.")
        start = _start(model, settings)
        given = prepare_training(_starting_model(model, start, data, **overrides), data, None, settings)
        validation, data = given.data.split(max(1, round(len(data) * held_out)), seed)
        inputs, learner = (
            replace(given, data=data),
            trainable_copy(given.model, given.probe, closed_form=False, order=1),
        )
        schedule = within_memory(schedule, inputs)
        if start == "pretrained":
            progress("fitting the new head", 0)
            headed = given.model.clone()
            if fit_head(headed, data, seed):
                learner.module.load_state_dict(headed.module.state_dict())
                schedule = for_fine_tuning(FINE_TUNING, inputs, settings.batch_size)
            else:
                schedule = replace(schedule, lr=UNFITTED_HEAD_RATE, batch_size=min(schedule.batch_size, 32))
        schedule = schedule.overridden(settings.epochs, settings.lr, settings.batch_size)
        adapting = start != "pretrained" or not keeps_batch_norm(schedule, inputs)
        mirror = may_mirror(inputs.probe) if settings.mirror is None else settings.mirror

        def losses(pixels: Tensor, targets: Tensor, _: Tensor) -> Losses:
            with learner.learning(adapting):
                return {"cross_entropy": F.cross_entropy(learner(shift_and_mirror(pixels, mirror, SHIFT)), targets)}

        trainer = Trainer(inputs, learner, validation, settings, workdir, progress)
        log, result = trainer.fit(losses, schedule), trainer.model()
        score = accuracy(result, validation, result.device)
        test, unscored = ({}, "") if test_data is None else _test(result, test_data, settings)
    shown, count = (test["accuracy"], test["images"]) if test else (score, len(validation))
    headline = f"The model reaches {shown:.1%} on {count:,} images held out from its training."
    low, high = wilson(shown, count)
    happened = f"The 95% interval is {low:.0%} to {high:.0%}. {STARTS[start]} {unscored}".strip()
    verdict = {"headline": headline, "happened": happened}
    used = (
        given.describe()
        | {"weights": result.fingerprint()[:12], "starting_weights": given.model.fingerprint()[:12]}
        | {"start": start, "recipe": settings.recipe, "seed": seed, "mirror": mirror}
        | asdict(schedule)
    )
    results = {"kind": "train", "settings": used, "validation": {"accuracy": score}, "verdict": verdict}
    results |= {"test": test} if test else {}
    run = machine_facts(result.device) | {"seconds": time.perf_counter() - started, "time_spent": log.seconds}
    return Trained(result, Record(TrainResults.model_validate(results | {"epochs": log.epochs, "run": run})))


def _test(model: Classifier, source: Any, settings: TrainSettings) -> tuple[dict[str, Any], str]:
    """The figures, or else why there are none: a fault in these images must not cost the trained model."""
    try:
        options = settings.model_dump(include={"limit", "seed", "window"})
        data = prepare(model, source, read_ahead=False, **options).data
        if data.labels is None:
            return {}, "The test images have no labels, so they were not scored."
        return {"accuracy": accuracy(model, data, model.device), "images": len(data)}, ""
    except InputError as error:
        return {}, f"The test images were not scored. {error}"


def _start(model: Model, settings: TrainSettings) -> str:
    """One of `STARTS`. The paper's recipe is one for fresh weights: its rate would wipe out any others."""
    name = "" if isinstance(model, nn.Module) or os.fspath(model).endswith(CHECKPOINT_SUFFIXES) else os.fspath(model)
    if name.partition(":")[0] in HUBS:
        return "fresh" if settings.from_scratch or settings.recipe == "paper" else "pretrained"
    if settings.from_scratch and not is_built_in(name):
        raise InputError("--from-scratch needs an architecture's name, as resnet20 or timm:NAME, and no --weights.")
    return "fresh" if is_built_in(name) else "given"


def _starting_model(model: Model, start: str, data: ImageSet, **overrides: Any) -> Model:
    """An architecture's name gives a model that is shaped for this data."""
    if start == "given" or isinstance(model, nn.Module):
        return load(model, **overrides)
    name = os.fspath(model)
    assert data.labels is not None
    size = overrides.get("size") or data.preprocessing.size
    sample = replace(data, preprocessing=replace(data.preprocessing, size=size)).sample(512, 0)
    channels, height, width = first_images(sample).shape[1:]
    count = len(overrides.get("classes") or data.classes or range(int(data.labels.max()) + 1))
    architecture = architecture_for(name, overrides.get("size")) | {"classes": max(2, count), "channels": channels}
    built = build(architecture, pretrained=start == "pretrained")
    built.classes = data.classes
    if is_built_in(name):
        moments = torch.cat([torch.stack([x.mean((2, 3)), x.square().mean((2, 3))], 1) for _, x in sample.batches(16)])
        mean, square = moments.mean(0)
        std = (square - mean**2).clamp_min(1e-4).sqrt()
        built = adjusted(built, mean=mean, std=std, preprocessing=Preprocessing((height, width), channels=channels))
    return adjusted(built, **overrides)
