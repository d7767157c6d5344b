"""`heatproof.audit`."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from heatproof.attacks.api import is_service, set_up
from heatproof.attacks.goals import GOALS
from heatproof.auditing import summary
from heatproof.auditing.checks import result_checks, system_checks
from heatproof.auditing.runners import runner
from heatproof.auditing.shard import Plan, Shard
from heatproof.auditing.verdict import LEVELS, verdict
from heatproof.data.pixels import on_8_bit_grid
from heatproof.errors import InputError, listing
from heatproof.metrics.figures import figures_of
from heatproof.models.inputs import Inputs, Model, prepare, ready
from heatproof.results.audit import Audited, AuditResults
from heatproof.results.record import Figures, Part, Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.attack import AuditSettings
from heatproof.settings.base import InputSettings
from heatproof.systems.answers import Store
from heatproof.systems.module import ModuleSystem
from heatproof.systems.service import Service
from heatproof.systems.service_inputs import DEFAULT_QUERIES, ServiceInputs, open_service

MOST_LABELS = 20


def audit(
    model: Model | Callable,
    images: Any,
    labels: Any = None,
    goals: Sequence[str] | str | None = None,
    *,
    reference: Model | None = None,
    save_images: str | os.PathLike | None = None,
    answers: str | os.PathLike | None = None,
    size: tuple[int, int] | None = None,
    classes: list[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Record[AuditResults]:
    """Attack the images for each goal, with controls and checks. `options` are the fields of `AuditSettings`.

    `reference` is the model whose maps this one should have kept. `model` may be a service: a function from
    images to labels or scores, in a tuple with maps. Its answers are kept in the folder `answers`, so that an
    interrupted call goes on from there, and `size` and `classes` say what it cannot.
    """
    started, settings = time.perf_counter(), AuditSettings.of(options | {"goals": goals})
    folder = _empty_folder(save_images)
    if not is_service(model) and (answers or size or classes):
        raise InputError("answers, size and classes are for a service. Give a model's own to heatproof.load.")
    with isolated(settings.seed), ExitStack() as stack:
        if is_service(model):
            store = stack.enter_context(closing(Store(Path(answers, "answers.sqlite")))) if answers else None
            service = open_service(model, images, labels, settings, _goal_names(settings), store, size, classes)
            decisions: dict[str, Any] = {"": service}
        else:
            decisions = _decisions(model, images, labels, settings)
        if is_service(model):
            progress(f"at most {service.service.budget.limit:,} queries", 0)
        run, records = stack.enter_context(runner(settings)), {}
        for number, (name, inputs) in enumerate(decisions.items()):

            def report(goal: str, done: float, number: int = number) -> None:
                progress(goal, (number + done) / len(decisions))

            own_folder = folder / f"label-{inputs.model.label}" if folder and len(decisions) > 1 else folder
            plan = _plan(inputs, settings, reference, own_folder)
            records[name] = _record(plan, inputs, settings, partial(run, inputs=inputs, progress=report))
    record = _weakest(records) if len(records) > 1 else next(iter(records.values()))
    record.results.run = record.results.run.model_copy(update={"seconds": time.perf_counter() - started})
    return record


def _goal_names(settings: AuditSettings) -> list[str]:
    return [name for name in GOALS if name in (settings.goals or GOALS)]


def _decisions(model: Any, images: Any, labels: Any, settings: AuditSettings) -> dict[str, Inputs]:
    """One for an ordinary classifier, and one for each chosen label of a multi-label model."""
    chosen = [settings.label] if isinstance(settings.label, int) else list(settings.label or ())
    options = settings.given(InputSettings)
    options["label"] = chosen[0] if len(chosen) == 1 else None
    if len(chosen) > 1:
        model = copy.copy(ready(model, settings.device))
        model.multi_label = True
    inputs = prepare(model, images, labels, multi_label=True, **options)
    if not inputs.multi_label:
        return {"": inputs}
    if not chosen and len(inputs.classes) > MOST_LABELS:
        raise InputError(
            f"Each of the model's labels takes an audit. Choose some with --label: {listing(inputs.classes)}."
        )
    return {each.classes[1]: each for each in map(inputs.decision, chosen or range(len(inputs.classes)))}


def _plan(
    inputs: Inputs | ServiceInputs, settings: AuditSettings, reference: Model | None, folder: Path | None
) -> Plan:
    system, attacker = set_up(inputs, settings)
    for eps in (attacker.eps, *settings.sweep):
        if eps == 0 or (eps * 255 < 1 - 1e-4 and on_8_bit_grid(inputs.probe).any()):
            raise InputError(f"eps is {eps:g}, too small to change an 8-bit image at all. Use 1/255 or more.")
    plan = Plan(system, attacker, _goal_names(settings), None, folder)
    if reference is None:
        return plan
    if not (isinstance(system, ModuleSystem) and isinstance(inputs, Inputs)) or system.explainer.module:
        raise InputError("A reference needs an explainer that can be given another model, which this one cannot.")
    original = prepare(reference, inputs.probe, device=inputs.model.device, label=inputs.model.label).model
    return replace(plan, reference=replace(system, model=original))


def _record(
    plan: Plan, inputs: Inputs | ServiceInputs, settings: AuditSettings, run: Callable[[Plan], Shard]
) -> Record[AuditResults]:
    shard, attacker = run(plan), plan.attacker
    results = _results(plan, inputs, shard)
    if others := {*settings.sweep} - {attacker.eps}:
        shards = {eps: run(replace(plan, attacker=replace(attacker, eps=eps), save_images=None)) for eps in others}
        results.sweep = [
            _sweep_point(eps, shards.get(eps, shard), plan.goals) for eps in sorted({attacker.eps, *others})
        ]
    system, facts = plan.system, machine_facts(inputs.probe.device) | {"batch_size": plan.system.batch_size}
    if isinstance(system, Service):
        results.run = Part.of(**facts, queries=system.spent, new_queries=system.paid, failed_calls=system.failures)
    elif isinstance(system, ModuleSystem):
        results.run = Part.of(**facts, speedups=getattr(system.surrogate.model, "speedups", []))
    classes = np.array(_class_names(plan, inputs))
    pictures = {key: classes[array] if key.endswith(".predictions") else array for key, array in shard.pictures.items()}
    return Record(results, _samples(shard, plan, inputs), pictures)


def _class_names(plan: Plan, inputs: Inputs | ServiceInputs) -> list[str]:
    """A service that answers bare labels may turn out to have more classes than the data."""
    return [*inputs.classes, *map(str, range(len(inputs.classes), getattr(plan.system, "classes", 0)))]


def _weakest(records: dict[str, Record[AuditResults]]) -> Record[AuditResults]:
    """The record of the label that fared worst, with every label's results and samples in it."""

    def strength(record: Record[AuditResults]) -> tuple[int, float]:
        return LEVELS.index(record.results.verdict.level), -record.results.worst_case["unreliable_rate"]

    weakest = min(records.values(), key=strength)
    decisions = {name: record.results.model_copy(update={"run": Part()}) for name, record in records.items()}
    samples = pd.concat([record.samples.assign(decision=name) for name, record in records.items()], ignore_index=True)
    return Record(weakest.results.model_copy(update={"decisions": decisions}), samples, weakest.pictures)


