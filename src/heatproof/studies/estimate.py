"""How long jobs will roughly take: passes counted from their settings, times one measured pass."""

import time

import torch

from heatproof.attacks.problem import RECIPES
from heatproof.data.sources import STANDARD_SETS, open_data
from heatproof.defenses.table import get_defense
from heatproof.extraction.joint import JOINT_SCHEDULE
from heatproof.extraction.teaching import PAPER_SCHEDULE
from heatproof.models.loading import load
from heatproof.models.zoo import build
from heatproof.runtime.devices import pick_device
from heatproof.runtime.state import isolated
from heatproof.speedups.copies import frozen_copy
from heatproof.studies.jobs import Job
from heatproof.studies.spec import Model
from heatproof.studies.work import overrides
from heatproof.training import train

OVERHEAD_SECONDS = 1
TRAINING_PASSES, AUTO_ROUNDS = 2.2, 2


def estimate_seconds(jobs: list[Job], device: str) -> list[float]:
    models = {job.labels["model"]: job.model for job in jobs}
    measured = {name: _measure(model, device) for name, model in models.items()}
    rates = [measured[job.labels["model"]] for job in jobs]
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
        return settings["limit"] * repeats * rounds * (settings["steps"] or RECIPES[settings["recipe"]])
    defense = get_defense(settings["defense"])
    recipe = defense.paper(settings["goal"]) if settings["recipe"] == "paper" and defense.paper else defense.default
    per_image = (settings["attack_steps"] or recipe.attack_steps) + TRAINING_PASSES * (1 + defense.uses_clean_pass)
    epochs = (settings["epochs"] or recipe.schedule.epochs) * 1.5 ** ("trials" in settings) * settings.get("trials", 1)
    return min(settings["limit"] or images, images) * per_image * epochs


def _measure(spec: Model, device: str) -> tuple[int, float]:
    """The number of training images, and the seconds of one forward and backward pass over one of them."""
    name = spec.data.partition(":")[0]
    if name in STANDARD_SETS:  # known, so that a dry run downloads nothing
        count, shape = (50_000, (3, 32, 32)) if name.startswith("cifar") else (60_000, (1, 28, 28))
    else:
        data = open_data(spec.data, split="train")
        count, shape = len(data), tuple(data.read(slice(1)).shape[1:])  # type: ignore[assignment]
    with isolated():
        fresh = spec.train and not spec.weights and not spec.model.endswith(".safetensors") and spec.model != "example"
        model = (
            build({"name": spec.model, "channels": shape[0]}, False)
            if fresh
            else load(spec.model, spec.weights, **overrides(spec))
        )
        size = spec.size or model.preprocessing.size or shape[1:]
        batch = max(2, 2**15 // (size[0] * size[1]))
        images = torch.rand(
            batch, model.preprocessing.channels or max(len(model.mean), shape[0]), *size, device=pick_device(device)
        )
        fast = frozen_copy(model.to(images.device), images)
        for _ in range(2):
            started = time.perf_counter()
            torch.autograd.grad(fast(images.requires_grad_()).sum(), images)[0].sum().item()
    return count, (time.perf_counter() - started) / batch
