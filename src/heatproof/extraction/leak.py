"""`heatproof.leak`."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from heatproof.arguments import checked
from heatproof.errors import InputError, choose, require_counts, require_positive
from heatproof.explainers.table import ExplainerLike, get_explainer
from heatproof.extraction import analysis
from heatproof.extraction.adversary import MAP_BUILDERS, QUERY_BATCH, shrunk
from heatproof.extraction.countermeasures import DEFAULT_SETTINGS
from heatproof.extraction.images import FEWEST_IMAGES
from heatproof.extraction.methods import METHODS
from heatproof.extraction.record import leak_record
from heatproof.extraction.scene import Scene, Terms, set_scene
from heatproof.extraction.teaching import Training
from heatproof.extraction.trials import Bench
from heatproof.models.inputs import Device
from heatproof.results.record import Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.systems.answers import Store

ANSWERS_FILE = "answers.sqlite"


@checked
def leak(
    model: Any,
    images: Any,
    queries: int | None = None,
    methods: Sequence[str] | str = "joint",
    *,
    evaluation: Any = None,
    explainer: ExplainerLike | None = "gradcam",
    explainer_samples: int | None = None,
    scores: bool = False,
    poison_scores: bool = False,
    build_maps: str | None = None,
    map_queries: int = 10,
    serve: Sequence[str] | None = None,
    budgets: Sequence[int] | None = None,
    seeds: int = 3,
    epochs: float | None = None,
    pretrain_epochs: Sequence[float] = (3,),
    seed: int = 0,
    device: Device = None,
    answers: str | os.PathLike | None = None,
    progress: Progress = silent,
) -> Record:
    """How much do the served maps help someone who has `queries` queries copy `model`?

    `model` may be a function from images to labels or scores, in a tuple with maps. `answers` is a folder in which
    answers and trained substitutes' results are kept, so that a later call goes on from there.
    """
    started = time.perf_counter()
    names = [
        choose("method", name.strip(), METHODS).name
        for name in (methods.split(",") if isinstance(methods, str) else methods)
    ]
    require_counts(queries=queries, seeds=seeds)
    require_positive(epochs=epochs, pretrain_epochs=min(pretrain_epochs))
    terms = _terms(explainer, explainer_samples, scores, poison_scores, build_maps, map_queries)
    wanted = queries and max(1, queries // terms.queries_per_image)
    with isolated(seed), _opened_store(answers) as store:
        scene = set_scene(model, images, evaluation, terms, wanted, store, device, seed)
        design = _design(scene, list(dict.fromkeys(names)), range(seed, seed + seeds), budgets, serve, pretrain_epochs)
        progress("asking the victim", 0)
        first = scene.first_answers()
        batches = [(shrunk(part), scene.referee.answer(part).labels) for _, part in scene.exam.batches(QUERY_BATCH)]
        exam, labels = map(torch.cat, zip(*batches))
        classes = 2 if first.scores is None else first.scores.shape[1]
        how = Training(
            classes, scene.device, seed, epochs, pretrain_epochs[0], terms.explainer.name if terms.explainer else ""
        )
        outcomes = _run_trials(Bench(scene.hire, exam, labels, how, store), design, progress)
        record = leak_record(scene, design, outcomes, labels.numpy())
    record.results["settings"] |= {"seed": seed, "epochs": epochs, "pretrain_epochs": pretrain_epochs[0]}
    paid = scene.victim.paid + scene.referee.paid * (scene.referee is not scene.victim)
    record.results["run"] = machine_facts(scene.device) | {
        "seconds": time.perf_counter() - started,
        "new_queries": paid,
    }
    return record


def _terms(
    explainer: ExplainerLike | None,
    samples: int | None,
    scores: bool,
    poison: bool,
    builder: str | None,
    per_image: int,
) -> Terms:
    if builder:
        choose("way to build maps", builder, MAP_BUILDERS)
        if per_image < 2:
            raise InputError(f"Building a map takes at least 2 queries per image, not {per_image}.")
        return Terms(None, True, poison, builder, per_image)
    options = {"samples": samples} if samples else {}
    method = None if explainer is None or explainer == "none" else get_explainer(explainer, **options)
    return Terms(method, scores or poison, poison, None, 1)


@contextmanager
def _opened_store(answers: str | os.PathLike | None) -> Iterator[Store]:
    """Without a folder of the user's, answers go to a scratch one, which is kept if the run fails."""
    folder = Path(answers or tempfile.mkdtemp(prefix="heatproof-answers-"))
    try:
        with closing(Store(folder / ANSWERS_FILE)) as store:
            yield store
    except BaseException as error:
        if (folder / ANSWERS_FILE).exists():
            note = f"The answers so far are kept in {folder}" + (
                "." if answers else f"; pass answers={str(folder)!r} to reuse them."
            )
            if isinstance(error, InputError):
                raise InputError(f"{error} {note}") from error
            error.add_note(note)
        elif not answers:
            shutil.rmtree(folder)
        raise
    if not answers:
        shutil.rmtree(folder)


def _design(
    scene: Scene,
    methods: list[str],
    seeds: range,
    budgets: Sequence[int] | None,
    serve: Sequence[str] | None,
    pretrain_epochs: Sequence[float],
) -> analysis.Design:
    terms = scene.terms
    queries, fewest = len(scene.pool) * terms.queries_per_image, FEWEST_IMAGES * terms.queries_per_image
    if budgets is None:
        budgets = [budget for budget in (queries // 2, queries // 4) if budget >= fewest]
    elif any(not fewest <= budget <= queries for budget in budgets):
        raise InputError(f"Every budget of the curve must lie between {fewest} and the {queries:,} queries.")
    can_serve = bool(terms.explainer) and any(METHODS[name].uses_maps for name in methods)
    if serve and not can_serve:
        raise InputError("Serving settings can be compared only with served maps and a method that uses them.")
    settings = list(dict.fromkeys(DEFAULT_SETTINGS if serve is None and can_serve else serve or ()))
    for setting in settings:
        scene.treatment(setting)
    swept = pretrain_epochs if len(pretrain_epochs) > 1 else ()
    smaller = sorted({*budgets} - {queries}, reverse=True)
    return analysis.Design(
        methods, queries, seeds, smaller, settings, swept, bool(terms.explainer or terms.map_builder)
    )


def _run_trials(bench: Bench, design: analysis.Design, progress: Progress) -> analysis.Outcomes:
    trials = design.trials()
    done = np.cumsum([0] + [trial.queries for trial in trials])
    outcomes = {}
    for trial, spent in zip(trials, done):
        progress(f"{trial.method}, {trial.queries:,} queries, maps: {trial.setting or trial.maps}", spent / done[-1])
        outcomes[trial] = bench.run(trial)
    return outcomes
