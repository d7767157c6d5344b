"""A study as jobs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from heatproof.attacks.goals import GOALS
from heatproof.defenses.table import get_defense
from heatproof.errors import InputError
from heatproof.settings.attack import AuditSettings
from heatproof.settings.harden import HardenSettings
from heatproof.settings.study import AuditTable, DefenseTable, ModelTable, Options, Study

MOST_JOBS = 10_000

_HARDEN: Options = {"recipe": "auto", "explainer": "gradcam", "goal": "po", "target": "square"}
_HARDEN |= dict.fromkeys(["attack_steps", "epochs", "lr"])
_LEAK: Options = {
    "methods": ["joint"],
    "explainer": "gradcam",
    "scores": False,
    "poison_scores": False,
    "map_queries": 10,
}
_LEAK |= {"serve": [], "budget_shares": [], "repeats": 3, "pretrain_epochs": [3], "adversary": "disjoint"}
_LEAK |= {"map_queries": 10} | dict.fromkeys(["queries", "explainer_samples", "build_maps", "epochs", "images"])
_AUDIT = {"recipe": "auto", "steps": None}
SPELLED_OUT: dict[str, Options] = {"train": {}, "leak": _LEAK, "audit": _AUDIT, "search-attack": _AUDIT}
SPELLED_OUT |= {"harden": _HARDEN, "search-defense": _HARDEN}
"""The defaults that stored keys include. Other options count only where given, so a new one changes no key."""


@dataclass(eq=False)
class Job:
    kind: str
    model: ModelTable
    seed: int
    options: Options
    needs: dict[str, "Job"]
    """By role: the `model` to start from, the `reference` for Fid, or the result of a `search`."""
    labels: dict[str, str | None]
    """Where the result belongs in the tables. Not part of the key."""
    key: str = ""

    @property
    def settings(self) -> Options:
        return SPELLED_OUT[self.kind] | self.options

    def data(self, split: str) -> str:
        return self.model.test_data or self.model.data if split == "test" else self.model.data

    def __str__(self) -> str:
        return f"{self.kind} ({', '.join(filter(None, self.labels.values()))}, seed {self.seed})"


def list_jobs(study: Study) -> list[Job]:
    """Every job, each after those that it needs, and as yet without its key."""
    jobs: list[Job] = []
    for (name, model), seed in product(study.models.items(), dict.fromkeys(study.seeds)):
        for job in _jobs_of(study, Job("train", model, seed, {}, {}, {"model": name})):
            jobs.append(job)
            if len(jobs) > MOST_JOBS:
                raise InputError(f"The study is past the limit of {MOST_JOBS:,} jobs. Use fewer models or seeds.")
    if not jobs:
        raise InputError("The study has nothing to do. Give it goals to audit, or an [extraction] table.")
    return jobs


def _jobs_of(study: Study, training: Job) -> Iterator[Job]:
    """For one model and seed."""
    original = {"model": training} if training.model.train else {}
    goals = list(GOALS if study.audit.goals is None else dict.fromkeys(study.audit.goals))

    def tests(subject: Job, goals: list[str]) -> Iterator[Job]:
        yield from _audits(study.audit, subject, {"reference": training} if original else {}, goals)
        for title, table in study.extraction.items():
            yield replace(subject, kind="leak", options=table.given(), labels=subject.labels | {"extraction": title})

    yield from original.values()
    yield from tests(replace(training, needs=original, labels=training.labels | {"defense": "none"}), goals)
    for name, defense in study.defenses.items():
        start = replace(training, needs=original, labels=training.labels | {"defense": name})
        for job in _hardenings(study.audit, defense, start):
            yield job
            if job.kind == "harden":
                own_goal = defense.own_goal_only and job.options.get("goal")
                yield from tests(replace(job, needs={"model": job}), [own_goal] if own_goal else goals)


def _hardenings(audit: AuditTable, defense: DefenseTable, start: Job) -> Iterator[Job]:
    aimed = get_defense(defense.defense).takes_goal
    audited = audit.eps if audit.eps and audit.norm == "linf" else 8 / 255
    eps = {"eps": None if "max_accuracy_drop" in defense.model_fields_set else audited}
    for goal in dict.fromkeys(defense.goals) if aimed else [None]:
        for target in dict.fromkeys(defense.targets) if goal and GOALS[goal].explanation == "match" else [None]:
            aim = {name: value for name, value in (("goal", goal), ("target", target)) if value}
            options = eps | defense.given(HardenSettings) | aim | {"limit": defense.images}
            labels = start.labels | {"trained_goal": goal, "trained_target": target and Path(target).name}
            job = replace(start, kind="harden", options=options, labels=labels)
            if defense.search_trials and aimed:
                search: Options = {"trials": defense.search_trials, "epochs": defense.search_epochs, "lr": None}
                search |= {"audit_images": audit.search_images, "audit_steps": audit.steps}
                yield (first := replace(job, kind="search-defense", options=options | search))
                job.needs = job.needs | {"search": first}
            yield job


def _audits(audit: AuditTable, subject: Job, reference: dict[str, Job], goals: list[str]) -> Iterator[Job]:
    groups = [[goal] for goal in goals] if audit.search_trials else [goals] * bool(goals)
    explainers, targets, strategies = map(dict.fromkeys, (audit.explainers, audit.targets or [None], audit.strategies))
    for explainer, target, strategy, group in product(explainers, targets, strategies, groups):
        chosen = {"explainer": explainer, "target": target, "strategy": strategy}
        options = {name: value for name, value in audit.given(AuditSettings).items() if name != "goals"} | chosen
        labels = subject.labels | {name: value and Path(value).name for name, value in chosen.items()}
        needs = subject.needs | reference
        if audit.search_trials and group != ["po"]:
            search = {"goal": group[0], "trials": audit.search_trials, "limit": audit.search_images}
            search["steps"] = audit.search_steps or audit.steps
            needs["search"] = replace(
                subject, kind="search-attack", options=options | search, labels=labels | {"goal": group[0]}
            )
            yield needs["search"]
        options |= {"goals": group, "limit": audit.images}
        yield replace(subject, kind="audit", options=options, needs=needs, labels=labels)
