"""`heatproof.audit`."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from heatproof.arguments import checked
from heatproof.attacks.api import attack_settings, build_arena, campaigns
from heatproof.attacks.goals import GOALS
from heatproof.attacks.problem import AttackSettings
from heatproof.attacks.search import Arena
from heatproof.auditing import checks, figures
from heatproof.auditing.tally import Tally
from heatproof.auditing.verdict import verdict
from heatproof.data.pixels import on_8_bit_grid, save_png
from heatproof.errors import InputError, choose
from heatproof.explainers.table import ExplainerLike
from heatproof.models.inputs import Device, Inputs, Model, prepare
from heatproof.results.record import Record
from heatproof.runtime.devices import machine_facts
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated


@dataclass(frozen=True)
class Plan:
    """All that is needed to audit any stretch of the images, here or on another machine."""

    inputs: Inputs
    arena: Arena
    settings: AttackSettings
    goals: list[str]
    reference: Arena | None
    save_images: Path | None


Runner = Callable[[Plan, Progress], Tally]


def run_plan(plan: Plan, progress: Progress, first_row: int = 0) -> Tally:
    tally, count = Tally(), len(plan.inputs.data)
    for rows, campaign in campaigns(plan.inputs, plan.arena, plan.settings):
        for number, goal in enumerate(plan.goals):
            progress(goal, (int(rows[0]) + len(rows) * number / len(plan.goals)) / count)
            campaign[goal]
        problem = campaign[plan.goals[0]].problem
        noise = plan.arena.judge(problem.ball.snap(problem.noise()))
        campaign.share()
        original = plan.reference.judge(campaign.clean.images).maps if plan.reference else None
        tally.add(rows + first_row, campaign, plan.goals, noise, original)
        for goal in plan.goals if plan.save_images else ():
            for row, image in zip((rows + first_row).tolist(), campaign[goal].best.images):
                save_png(image, Path(plan.save_images or "", goal, f"{row:06d}.png"))
    return tally


@checked
def audit(
    model: Model,
    images: Any,
    labels: Any = None,
    goals: Sequence[str] | str | None = None,
    *,
    explainer: ExplainerLike = "gradcam",
    reference: Model | None = None,
    sweep: Sequence[float] = (),
    limit: int | None = None,
    device: Device = None,
    batch_size: int | None = None,
    tuned: bool = True,
    save_images: str | os.PathLike | None = None,
    progress: Progress = silent,
    runner: Runner = run_plan,
    **options: Any,
) -> Record:
    """Attack the images for each goal, with controls and checks. `options` are the fields of `AttackSettings`.

    `reference` is the model whose maps this one should have kept. `sweep` lists further values of ε to try.
    """
    started = time.perf_counter()
    names = goal_names(goals)
    settings = attack_settings(**options)
    swept = [replace(settings, eps=eps) for eps in sorted({*sweep} - {settings.eps})]
    if save_images and any(Path(save_images).glob("*/*.png")):
        raise InputError(f"{save_images} already holds images. Choose another folder.")
    with isolated(settings.seed):
        inputs = prepare(model, images, labels, device=device, limit=limit, seed=settings.seed)
        for each in (settings, *swept):
            _require_room(each, inputs.probe)
        arena = build_arena(inputs, explainer, settings, tuned, batch_size)
        original = None if reference is None else _reference_arena(reference, inputs, arena)
        plan = Plan(inputs, arena, settings, names, original, Path(save_images) if save_images else None)
        record = _record(plan, runner(plan, progress))
        if swept:
            record.results["sweep"] = _sweep(plan, swept, record, runner, progress)
    record.results["run"] = machine_facts(inputs.model.device) | {
        "seconds": time.perf_counter() - started,
        "batch_size": arena.batch_size,
        "speedups": getattr(arena.surrogates[0].model, "speedups", []),
    }
    return record


def goal_names(goals: Sequence[str] | str | None) -> list[str]:
    wanted = (
        GOALS if goals is None else [name.strip() for name in (goals.split(",") if isinstance(goals, str) else goals)]
    )
    chosen = {choose("goal", name, GOALS).name for name in wanted or [""]}
    return [name for name in GOALS if name in chosen]


def _require_room(settings: AttackSettings, images: Tensor) -> None:
    if settings.eps == 0 or (settings.eps * 255 < 1 - 1e-4 and on_8_bit_grid(images).any()):
        raise InputError(f"eps is {settings.eps:g}, too small to change an 8-bit image at all. Use 1/255 or more.")


def _reference_arena(reference: Model, inputs: Inputs, arena: Arena) -> Arena:
    fitted = prepare(reference, inputs.probe, device=inputs.model.device)
    return replace(arena, model=fitted.model)


def _record(plan: Plan, tally: Tally) -> Record:
    clean, noise = tally.table("clean"), tally.table("noise")
    tables = {goal: tally.table(goal) for goal in plan.goals}
    samples = pd.concat([table.assign(goal=goal) for goal, table in tables.items()], ignore_index=True)
    results: dict[str, Any] = {
        "kind": "audit",
        "settings": _describe(plan),
        "clean": figures.clean_figures(clean),
        "goals": {goal: figures.changed_figures(table) for goal, table in tables.items()},
        "worst_case": figures.worst_case(samples, clean, noise),
        "controls": {
            "noise": figures.changed_figures(noise),
            "spread": tally.spread.value,
            "reference_spread": tally.original_spread.value,
            "constant_map_fidelity": (tally.original_spread if plan.reference else tally.spread).value,
            "contrast": clean["contrast"].mean(),
            "blank_maps": int(clean["blank"].sum()),
        },
        "convergence": {goal: tally.convergence(goal) for goal in plan.goals},
    }
    probe = plan.inputs.data.read(slice(checks.PROBED_IMAGES)).to(plan.inputs.model.device)
    results["checks"] = checks.model_checks(plan.arena, probe) + checks.result_checks(results, samples, plan.settings)
    if any(GOALS[goal].explanation == "match" for goal in plan.goals):
        results["checks"].append(checks.resolution_check(plan.arena, probe))
    results["verdict"] = verdict(results)
    classes = np.array(plan.inputs.classes)
    pictures = {key: classes[array] if key.endswith(".predictions") else array for key, array in tally.pictures.items()}
    return Record(results, _with_names(samples, plan.inputs), pictures)


def _with_names(samples: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    names = pd.Series([inputs.data.name(row) for row in range(len(inputs.data))], dtype="category")
    classes = pd.Series(inputs.classes, dtype="category")
    samples["image"] = names.array[samples["row"].to_numpy()]
    for column in ("label", "clean_prediction", "prediction"):
        samples[f"{column}_name"] = classes.array[samples[column].to_numpy()]
    first = ["row", "image", "goal", "label_name", "clean_prediction_name", "prediction_name"]
    return samples[first + [column for column in samples if column not in first]]


def _describe(plan: Plan) -> dict[str, Any]:
    arena = plan.arena
    layer = arena.model.explained_layer(plan.inputs.probe) if arena.explainer.uses_layer else None
    return (
        plan.inputs.describe()
        | {"explainer": arena.explainer.name, "layer": layer and str(layer), "grid": layer and layer.grid}
        | asdict(replace(plan.settings, target=arena.target.name, tau=arena.target.tau, steps=plan.settings.budget))
        | {"goals": plan.goals, "transfer": arena.by_transfer}
        | {"reference": plan.reference and plan.reference.model.fingerprint()[:12]}
    )


def _sweep(plan: Plan, swept: list[AttackSettings], main: Record, runner: Runner, progress: Progress) -> list[dict]:
    records = [main]
    for settings in swept:
        other = replace(plan, settings=settings, save_images=None)
        records.append(_record(other, runner(other, progress)))
    points = [
        {
            "eps": results["settings"]["eps"],
            **results["worst_case"],
            "noise": results["controls"]["noise"]["vulnerability"],
        }
        for results in (record.results for record in records)
    ]
    return sorted(points, key=lambda point: point["eps"])