def _empty_folder(path: str | os.PathLike | None) -> Path | None:
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(f"save_images must be a string or a path, but is {path!r}.")
    if path and any(Path(path).rglob("*.png")):
        raise InputError(f"{path} already holds images. Choose another folder.")
    return Path(path) if path else None


def _results(plan: Plan, inputs: Inputs | ServiceInputs, shard: Shard) -> AuditResults:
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
    results.checks = system_checks(plan) + result_checks(plan, shard, results)
    results.verdict = verdict(results)
    return results


def _describe(plan: Plan, inputs: Inputs | ServiceInputs) -> Audited:
    system, attacker, recipe = plan.system, plan.attacker, plan.attacker.settings.recipe
    if isinstance(system, ModuleSystem):
        layer = system.model.explained_layer(inputs.probe) if system.surrogate.explainer.uses_layer else None
        layer = None if system.by_transfer or system.explainer.masking else layer
        about: dict[str, object] = {
            "explainer": system.explainer.name,
            "layer": layer and str(layer),
            "grid": layer and layer.grid,
        }
        about |= {"search": system.route, "transfer": system.by_transfer}
    else:
        about = {"explainer": "the service", "search": "by queries alone", "transfer": False, "service": True}
        about["queries"] = attacker.settings.queries or DEFAULT_QUERIES
    chosen = about | {
        "recipe": os.path.basename(recipe) if isinstance(recipe, str) else type(recipe).__name__,
        "eps": attacker.eps,
        "steps": attacker.steps,
        "target": attacker.target.name,
        "tau": attacker.target.tau,
        "goals": plan.goals,
        "reference": plan.reference and plan.reference.model.fingerprint()[:12],
    }
    given = attacker.settings.model_dump(
        exclude={*chosen, "device", "ray", "batch_size", "limit", "sweep", "label", "window"}
    )
    return Audited.model_validate(inputs.describe() | given | chosen)


def _sweep_point(eps: float, shard: Shard, goals: list[str]) -> Figures:
    noise = summary.controls(shard).noise["vulnerability"]
    return summary.worst_case(shard, goals).model_copy(update={"eps": eps, "noise": noise})


def _samples(shard: Shard, plan: Plan, inputs: Inputs | ServiceInputs) -> pd.DataFrame:
    """A row for each image and goal, with the image's own figures repeated in each."""
    samples = pd.concat([shard.table(goal).assign(goal=goal) for goal in plan.goals], ignore_index=True)
    clean = summary.clean_rows(shard).set_index("row")
    samples = samples.join(clean.filter([f.column for f in figures_of("clean") if not f.measure]), on="row")
    flags = [
        figure.flag for figure in figures_of("goals") if figure.flag in samples and samples[figure.flag].dtype != bool
    ]
    samples[flags] = samples[flags].astype("boolean")
    names = pd.Series([inputs.data.name(row) for row in range(len(inputs.data))], dtype="category")
    samples["image"] = names.array[samples["row"].to_numpy()]
    for column in ("label", "clean_prediction", "prediction"):
        samples[f"{column}_name"] = pd.Series(_class_names(plan, inputs), dtype="category").array[
            samples[column].to_numpy()
        ]
    first = ["row", "image", "goal", "label_name", "clean_prediction_name", "prediction_name"]
    return samples[first + [column for column in samples if column not in first]]
