"""Naming each job by a hash of all that its result depends on."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from heatproof.data.sources import is_standard, open_data
from heatproof.defenses.table import get_defense
from heatproof.errors import InputError
from heatproof.explainers.table import get_explainer
from heatproof.extraction.methods import METHODS
from heatproof.models.zoo import HUBS, runs_user_code
from heatproof.runtime.plugins import imported_files, source_file
from heatproof.runtime.state import isolated
from heatproof.settings.study import ModelTable, Study
from heatproof.studies.estimate import model_and_probe
from heatproof.studies.executors import worker
from heatproof.studies.jobs import Job, list_jobs
from heatproof.studies.store import file_digest

VERSIONS = {"train": 1, "search-defense": 5, "harden": 3, "search-attack": 3, "audit": 4, "leak": 3}
"""Raise one when a change makes that kind's stored results stale."""
HUB_VERSION = 2
"""The same, for every job on a hub's model."""
PAPER_RECIPE_VERSION = 2
"""The same, for training with a published recipe."""
MODEL_KEYS = {"model", "weights", "mean", "std", "layer", "classes", "size", "train", "train_epochs"}
"""Stored keys include these even where they are not given."""
FILE_KEYS = ("model", "weights", "defense", "explainer", "target", "recipe")


def expand(study: Study) -> list[Job]:
    """The study's jobs with their keys. Two may share a key, and then a result. A missing input is named now."""
    jobs, contents, data_contents = list_jobs(study), cache(_contents), cache(_data_contents)
    imports = cache(_imports)
    with worker() as fresh:  # this process may hold an older import of the user's files
        behaviour = cache(lambda model, explainer: fresh.submit(_behaviour, model, explainer).result())
        for job in jobs:
            named = (MODEL_KEYS | job.model.model_fields_set) - {"data", "test_data"}
            settings = job.model.model_dump(include=named) | job.settings
            versions = [VERSIONS[job.kind], *(METHODS[name].version for name in settings.get("methods", ()))]
            versions += [get_defense(settings["defense"]).version] if "defense" in settings else []
            versions += [HUB_VERSION] if job.model.model.partition(":")[0] in HUBS else []
            versions += [PAPER_RECIPE_VERSION] if "defense" in settings and settings.get("recipe") == "paper" else []
            if settings.get("unlabelled"):
                settings["unlabelled"] = data_contents(settings["unlabelled"], "train", None)
            if settings.get("backbone"):
                settings["backbone"] = [contents("model", name) for name in settings["backbone"]]
            splits = {"audit": ["test"], "leak": ["test", "train"]}.get(job.kind, ["train"])
            described = {
                "job": [job.kind, versions, job.seed],
                "settings": settings | {key: contents(key, settings[key]) for key in FILE_KEYS if settings.get(key)},
                "data": [data_contents(job.data(split), split, job.model.window) for split in splits],
                "needs": {role: needed.key for role, needed in job.needs.items()},
            }
            explainer = settings["explainer"] if _is_code("explainer", settings.get("explainer", "")) else None
            if explainer or _is_code("model", job.model.model):
                described["behaviour"] = behaviour(job.model, explainer)
            code = [settings[key] for key in ("defense", "recipe") if _is_code(key, settings.get(key, ""))]
            if imported := [digest for name in code for digest in imports(name)]:
                described["imports"] = imported
            job.key = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:20]
    return jobs


def _is_code(key: str, name: str) -> bool:
    return ":" in name and not Path(name).is_file() and (key != "model" or runs_user_code(name))


def _contents(key: str, name: str) -> str:
    """A file counts by what is in it, not by where it is."""
    is_code = _is_code(key, name)
    path = source_file(name) if is_code else Path(name)
    if path is None or not (is_code or path.is_absolute()):
        return name
    if not path.is_file():
        raise InputError(f"The {key} file {path} does not exist.")
    return file_digest(path) + (name.rpartition(":")[2] if is_code else "")


def _imports(name: str) -> list[str]:
    """A defense or an attack cannot be probed as cheaply as a model, so the files that it imports count instead."""
    with worker() as fresh:
        return sorted(map(file_digest, fresh.submit(imported_files, name).result()))


def _data_contents(source: str, split: str, window: tuple[float, float] | None) -> str:
    if is_standard(source):
        return f"{source.partition(':')[0]} {split}"
    data = open_data(source, split=split, window=window, need_labels=False)
    return f"{data.fingerprint()} {data.classes}"


def _behaviour(table: ModelTable, explainer: str | None) -> list[Any]:
    """What a user's code does, which may change with a file that it imports.

    The numbers are few and rounded, so that another machine's last digits seldom change the key.
    """
    torch.set_num_threads(1)
    with isolated():
        _, model, images = model_and_probe(table, 4)
        logits = model(images).detach().float()
        highest = logits.topk(min(4, logits.shape[1])).values
        scale = logits.abs().max().clamp_min(1e-30)
        numbers = [highest / scale, logits[:, :4] / scale, scale.log()]
        if explainer:
            numbers.append(F.adaptive_avg_pool2d(get_explainer(explainer)(model, images).maps, 3))
        return [model.fingerprint(), *((1000 * each).round().long().tolist() for each in numbers)]
