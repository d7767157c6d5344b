"""A study as jobs, each named by a hash of all that its result depends on."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

from heatproof.attacks.goals import GOALS
from heatproof.data.sources import is_standard, open_data
from heatproof.defenses.table import get_defense
from heatproof.errors import InputError
from heatproof.extraction.methods import METHODS
from heatproof.models.zoo import runs_user_code
from heatproof.runtime.plugins import source_file
from heatproof.studies.spec import Defense, Model, Study

VERSIONS = {"train": 1, "search-defense": 3, "harden": 2, "search-attack": 2, "audit": 3, "leak": 2}
"""Raise one when a change makes that kind's stored results stale."""


@dataclass(frozen=True, eq=False)
class Job:
    kind: str
    model: Model
    seed: int
    settings: dict[str, Any]
    needs: dict[str, "Job"]
    """By role: the `model` to start from, the `reference` for Fid, or the result of a `search`."""
    labels: dict[str, Any] = field(default_factory=dict)
    """Where the result belongs in the tables. Not part of the key."""

    @cached_property
    def key(self) -> str:
        model = self.model.model_dump(exclude={"data", "test_data"})
        splits = {"audit": ["test"], "leak": ["test", "train"]}.get(self.kind, ["train"])
        versions = [VERSIONS[self.kind], *(METHODS[name].version for name in self.settings.get("methods", ()))]
        if "defense" in self.settings:
            versions.append(get_defense(self.settings["defense"]).version)
        described = {
            "job": [self.kind, versions, self.seed],
            "settings": {name: _contents(name, value) for name, value in (model | self.settings).items()},
            "data": [_data_contents(data_source(self.model, split), split) for split in splits],
            "needs": {role: job.key for role, job in self.needs.items()},
        }
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:20]

    def __str__(self) -> str:
        details = [str(value) for value in self.labels.values() if value is not None]
        return f"{self.kind} ({', '.join(details)}, seed {self.seed})"


def data_source(model: Model, split: str) -> str:
    return model.test_data or model.data if split == "test" else model.data


def expand(study: Study) -> list[Job]:
    """Every job, each after those that it needs. Two may share a key, and then a result."""
    _data_contents.cache_clear()
    ordered: dict[Job, None] = {}

    def add(job: Job) -> None:
        for needed in job.needs.values():
            add(needed)
        ordered[job] = None

    for (name, model), seed in product(study.models.items(), study.seeds):
        labels: dict[str, Any] = {"model": name}
        original = {"model": Job("train", model, seed, {}, {}, labels)} if model.train else {}
        subjects = [(labels | {"defense": "none"}, original, study.audit.goals)]
        subjects += [
            each for item in study.defenses.items() for each in _hardened(study, *item, model, seed, labels, original)
        ]
        for place, subject, goals in subjects:
            reference = {"reference": original["model"]} if original else {}
            for job in (*subject.values(), *_audits(study, model, seed, place, subject, reference, goals)):
                add(job)
            for title, extraction in study.extraction.items():
                add(Job("leak", model, seed, extraction.model_dump(), subject, place | {"extraction": title}))
    for job in ordered:
        _ = job.key  # reads the inputs, so that a missing one is named before any work
    return list(ordered)


def _hardened(
    study: Study, name: str, defense: Defense, model: Model, seed: int, labels: dict[str, Any], original: dict[str, Job]
) -> Iterator[tuple[dict[str, Any], dict[str, Job], list[str]]]:
    aimed = get_defense(defense.defense).takes_goal
    for goal in dict.fromkeys(defense.goals) if aimed else [None]:
        targeted = goal is not None and GOALS[goal].explanation == "match"
        for target in dict.fromkeys(defense.targets) if targeted else [None]:
            place = labels | {"defense": name, "trained_goal": goal, "trained_target": target and Path(target).name}
            settings = defense.model_dump(include={"defense", "recipe", "explainer", "attack_steps"})
            settings |= {
                "goal": goal or "po",
                "target": target or "square",
                "eps": study.audit.eps,
                "limit": defense.images,
            }
            needs = dict(original)
            if defense.search_trials and aimed:
                search: dict[str, Any] = {"trials": defense.search_trials, "epochs": defense.search_epochs}
                search |= {"audit_images": study.audit.search_images, "audit_steps": study.audit.steps}
                needs["search"] = Job("search-defense", model, seed, settings | search, original, place)
            job = Job("harden", model, seed, settings | {"epochs": defense.epochs, "lr": defense.lr}, needs, place)
            yield place, {"model": job}, [goal] if goal and defense.own_goal_only else study.audit.goals


def _audits(
    study: Study,
    model: Model,
    seed: int,
    labels: dict[str, Any],
    subject: dict[str, Job],
    reference: dict[str, Job],
    goals: list[str],
) -> Iterator[Job]:
    audit = study.audit
    groups = [[goal] for goal in goals] if audit.search_trials else [goals] * bool(goals)
    explainers, targets, strategies = map(dict.fromkeys, (audit.explainers, audit.targets, audit.strategies))
    for explainer, target, strategy, group in product(explainers, targets, strategies, groups):
        settings: dict[str, Any] = {
            "explainer": explainer,
            "target": target,
            "strategy": strategy,
            "recipe": audit.recipe,
            "eps": audit.eps,
        }
        place = labels | {"explainer": Path(explainer).name, "target": Path(target).name, "strategy": strategy}
        needs = subject | reference
        if audit.search_trials and group != ["po"]:
            search = {"goal": group[0], "trials": audit.search_trials, "limit": audit.search_images}
            search["steps"] = audit.search_steps or audit.steps
            needs["search"] = Job("search-attack", model, seed, settings | search, subject, place | {"goal": group[0]})
        settings |= {"goals": group, "steps": audit.steps, "limit": audit.images}
        yield Job("audit", model, seed, settings, needs, place)


def _contents(name: str, value: Any) -> Any:
    """A file counts by what is in it, not by where it is."""
    if name not in ("model", "weights", "defense", "explainer", "target") or value is None:
        return value
    is_code = ":" in value and not Path(value).is_file() and (name != "model" or runs_user_code(value))
    path = source_file(value) if is_code else Path(value)
    if path is None or not (is_code or path.is_absolute()):
        return value
    if not path.is_file():
        raise InputError(f"The {name} file {path} does not exist.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() + (value.rpartition(":")[2] if is_code else "")


@cache
def _data_contents(source: str, split: str) -> str:
    if is_standard(source):
        return f"{source.partition(':')[0]} {split}"
    data = open_data(source, split=split)
    return f"{data.fingerprint()} {data.classes}"
