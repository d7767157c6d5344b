"""How long jobs will roughly take: passes counted from their settings, times one measured pass."""

import time

import torch

from heatproof.attacks.recipes import get_attack
from heatproof.data.sources import STANDARD_SETS, open_data
from heatproof.defenses.table import get_defense
from heatproof.extraction.joint import JOINT_SCHEDULE
from heatproof.extraction.trainer import PAPER_SCHEDULE
from heatproof.models.classifier import Classifier
from heatproof.models.loading import load
from heatproof.models.zoo import build
from heatproof.runtime.devices import pick_device
from heatproof.runtime.randomness import seeded
from heatproof.runtime.state import isolated
from heatproof.settings.study import ModelTable
from heatproof.settings.subject import LoadSettings
from heatproof.speedups.copies import frozen_copy
from heatproof.studies.jobs import Job
from heatproof.training import train

OVERHEAD_SECONDS = 1
TRAINING_PASSES, AUTO_ROUNDS = 2.2, 2


def estimate_seconds(jobs: list[Job], device: str) -> list[float]:
    measured = {model: _measure(model, device) for model in {job.model for job in jobs}}
    rates = [measured[job.model] for job in jobs]
    return [OVERHEAD_SECONDS + _passes(job, int(count * 0.8)) * each for job, (count, each) in zip(jobs, rates)]


def _passes(job: Job, images: int) -> float:
    settings = job.settings
    if job.kind == "train":
        return images * TRAINING_PASSES * (job.model.train_epochs or train.SCHEDULES[str(job.model.train)][0].epochs)
    if job.kind == "leak":
        epochs = [
            settings["epochs"] or (JOINT_SCHEDULE if m == "joint" else PAPER_SCHEDULE).epochs
            for m in settings["methods"]
        ]
        trials = 2 * sum(epochs) + max(epochs) * settings["repeats"] * (3 + len(settings["serve"]))
        return min(settings["queries"] or 8000, settings["images"] or images) * trials
    rounds = AUTO_ROUNDS if settings["recipe"] == "auto" else 1
    if job.kind in ("audit", "search-attack"):
        repeats = len(settings.get("goals", ())) or settings["trials"]
        return (
            settings["limit"] * repeats * rounds * (settings["steps"] or get_attack(settings["recipe"]).default_steps)
        )
    defense = get_defense(settings["defense"])
    recipe = defense.paper(settings["goal"]) if settings["recipe"] == "paper" and defense.paper else defense.default
    per_image = (settings["attack_steps"] or recipe.attack_steps) + TRAINING_PASSES * (1 + defense.uses_clean_pass)
    epochs = (settings["epochs"] or recipe.schedule.epochs) * 1.5 ** ("trials" in settings) * settings.get("trials", 1)
    return min(settings["limit"] or images, images) * per_image * epochs


def model_and_probe(table: ModelTable, count: int | None = None) -> tuple[int, Classifier, torch.Tensor]:
    """The number of training images, the model, and noise in their shape. By default, that is a small batch."""
    name = table.data.partition(":")[0]
    if name in STANDARD_SETS:  # known, so that a dry run downloads nothing
        images, shape = (50_000, [3, 32, 32]) if name.startswith("cifar") else (60_000, [1, 28, 28])
    else:
        data = open_data(table.data, split="train", window=table.window)
        images, shape = len(data), list(data.read(slice(1)).shape[1:])
    if table.train and not table.weights and not table.model.endswith(".safetensors") and table.model != "example":
        model = build({"name": table.model, "channels": shape[0]}, False).eval()
    else:
        model = load(table.model, table.weights, **table.given(LoadSettings))
    height, width = table.size or model.preprocessing.size or shape[1:]
    channels = model.preprocessing.channels or max(len(model.mean), shape[0])
    count = count or max(2, 2**15 // (height * width))
    return images, model, torch.rand(count, channels, height, width, generator=seeded("probe"))


def _measure(table: ModelTable, device: str) -> tuple[int, float]:
    """The number of training images, and the seconds of one forward and backward pass over one of them."""
    with isolated():
        count, model, images = model_and_probe(table)
        images = images.to(pick_device(device))
        fast = frozen_copy(model.to(images.device), images)
        for _ in range(2):
            started = time.perf_counter()
            torch.autograd.grad(fast(images.requires_grad_()).sum(), images)[0].sum().item()
    return count, (time.perf_counter() - started) / len(images)
