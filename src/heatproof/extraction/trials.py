"""Which substitutes a leak run trains, and their training, unless the store has the result."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np

from heatproof.errors import InputError
from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.countermeasures import DEFAULT_SETTINGS
from heatproof.extraction.experiment import FEWEST_IMAGES, Experiment
from heatproof.extraction.methods import METHODS, PRETRAINED, ExtractionMethod, evaluate
from heatproof.extraction.trainer import Trainer
from heatproof.runtime.progress import Progress
from heatproof.runtime.state import isolated
from heatproof.systems.answers import Store

Arm = Literal["real", "shuffled", "none"]
ARMS: tuple[Arm, ...] = ("real", "shuffled", "none")


@dataclass(frozen=True)
class Trial:
    method: str
    queries: int
    seed: int
    maps: Arm = "real"
    setting: str | None = None
    """How the maps were treated before they were served."""
    pretrain_epochs: float | None = None


@dataclass(frozen=True)
class TrialResult:
    predictions: np.ndarray
    agrees: np.ndarray
    maps: np.ndarray
    queries: int


class Design:
    """The trials that an experiment needs. Making one asks the victim nothing."""

    def __init__(self, experiment: Experiment) -> None:
        settings = experiment.settings
        self.methods = list(dict.fromkeys(settings.methods))
        self.seeds = range(settings.seed, settings.seed + settings.seeds)
        self.queries, fewest = (count * settings.queries_per_image for count in (len(experiment.pool), FEWEST_IMAGES))
        if any(not fewest <= budget <= self.queries for budget in settings.budgets or ()):
            raise InputError(f"Every budget of the curve must lie between {fewest} and the {self.queries:,} queries.")
        smaller = (self.queries // 2, self.queries // 4) if settings.budgets is None else settings.budgets
        self.budgets = sorted({self.queries, *(budget for budget in smaller if budget >= fewest)})
        self.swept_epochs = settings.pretrain_epochs if len(settings.pretrain_epochs) > 1 else ()

        using = [name for name in METHODS if name in self.methods and METHODS[name].uses_maps]
        self.lead = using[-1] if using and (settings.serves_maps or settings.build_maps) else None
        """The method that the leak is measured with: the last in the table, so `joint` if it is there."""
        can_serve = self.lead and settings.serves_maps
        if settings.serve and not can_serve:
            raise InputError("Serving settings can be compared only with served maps and a method that uses them.")
        self.served = list(
            dict.fromkeys(DEFAULT_SETTINGS if settings.serve is None and can_serve else settings.serve or ())
        )
        self.serving_budget = self.budgets[0] if self.served else self.queries
        """Settings are compared at the smallest budget, where maps give most and training costs least."""
        for setting in self.served:
            experiment.adversary(0, setting)  # refuses a bad setting now

    def repeats(self, method: str, queries: int, maps: Arm = "real", setting: str | None = None) -> list[Trial]:
        repeated = method == (self.lead or self.methods[-1]) and queries in (self.queries, self.serving_budget)
        return [Trial(method, queries, seed, maps, setting) for seed in self.seeds[: None if repeated else 1]]

    def arms(self, method: str, queries: int) -> Sequence[Arm]:
        if method == self.lead:
            return ARMS if queries in (self.queries, self.serving_budget) else ("real", "none")
        return ARMS[:2] if self.lead and METHODS[method].uses_maps and queries == self.queries else ARMS[:1]

    def sweep(self, method: str) -> list[Trial]:
        chosen = self.swept_epochs if method in PRETRAINED else ()
        return [Trial(method, self.queries, self.seeds[0], pretrain_epochs=epochs) for epochs in chosen]

    def trials(self) -> list[Trial]:
        budgets = reversed(self.budgets)
        main = [t for q in budgets for m in self.methods for arm in self.arms(m, q) for t in self.repeats(m, q, arm)]
        served = [t for s in self.served for t in self.repeats(str(self.lead), self.serving_budget, "real", s)]
        return main + served + [trial for method in self.methods for trial in self.sweep(method)]


def run_trials(
    experiment: Experiment, trials: list[Trial], store: Store, progress: Progress
) -> dict[Trial, TrialResult]:
    progress("asking the victim", 0)
    settings, scores = experiment.settings, experiment.first_answers.scores
    images, labels = experiment.labelled_test_set
    test_digest = hashlib.sha256(images.numpy().data).digest()
    explainer = experiment.explainer.name if experiment.explainer else ""
    classes = 2 if scores is None else scores.shape[1]
    first = Trainer(classes, experiment.device, settings.seed, settings.epochs, settings.pretrain_epochs[0], explainer)

    @lru_cache(maxsize=1)
    def bought(method: ExtractionMethod, queries: int, setting: str | None, seed: int) -> tuple[TransferSet, int]:
        adversary = experiment.adversary(queries, setting)
        with isolated(seed):
            gathered = method.gather and method.gather(adversary, replace(first, seed=seed))
            return gathered or adversary.buy(adversary.affordable), adversary.budget.spent

    def run(trial: Trial) -> TrialResult:
        method = METHODS[trial.method]
        transfer, spent = bought(method, trial.queries, trial.setting, trial.seed if method.gather else first.seed)
        if trial.maps == "none" or not method.uses_maps:
            transfer = replace(transfer, maps=None)
        elif trial.maps == "shuffled":
            transfer = transfer.shuffled(trial.seed)
        count, pretraining = (
            max(classes, int(transfer.labels.max()) + 1),
            trial.pretrain_epochs or first.pretrain_epochs,
        )
        trainer = replace(first, classes=count, seed=trial.seed, pretrain_epochs=pretraining)
        used = count, trainer.device.type, trial.seed, trainer.epochs, method.name in PRETRAINED and pretraining
        described = repr((used, explainer if method.name == "milli" else "")).encode()
        owner = f"substitute {method.name} {method.version}"
        key = hashlib.sha256(described + transfer.digest() + test_digest).digest()
        if (kept := store.get(owner, key)) is None:
            with isolated(trial.seed):
                predictions, maps = evaluate(method.train(transfer, trainer), images, trainer.device)
            kept = {"predictions": predictions.numpy(), "maps": maps.numpy()}
            store.put(owner, [(key, kept)])
        return TrialResult(kept["predictions"], kept["predictions"] == labels.numpy(), kept["maps"], spent)

    results, done = {}, np.cumsum([0] + [trial.queries for trial in trials])
    for trial, before in zip(trials, done):
        progress(f"{trial.method}, {trial.queries:,} queries, maps: {trial.setting or trial.maps}", before / done[-1])
        results[trial] = run(trial)
    return results
