"""The first paper's hyperparameter searches (appendices B and C). They are given validation images only."""

from collections.abc import Callable
from typing import Any

import optuna
import pandas as pd

from heatproof.attacks.goals import GOALS
from heatproof.auditing.audit import audit
from heatproof.data.imageset import ImageSet
from heatproof.defenses.table import get_defense
from heatproof.errors import InputError
from heatproof.hardening.harden import fine_tune
from heatproof.models.classifier import Classifier
from heatproof.results.record import Figures
from heatproof.results.study import SearchResults
from heatproof.settings.study import Options
from heatproof.training.fit import Diverged

RATES = [1e-5, 2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2, 5e-2]
LAMBDAS = [0.5, 1.0, 2.0, 4.0, 8.0]


def attack_weights(goal: str) -> dict[str, float]:
    """Table 12, with its 1/5 read as 1/2. Positive means that the attacker wants more."""
    terms = GOALS[goal]
    accuracy = {"change": {"robust_accuracy": -0.5}, "keep": {"robust_accuracy": 0.5}, "ignore": {}}[terms.prediction]
    maps = {"match": {"forgeability": -0.5}, "disrupt": {"vulnerability": 0.5}, "keep": {"vulnerability": -0.5}}
    return accuracy | maps.get(terms.explanation, {})


def defense_weights(goal: str) -> dict[str, float]:
    """Table 11, in sixths or eighths. Positive means that the defender wants more."""
    weights = {"accuracy": 1.0, "robust_accuracy": 1.0}
    if GOALS[goal].explanation != "ignore":
        weights |= {"vulnerability": -1, "fidelity": -1, "deviation": -2}
    return weights | ({"forgeability": 2} if GOALS[goal].explanation == "match" else {})


def best_by_weights(measured: list[Figures], weights: dict[str, float]) -> int:
    """The highest weighted sum of min-max normalised figures."""
    figures = pd.DataFrame(map(dict, measured))[list(weights)].astype(float)
    normalised = ((figures - figures.min()) / (figures.max() - figures.min())).fillna(0)
    return int((normalised * pd.Series(weights)).sum(axis=1).argmax())


def search_attack(
    model: Classifier, validation: ImageSet, goal: str, trials: int, seed: int, **options: Any
) -> SearchResults:
    """η and γ for the `paper` recipe. The first trial is Table 10's."""
    weights = attack_weights(goal)

    def measure(trial: optuna.Trial) -> Figures:
        step_size = trial.suggest_float("step_size", 1e-4, 1e-2, log=True)
        gamma = 1 - trial.suggest_float("prediction_share", 1e-4, 0.9, log=True)
        chosen = {"step_size": step_size, "gamma": gamma}
        figures = audit(model, validation, goals=goal, seed=seed, **options | chosen).results.goals[goal]
        return Figures.model_validate({"chosen": chosen} | {name: figures[name] for name in weights})

    published = {"step_size": GOALS[goal].paper_step, "prediction_share": max(1e-4, 1 - GOALS[goal].paper_gamma)}
    measured, _ = _optimise(measure, weights, optuna.samplers.TPESampler(seed=seed), trials, published)
    return _best(measured, weights, trials=measured)


def search_defense(
    model: Classifier,
    training: ImageSet,
    validation: ImageSet,
    trials: int,
    epochs: float,
    audit_steps: int | None,
    **options: Any,
) -> SearchResults:
    """A grid over the rate and the λs; then the Pareto front is trained twice as long, and the best of it wins."""
    goal, weights = options["goal"], defense_weights(options["goal"])
    grid = {"lr": RATES} | dict.fromkeys(get_defense(options["defense"]).searched_weights, LAMBDAS)
    shared = {name: options[name] for name in options.keys() & {"recipe", "explainer", "target", "eps", "seed"}}

    def evaluate(chosen: Options, epochs: float) -> Figures:
        try:
            hardened = fine_tune(model, training, epochs=epochs, **options | chosen).model
        except Diverged:
            return Figures.model_validate({"chosen": chosen} | dict.fromkeys(weights))
        found = audit(hardened, validation, goals=goal, reference=model, steps=audit_steps, **shared).results
        figures = dict(found.clean) | dict(found.goals[goal])
        return Figures.model_validate({"chosen": chosen} | {name: figures.get(name) for name in weights})

    def measure(trial: optuna.Trial) -> Figures:
        values = {name: trial.suggest_categorical(name, choices) for name, choices in grid.items()}
        return evaluate({"lr": values.pop("lr"), "lambdas": values}, epochs)

    measured, front = _optimise(measure, weights, optuna.samplers.GridSampler(grid, seed=options["seed"]), trials)
    finalists = [evaluate(measured[number]["chosen"], 2 * epochs) for number in front]
    finalists = [each for each in finalists if all(each[name] is not None for name in weights)]
    if not finalists:
        raise InputError("Every trial of the search diverged or left only blank maps.")
    return _best(finalists, weights, trials=measured, front=finalists)


def _best(among: list[Figures], weights: dict[str, float], **kept: Any) -> SearchResults:
    return SearchResults(kind="search", chosen=among[best_by_weights(among, weights)]["chosen"], **kept)


def _optimise(
    measure: Callable[[Any], Figures], weights: dict[str, float], sampler: Any, trials: int, first: Any = None
) -> tuple[list[Figures], list[int]]:
    """Every trial's figures, and the numbers of those on the Pareto front."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["maximize"] * len(weights), sampler=sampler)
    if first:
        study.enqueue_trial(first)
    measured = []

    def objective(trial: Any) -> list[float]:
        measured.append(figures := measure(trial))
        return [float("-inf") if figures[name] is None else weight * figures[name] for name, weight in weights.items()]

    study.optimize(objective, trials)
    return measured, [trial.number for trial in study.best_trials]
