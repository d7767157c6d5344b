"""`heatproof.audit`."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from heatproof.attacks.api import set_up
from heatproof.attacks.goals import GOALS
from heatproof.auditing import summary
from heatproof.auditing.checks import model_checks, result_checks
from heatproof.auditing.runners import runner
from heatproof.auditing.shard import Plan, Shard
from heatproof.auditing.verdict import verdict
from heatproof.data.pixels import on_8_bit_grid
from heatproof.errors import InputError
from heatproof.metrics.figures import figures_of
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.results.audit import Audited, AuditResults
from heatproof.results.record import Figures, Part, Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.attack import AuditSettings
from heatproof.systems.gradient_check import MOST_TRIALS


def audit(
    model: Model,
    images: Any,
    labels: Any = None,
    goals: Sequence[str] | str | None = None,
    *,
    reference: Model | None = None,
    save_images: str | os.PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Record[AuditResults]:
    """Attack the images for each goal, with controls and checks. `options` are the fields of `AuditSettings`.

    `reference` is the model whose maps this one should have kept.
    """
    started, settings = time.perf_counter(), AuditSettings.of(options | {"goals": goals})
    folder = _empty_folder(save_images)
    with isolated(settings.seed), runner(settings) as run:
        inputs = prepare(model, images, labels, device=settings.device, limit=settings.limit, seed=settings.seed)
        system, attacker = set_up(inputs, settings)
        for eps in (attacker.eps, *settings.sweep):
            if eps == 0 or (eps * 255 < 1 - 1e-4 and on_8_bit_grid(inputs.probe).any()):
                raise InputError(f"eps is {eps:g}, too small to change an 8-bit image at all. Use 1/255 or more.")
        original = None if reference is None else prepare(reference, inputs.probe, device=inputs.model.device).model
        names = [name for name in GOALS if name in (settings.goals or GOALS)]
        plan = Plan(system, attacker, names, original and replace(system, model=original), folder)
        shard = run(plan, inputs, progress)
        results = _results(plan, inputs, shard)
        if others := {*settings.sweep} - {attacker.eps}:
            plans = {eps: replace(plan, attacker=replace(attacker, eps=eps), save_images=None) for eps in others}
            shards = {attacker.eps: shard} | {eps: run(each, inputs, progress) for eps, each in plans.items()}
            results.sweep = [_sweep_point(eps, shards[eps], names) for eps in sorted(shards)]
    speedups = getattr(system.surrogate.model, "speedups", [])
    facts = {"seconds": time.perf_counter() - started, "batch_size": system.batch_size, "speedups": speedups}
    results.run = Part(**machine_facts(inputs.model.device), **facts)
    classes = np.array(inputs.classes)
    pictures = {key: classes[array] if key.endswith(".predictions") else array for key, array in shard.pictures.items()}
    return Record(results, _samples(shard, names, inputs), pictures)


def _empty_folder(path: str | os.PathLike | None) -> Path | None:
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(f"save_images must be a string or a path, but is {path!r}.")
    if path and any(Path(path).glob("*/*.png")):
        raise InputError(f"{path} already holds images. Choose another folder.")
    return Path(path) if path else None


def _results(plan: Plan, inputs: Inputs, shard: Shard) -> AuditResults:
    results = AuditResults(
        kind="audit",
        settings=_describe(plan, inputs),
        clean=summary.summarise(summary.clean_rows(shard), "clean"),
        goals={goal: summary.changed_figures(shard.table(goal)) for goal in plan.goals},
        worst_case=summary.worst_case(shard, plan.goals),
        without_shared=summary.without_shared(shard),
        controls=summary.controls(shard),
        convergence={goal: summary.convergence(shard, goal) for goal in plan.goals},
    )
    probe = inputs.data.sample(MOST_TRIALS, plan.attacker.settings.seed).read(device=inputs.model.device)
    results.checks = model_checks(plan, probe) + result_checks(plan, shard, results)
    results.verdict = verdict(results)
    return results


def _describe(plan: Plan, inputs: Inputs) -> Audited:
    system, attacker, recipe = plan.system, plan.attacker, plan.attacker.settings.recipe
    layer = system.model.explained_layer(inputs.probe) if system.explainer.uses_layer else None
    chosen = {
        "explainer": system.explainer.name,
        "layer": layer and str(layer),
        "grid": layer and layer.grid,
        "recipe": os.path.basename(recipe) if isinstance(recipe, str) else type(recipe).__name__,
        "eps": attacker.eps,
        "steps": attacker.steps,
        "target": attacker.target.name,
        "tau": attacker.target.tau,
        "goals": plan.goals,
        "transfer": system.by_transfer,
        "reference": plan.reference and plan.reference.model.fingerprint()[:12],
    }
    given = attacker.settings.model_dump(exclude={*chosen, "device", "ray", "batch_size", "limit", "sweep"})
    return Audited.model_validate(inputs.describe() | given | chosen)


def _sweep_point(eps: float, shard: Shard, goals: list[str]) -> Figures:
    noise = summary.controls(shard).noise["vulnerability"]
    return summary.worst_case(shard, goals).model_copy(update={"eps": eps, "noise": noise})


def _samples(shard: Shard, goals: list[str], inputs: Inputs) -> pd.DataFrame:
    """A row for each image and goal, with the image's own figures repeated in each."""
    samples = pd.concat([shard.table(goal).assign(goal=goal) for goal in goals], ignore_index=True)
    clean = summary.clean_rows(shard).set_index("row")
    samples = samples.join(clean[[f.column for f in figures_of("clean") if not f.measure]], on="row")
    flags = [
        figure.flag for figure in figures_of("goals") if figure.flag in samples and samples[figure.flag].dtype != bool
    ]
    samples[flags] = samples[flags].astype("boolean")
    names = pd.Series([inputs.data.name(row) for row in range(len(inputs.data))], dtype="category")
    samples["image"] = names.array[samples["row"].to_numpy()]
    for column in ("label", "clean_prediction", "prediction"):
        samples[f"{column}_name"] = pd.Series(inputs.classes, dtype="category").array[samples[column].to_numpy()]
    first = ["row", "image", "goal", "label_name", "clean_prediction_name", "prediction_name"]
    return samples[first + [column for column in samples if column not in first]]
