"""Doing one job. Both executors call `run_job`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from heatproof.auditing.audit import audit
from heatproof.data.imageset import ImageSet
from heatproof.data.sources import open_data
from heatproof.extraction.leak import leak
from heatproof.hardening.harden import fine_tune
from heatproof.models.classifier import Classifier
from heatproof.models.loading import load
from heatproof.models.saving import save
from heatproof.results.record import Record
from heatproof.runs.folder import write_data
from heatproof.runs.reading import open_run
from heatproof.runtime.devices import pick_device
from heatproof.settings.leak import DEFAULT_QUERIES
from heatproof.settings.study import Options
from heatproof.settings.subject import LoadSettings
from heatproof.studies import searches
from heatproof.studies.jobs import Job
from heatproof.studies.store import JobStore
from heatproof.training.classifiers import Trained
from heatproof.training.train import run_training

MODEL_FILE = "model.safetensors"


def run_job(job: Job, store: JobStore, device: str, threads: int) -> None:
    torch.set_num_threads(threads)

    def compute(folder: Path, workdir: Path) -> None:
        result = KINDS[job.kind](JobInputs(job, store, pick_device(device), workdir))
        if isinstance(result, Trained):
            save(result.model, folder / MODEL_FILE)
        write_data(result.record if isinstance(result, Trained) else result, folder)

    store.ensure(job.key, compute)


@dataclass(frozen=True)
class JobInputs:
    job: Job
    store: JobStore
    device: torch.device
    workdir: Path

    def model(self, role: str = "model") -> Classifier:
        spec, maker = self.job.model, self.job.needs.get(role)
        if maker is None:
            return load(spec.model, spec.weights, **spec.given(LoadSettings)).to(self.device)
        # The study names the architecture, so a worker need not trust the file to.
        return load(spec.model, self.store.folder(maker.key) / MODEL_FILE).to(self.device)

    def data(self, split: str) -> ImageSet:
        return open_data(self.job.data(split), split=split, window=self.job.model.window)

    def validation_and_training(self) -> tuple[ImageSet, ImageSet]:
        """A fifth of the training data, on which no job of the study trains."""
        data = self.data("train")
        return data.split(max(1, len(data) // 5), self.job.seed)

    @property
    def options(self) -> Options:
        search = self.job.needs.get("search")
        chosen = dict(open_run(self.store.folder(search.key)).results)["chosen"] if search else {}
        return self.job.options | {"seed": self.job.seed} | chosen


def _train(inputs: JobInputs) -> Trained:
    spec = inputs.job.model
    start = load(spec.model, spec.weights) if spec.weights else spec.model
    # The `paper` recipe holds out the same fifth by itself.
    data = inputs.data("train") if spec.train == "paper" else inputs.validation_and_training()[1]
    options = {name.removeprefix("train_"): value for name, value in spec.given().items() if name.startswith("train_")}
    options |= {"recipe": spec.train, **inputs.options, **spec.given(LoadSettings)}
    return run_training(start, data, device=inputs.device, workdir=inputs.workdir, **options)


def _harden(inputs: JobInputs) -> Trained:
    return fine_tune(inputs.model(), inputs.validation_and_training()[1], workdir=inputs.workdir, **inputs.options)


def _audit(inputs: JobInputs) -> Record:
    model, reference = inputs.model(), inputs.model("reference")
    return audit(model, inputs.data("test"), reference=reference, workdir=inputs.workdir, **inputs.options)


def _search_attack(inputs: JobInputs) -> Record:
    return Record(searches.search_attack(inputs.model(), inputs.validation_and_training()[0], **inputs.options))


def _search_defense(inputs: JobInputs) -> Record:
    (validation, training), options = inputs.validation_and_training(), inputs.options
    validation = validation.sample(options.pop("audit_images"), inputs.job.seed)
    return Record(searches.search_defense(inputs.model(), training, validation, **options))


def _leak(inputs: JobInputs) -> Record:
    options, seed = inputs.job.settings | inputs.options, inputs.job.seed
    adversary, count, shares = options["adversary"], options.pop("images"), options.pop("budget_shares")
    test = inputs.data("test").sample(count, seed)
    if adversary == "disjoint":
        images, evaluation, available = test, None, len(test) - len(test) // 5
    else:
        images, evaluation = inputs.validation_and_training()[1].sample(count, seed), test
        available = len(images)
    wanted = available if adversary == "equal" else options["queries"] or min(available, DEFAULT_QUERIES)
    queries = wanted * (options["map_queries"] if options["build_maps"] else 1)
    options |= {
        "queries": queries,
        "seeds": options.pop("repeats"),
        "budgets": [max(1, int(queries * s)) for s in shares],
    }
    return leak(inputs.model(), images, evaluation=evaluation, answers=inputs.workdir, **options)


KINDS: dict[str, Callable[[JobInputs], Record | Trained]] = {
    "train": _train,
    "search-defense": _search_defense,
    "harden": _harden,
    "search-attack": _search_attack,
    "audit": _audit,
    "leak": _leak,
}
