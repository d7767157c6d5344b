"""Doing one job. Both executors call `run_job`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from heatproof.auditing.audit import audit
from heatproof.data.imageset import ImageSet
from heatproof.data.sources import open_data
from heatproof.extraction.images import DEFAULT_QUERIES
from heatproof.extraction.leak import leak
from heatproof.hardening.harden import fine_tune
from heatproof.models.classifier import Classifier
from heatproof.models.loading import load
from heatproof.models.saving import save
from heatproof.results.record import Record
from heatproof.runs.folder import write_data
from heatproof.runtime.devices import pick_device
from heatproof.studies import searches
from heatproof.studies.jobs import Job, data_source
from heatproof.studies.spec import Model
from heatproof.studies.store import JobStore
from heatproof.training.classifiers import Trained
from heatproof.training.train import run_training

MODEL_FILE = "model.safetensors"


def run_job(job: Job, store: JobStore, device: str, threads: int) -> None:
    torch.set_num_threads(threads)

    def compute(folder: Path, workdir: Path) -> None:
        result = KINDS[job.kind](Task(job, store, pick_device(device), workdir))
        if isinstance(result, Trained):
            save(result.model, folder / MODEL_FILE)
        write_data(result.record if isinstance(result, Trained) else result, folder)

    store.ensure(job.key, compute)


def overrides(model: Model) -> dict[str, Any]:
    return model.model_dump(include={"mean", "std", "layer", "classes", "size"})


@dataclass(frozen=True)
class Task:
    job: Job
    store: JobStore
    device: torch.device
    workdir: Path

    def model(self, role: str = "model") -> Classifier:
        spec, maker = self.job.model, self.job.needs.get(role)
        if maker is None:
            return load(spec.model, spec.weights, **overrides(spec)).to(self.device)
        # The study names the architecture, so a worker need not trust the file to.
        return load(spec.model, self.store.folder(maker.key) / MODEL_FILE).to(self.device)

    def data(self, split: str) -> ImageSet:
        return open_data(data_source(self.job.model, split), split=split)

    def validation_and_training(self) -> tuple[ImageSet, ImageSet]:
        """A fifth of the training data, on which no job of the study trains."""
        data = self.data("train")
        return data.split(max(1, len(data) // 5), self.job.seed)

    @property
    def options(self) -> dict[str, Any]:
        search = self.job.needs.get("search")
        return (
            self.job.settings | {"seed": self.job.seed} | (self.store.results(search.key)["chosen"] if search else {})
        )


def _train(task: Task) -> Trained:
    spec = task.job.model
    start = load(spec.model, spec.weights) if spec.weights else spec.model
    # The `paper` recipe holds out the same fifth by itself.
    data = task.data("train") if spec.train == "paper" else task.validation_and_training()[1]
    options = {"recipe": spec.train, "epochs": spec.train_epochs, **task.options, **overrides(spec)}
    return run_training(start, data, device=task.device, workdir=task.workdir, **options)


def _harden(task: Task) -> Trained:
    return fine_tune(task.model(), task.validation_and_training()[1], workdir=task.workdir, **task.options)


def _audit(task: Task) -> Record:
    return audit(task.model(), task.data("test"), reference=task.model("reference"), **task.options)


def _search_attack(task: Task) -> Record:
    found = searches.search_attack(task.model(), task.validation_and_training()[0], **task.options)
    return Record({"kind": "search"} | found)


def _search_defense(task: Task) -> Record:
    (validation, training), options = task.validation_and_training(), task.options
    validation = validation.sample(options.pop("audit_images"), task.job.seed)
    return Record({"kind": "search"} | searches.search_defense(task.model(), training, validation, **options))


def _leak(task: Task) -> Record:
    options, seed = task.options, task.job.seed
    adversary, count, shares = options.pop("adversary"), options.pop("images"), options.pop("budget_shares")
    test = task.data("test").sample(count, seed)
    if adversary == "disjoint":
        images, evaluation, available = test, None, len(test) - len(test) // 5
    else:
        images, evaluation = task.validation_and_training()[1].sample(count, seed), test
        available = len(images)
    wanted = available if adversary == "equal" else options["queries"] or min(available, DEFAULT_QUERIES)
    queries = wanted * (options["map_queries"] if options["build_maps"] else 1)
    options |= {"queries": queries, "seeds": options.pop("repeats"), "budgets": [int(queries * s) for s in shares]}
    return leak(task.model(), images, evaluation=evaluation, answers=task.workdir, **options)


KINDS: dict[str, Callable[[Task], Record | Trained]] = {
    "train": _train,
    "search-defense": _search_defense,
    "harden": _harden,
    "search-attack": _search_attack,
    "audit": _audit,
    "leak": _leak,
}
