"""One trial is one copy, fitted to one transfer set. Each is run when first needed, unless the store has its result."""

import hashlib
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from heatproof.explainers.base import to_maps
from heatproof.extraction.adversary import TransferSet
from heatproof.extraction.backbones import Backbones
from heatproof.extraction.copies import Copy, Fitted, from_nothing
from heatproof.extraction.experiment import Experiment
from heatproof.extraction.methods import METHODS, PRETRAINED
from heatproof.extraction.thief import Thief
from heatproof.extraction.trainer import Trainer
from heatproof.results.leak import STRONGEST
from heatproof.runtime.progress import Progress
from heatproof.runtime.state import isolated
from heatproof.systems.answers import Store

Arm = Literal["real", "shuffled", "none", "planted"]
CONTROLS: tuple[Arm, ...] = ("shuffled", "none")
ARMS: tuple[Arm, ...] = ("real", *CONTROLS)


@dataclass(frozen=True)
class Trial:
    method: str
    copy: Copy
    queries: int
    seed: int
    maps: Arm = "real"
    setting: str | None = None
    """How the maps were treated before they were served."""
    pretrain_epochs: float | None = None


class Trials:
    def __init__(self, experiment: Experiment, backbones: Backbones, store: Store, progress: Progress) -> None:
        progress("asking the victim", 0)
        self._experiment, self._store, self._progress = experiment, store, progress
        settings, scores = experiment.settings, experiment.first_answers.scores
        self._test_digest = hashlib.sha256(experiment.labelled_test_set[0].numpy().data).digest()
        self.queries = experiment.affordable * settings.queries_per_image
        self._trainer = Trainer(
            2 if scores is None else scores.shape[1],
            experiment.device,
            settings.seed,
            settings.epochs,
            settings.pretrain_epochs[0],
            experiment.explainer.name if experiment.explainer else "",
        )
        self._thief = Thief(experiment, backbones, progress)
        self.fitted, self.copies = cache(self._fit), cache(self._copies)
        self._bought, self._gathered = lru_cache(maxsize=2)(self._buy), lru_cache(maxsize=1)(self._gather)
        self.done = 0.0
        """The share of the work, for the progress bar."""

    def agrees(self, trial: Trial) -> np.ndarray:
        return (self.fitted(trial).predictions == self._experiment.labelled_test_set[1]).numpy()

    def rows(self, method: str) -> Tensor:
        """The images of the pool that a method asks about, unless it makes its own."""
        return self._thief.rows if method == STRONGEST else torch.arange(self._experiment.affordable)

    def _copies(self, method: str) -> list[Copy]:
        if method == STRONGEST:
            return self._thief.copies(self._bought(True, None).signed)
        return [
            Copy(method, partial(from_nothing, METHODS[method].train, self._experiment.labelled_test_set[0], False), "")
        ]

    def _buy(self, by_thief: bool, setting: str | None) -> TransferSet:
        return self._experiment.adversary(self.queries, setting).buy(self.rows(STRONGEST if by_thief else ""))

    def _gather(self, method: str, queries: int, seed: int) -> TransferSet | None:
        gather = METHODS[method].gather
        with isolated(seed):
            return gather and gather(self._experiment.adversary(queries, None), replace(self._trainer, seed=seed))

    def _transfer_set(self, trial: Trial) -> TransferSet:
        count, by_thief = trial.queries // self._experiment.settings.queries_per_image, trial.method == STRONGEST
        chosen = self._thief.order(trial.seed)[:count] if by_thief else torch.arange(count)
        transfer = self._gathered(trial.method, trial.queries, trial.seed)
        transfer = transfer or self._bought(by_thief, trial.setting).each(lambda part: part[chosen])
        if trial.maps == "none" or not METHODS[trial.method].uses_maps:
            return transfer.without_maps()
        if trial.maps == "planted":
            maps = self.fitted(self.teacher(trial.method)).own_maps[chosen]
            return transfer.with_maps(to_maps(maps.relu(), transfer.images.shape[2:]))
        return transfer.shuffled(trial.seed) if trial.maps == "shuffled" else transfer

    def teacher(self, method: str) -> Trial:
        """The copy whose maps are planted: it had the whole budget, and never saw the victim's maps."""
        return Trial(method, self.copies(method)[0], self.queries, self._trainer.seed, "none")

    def _fit(self, trial: Trial) -> Fitted:
        self._progress(f"{trial.copy.name}, {trial.queries:,} queries, maps: {trial.setting or trial.maps}", self.done)
        transfer, first = self._transfer_set(trial), self._trainer
        trainer = replace(
            first,
            classes=max(first.classes, int(transfer.labels.max()) + 1),
            seed=trial.seed,
            pretrain_epochs=trial.pretrain_epochs or first.pretrain_epochs,
        )
        if not trial.copy.trained:
            return trial.copy.fit(transfer, trainer)
        pretraining, explainer = (
            trial.method in PRETRAINED and trainer.pretrain_epochs,
            trial.method == "milli" and first.explainer,
        )
        used = trial.copy.key, trainer.classes, trainer.device.type, trial.seed, trainer.epochs, pretraining, explainer
        owner = f"substitute {trial.method} {METHODS[trial.method].version}"
        key = hashlib.sha256(repr(used).encode() + transfer.digest() + self._test_digest).digest()
        if (kept := self._store.get(owner, key)) is None:
            with isolated(trial.seed):
                fitted = trial.copy.fit(transfer, trainer)
            kept = {name: part.numpy() for name, part in vars(fitted).items()}
            self._store.put(owner, [(key, kept)])
        return Fitted(**{name: torch.from_numpy(part) for name, part in kept.items()})
