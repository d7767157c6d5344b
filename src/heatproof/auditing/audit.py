"""`heatproof.audit`."""

import copy
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from heatproof.attacks.api import is_service, set_up
from heatproof.attacks.goals import GOALS
from heatproof.auditing.run import AuditRun
from heatproof.auditing.shard import Plan
from heatproof.auditing.verdict import choice_of_explainer, strength
from heatproof.data.pixels import on_8_bit_grid
from heatproof.errors import InputError, listing
from heatproof.explainers.table import get_explainer
from heatproof.models.inputs import Inputs, Model, prepare, ready
from heatproof.results.audit import AuditResults, figure_ranges
from heatproof.results.gate import parse_conditions
from heatproof.results.record import Part, Record
from heatproof.runtime.cluster import Cluster, require_ray_device
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.settings.attack import AuditSettings
from heatproof.settings.base import InputSettings
from heatproof.systems.answers import Store
from heatproof.systems.module import ModuleSystem
from heatproof.systems.service_inputs import ServiceInputs, open_service

MOST_LABELS = 20

Variants = dict[str, tuple[Inputs | ServiceInputs, AuditSettings]]
"""By name, each label or explainer that gets an audit of its own."""


def audit(
    model: Model | Callable,
    images: Any,
    labels: Any = None,
    goals: Sequence[str] | str | None = None,
    *,
    reference: Model | None = None,
    save_images: str | os.PathLike | None = None,
    workdir: str | os.PathLike | None = None,
    gates: Sequence[str] = (),
    size: tuple[int, int] | None = None,
    classes: list[str] | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Record[AuditResults]:
    """Attack the images for each goal, with controls and checks. `options` are the fields of `AuditSettings`.

    `reference` is the model whose maps this one should have kept. With `workdir`, a killed call goes on from there.
    `gates` are the --fail-if conditions that `until_decided` waits for. `model` may be a service: a function from
    images to labels or scores, in a tuple with maps. `size` and `classes` then say what it cannot.
    """
    started, settings = time.perf_counter(), AuditSettings.of(options | {"goals": goals})
    conditions, kept = parse_conditions(gates, figure_ranges(settings.goals)), Path(workdir) if workdir else None
    folder, records = _image_folder(save_images, kept), dict[str, Record[AuditResults]]()
    if settings.ray:
        require_ray_device(settings.device or "auto")
    with isolated(settings.seed), ExitStack() as stack:
        if is_service(model):
            store = stack.enter_context(closing(Store(kept / "answers.sqlite"))) if kept else None
            service = open_service(model, images, labels, settings, _goal_names(settings), store, size, classes)
            progress(f"at most {service.service.budget.limit:,} queries", 0)
            variants: Variants = {"": (service, settings)}
        elif size or classes:
            raise InputError("size and classes are for a service. Give a model's own to heatproof.load.")
        else:
            variants = _variants(model, images, labels, settings)
        cluster = (
            stack.enter_context(closing(Cluster(settings.ray, settings.device or "auto", 1))) if settings.ray else None
        )
        for number, (name, (inputs, own)) in enumerate(variants.items()):

            def report(doing: str, done: float, number: int = number, name: str = name) -> None:
                progress(f"{name}: {doing}" if name else doing, (number + done) / len(variants))

            plan = _plan(inputs, own, reference, folder / str(number) if folder and name else folder)
            deadline = settings.time and started + settings.time * (number + 1) / len(variants)
            records[name] = AuditRun(plan, inputs, own, report, conditions, kept, cluster, deadline, not name)()
    record = records[""] if "" in records else _compared(records)
    record.results.run = record.results.run.model_copy(update={"seconds": time.perf_counter() - started})
    return record


def _goal_names(settings: AuditSettings) -> list[str]:
    return [name for name in GOALS if name in (settings.goals or GOALS)]


def _variants(model: Any, images: Any, labels: Any, settings: AuditSettings) -> Variants:
    chosen = [settings.label] if isinstance(settings.label, int) else list(settings.label or ())
    given = settings.explainer.split(",") if isinstance(settings.explainer, str) else settings.explainer
    explainers = [get_explainer(each) for each in (given if isinstance(given, list | tuple) else [given])]
    options = settings.given(InputSettings)
    options["label"] = chosen[0] if len(chosen) == 1 else None
    if len(chosen) > 1:
        model = copy.copy(ready(model, settings.device))
        model.multi_label = True
    inputs = prepare(model, images, labels, multi_label=True, balanced=True, **options)
    if inputs.multi_label and (len(explainers) > 1 or (not chosen and len(inputs.classes) > MOST_LABELS)):
        wanted = "one" if len(explainers) > 1 else "some"
        raise InputError(f"Each label takes an audit. Choose {wanted} with --label: {listing(inputs.classes)}.")
    if inputs.multi_label:
        decisions = map(inputs.decision, chosen or range(len(inputs.classes)))
        return {each.classes[1]: (each, settings) for each in decisions}
    names = [each.name for each in explainers] if len(explainers) > 1 else [""]
    names = [f"{name} ({at + 1})" if names.count(name) > 1 else name for at, name in enumerate(names)]
    return {name: (inputs, settings.model_copy(update={"explainer": each})) for name, each in zip(names, explainers)}


def _plan(
    inputs: Inputs | ServiceInputs, settings: AuditSettings, reference: Model | None, folder: Path | None
) -> Plan:
    system, attacker = set_up(inputs, settings)
    for eps in (attacker.eps, *settings.sweep):
        if eps == 0 or (eps * 255 < 1 - 1e-4 and on_8_bit_grid(inputs.probe).any()):
            raise InputError(f"eps is {eps:g}, too small to change an 8-bit image at all. Use 1/255 or more.")
    plan = Plan(system, attacker, _goal_names(settings), None, folder, settings.radius)
    if reference is None:
        return plan
    if not (isinstance(system, ModuleSystem) and isinstance(inputs, Inputs)) or system.explainer.module:
        raise InputError("A reference needs an explainer that can be given another model, which this one cannot.")
    original = prepare(reference, inputs.probe, device=inputs.model.device, label=inputs.model.label).model
    return replace(plan, reference=replace(system, model=original))


def _compared(records: dict[str, Record[AuditResults]]) -> Record[AuditResults]:
    """The record of the label or explainer that fared worst, with the results and samples of all in it."""
    weakest = min(records.values(), key=lambda record: strength(record.results))
    compared = {name: record.results.model_copy(update={"run": Part()}) for name, record in records.items()}
    results = weakest.results.model_copy(update={"compared": compared}, deep=True)
    name = next(name for name, record in records.items() if record is weakest)
    results.verdict.headline = f"The weakest is {name}. {results.verdict.headline}"
    if len({getattr(each.settings, "label", None) for each in compared.values()}) == 1:
        results.verdict.next = choice_of_explainer(compared)
    samples = pd.concat([record.samples.assign(audit=name) for name, record in records.items()], ignore_index=True)
    return Record(results, samples, weakest.pictures)


def _image_folder(path: str | os.PathLike | None, workdir: Path | None) -> Path | None:
    """It must be empty, unless it lies in the folder of a run that goes on."""
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(f"save_images must be a string or a path, but is {path!r}.")
    if path and any(Path(path).rglob("*.png")) and not (workdir and Path(path).is_relative_to(workdir)):
        raise InputError(f"{path} already holds images. Choose another folder.")
    return Path(path) if path else None
