"""One substitute trained and examined, unless the store has the result."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import Tensor

from heatproof.extraction.adversary import Adversary, Lessons
from heatproof.extraction.methods import METHODS, PRETRAINED, examine
from heatproof.extraction.teaching import Training
from heatproof.runtime.state import isolated
from heatproof.systems.answers import Store

Arm = Literal["real", "shuffled", "none"]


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
class Outcome:
    predictions: np.ndarray
    agrees: np.ndarray
    maps: np.ndarray
    queries: int


class Bench:
    def __init__(
        self, hire: Callable[[int, str | None], Adversary], exam: Tensor, answers: Tensor, how: Training, store: Store
    ) -> None:
        """`hire` takes a budget and a serving setting. `answers` are the victim's labels for `exam`."""
        self._hire, self._exam, self._answers, self._how, self._store = hire, exam, answers, how, store
        self._exam_digest = hashlib.sha256(exam.numpy().data).digest()
        self._bought: tuple[object, Lessons, int] | None = None

    def run(self, trial: Trial) -> Outcome:
        method = METHODS[trial.method]
        how = replace(self._how, seed=trial.seed, pretrain_epochs=trial.pretrain_epochs or self._how.pretrain_epochs)
        lessons, spent = self._lessons(trial, how)
        if trial.maps == "none" or not method.uses_maps:
            lessons = replace(lessons, maps=None)
        elif trial.maps == "shuffled":
            lessons = lessons.shuffled(trial.seed)
        how = replace(how, classes=max(how.classes, int(lessons.labels.max()) + 1))
        settings = how.classes, how.device.type, how.seed, how.epochs, method.name in PRETRAINED and how.pretrain_epochs
        knows = how.explainer if method.name == "milli" else ""
        key = hashlib.sha256(repr((settings, knows)).encode() + lessons.digest() + self._exam_digest).digest()
        owner = f"substitute {method.name} {method.version}"
        if (kept := self._store.get(owner, key)) is None:
            with isolated(trial.seed):
                predictions, maps = examine(method.train(lessons, how), self._exam, how.device)
            kept = {"predictions": predictions.numpy(), "maps": maps.numpy()}
            self._store.put(owner, [(key, kept)])
        return Outcome(kept["predictions"], kept["predictions"] == self._answers.numpy(), kept["maps"], spent)

    def _lessons(self, trial: Trial, how: Training) -> tuple[Lessons, int]:
        gather = METHODS[trial.method].gather
        wanted = gather, trial.queries, trial.setting, trial.method == "prada" and trial.seed
        if self._bought is None or self._bought[0] != wanted:
            adversary = self._hire(trial.queries, trial.setting)
            with isolated(trial.seed):
                self._bought = wanted, gather(adversary, how), adversary.oracle.spent
        return self._bought[1:]
