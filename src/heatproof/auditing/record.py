"""An audit's shards as results.json, samples.csv and pictures."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from heatproof.auditing.checks import result_checks, system_checks
from heatproof.auditing.radius import radius_levels
from heatproof.auditing.shard import Plan, Shard
from heatproof.auditing.summary import Summary
from heatproof.auditing.verdict import verdict
from heatproof.metrics.figures import figures_of
from heatproof.models.inputs import Inputs
from heatproof.results.audit import Audited, AuditResults, Stop
from heatproof.results.record import Check, Part, Record
from heatproof.runtime.devices import machine_facts
from heatproof.systems.module import ModuleSystem
from heatproof.systems.service import Service
from heatproof.systems.service_inputs import DEFAULT_QUERIES, ServiceInputs

NOT_OF_THE_RESULT = {"device", "ray", "batch_size", "limit", "sweep", "label", "window", "time"}


@dataclass(frozen=True)
class Recorder:
    plan: Plan
    inputs: Inputs | ServiceInputs

    def results(self, shard: Shard, stop: Stop | None = None) -> AuditResults:
        summary, goals = Summary(shard, self.plan.goals, stop), self.plan.goals
        digests = summary.clean_rows["digest"].to_numpy().tobytes() + summary.clean_rows["label"].to_numpy().tobytes()
        about = {"images": shard.spread.count, "data_hash": hashlib.sha256(digests).hexdigest()[:12]}
        results = AuditResults(
            kind="audit",
            settings=self._settings.model_copy(update=about),
            stop=stop,
            clean=summary.figures(summary.clean_rows, "clean"),
            goals={goal: summary.changed(goal) for goal in goals},
            worst_case=summary.figures(summary.worst_rows, "worst_case"),
            by_class=summary.by_class(self._class_names),
            without_shared=summary.without_shared(),
            controls=summary.controls(),
            convergence={goal: summary.convergence(goal) for goal in goals},
        )
        if self.plan.radius:
            results.radius = summary.radius(radius_levels(self.plan.attacker))
        results.checks = self._system_checks + result_checks(self.plan, shard, results)
        results.verdict = verdict(results)
        return results

    def record(self, shard: Shard, results: AuditResults) -> Record[AuditResults]:
        system, facts = self.plan.system, machine_facts(self.inputs.probe.device)
        if isinstance(system, Service):
            facts |= {"queries": system.spent, "new_queries": system.paid, "failed_calls": system.failures}
        elif isinstance(system, ModuleSystem):
            facts |= {"speedups": getattr(system.surrogate.model, "speedups", [])}
        results.run = Part.of(**facts, batch_size=system.batch_size)
        names: dict[str, Callable[[int], str]] = {
            "predictions": self._class_names.__getitem__,
            "rows": self.inputs.data.name,
            "goals": self.plan.goals.__getitem__,
        }
        pictures = {
            key: np.array([names[part](int(each)) for each in array])
            if (part := key.split(".")[-1]) in names
            else array
            for key, array in shard.pictures.items()
        }
        return Record(results, self._samples(Summary(shard, self.plan.goals, results.stop)), pictures)

    @cached_property
    def _system_checks(self) -> list[Check]:
        return system_checks(self.plan)

    @property
    def _class_names(self) -> list[str]:
        """A service that answers bare labels may turn out to have more classes than the data."""
        known = self.inputs.classes
        return [*known, *map(str, range(len(known), getattr(self.plan.system, "classes", 0)))]

    @cached_property
    def _settings(self) -> Audited:
        plan, attacker, recipe = self.plan, self.plan.attacker, self.plan.attacker.settings.recipe
        chosen = self._how_it_is_reached() | {
            "recipe": os.path.basename(recipe) if isinstance(recipe, str) else type(recipe).__name__,
            "eps": attacker.eps,
            "steps": attacker.steps,
            "target": attacker.target.name,
            "tau": attacker.target.tau,
            "goals": plan.goals,
            "reference": plan.reference and plan.reference.model.fingerprint()[:12],
        }
        given = attacker.settings.model_dump(exclude={*chosen, *NOT_OF_THE_RESULT})
        return Audited.model_validate(self.inputs.describe() | given | chosen)

    def _how_it_is_reached(self) -> dict[str, object]:
        system = self.plan.system
        if not isinstance(system, ModuleSystem):
            about = {"explainer": "the service", "search": "by queries alone", "transfer": False, "service": True}
            return about | {"queries": self.plan.attacker.settings.queries or DEFAULT_QUERIES}
        explained = system.surrogate.explainer.uses_layer and not (system.by_transfer or system.explainer.masking)
        layer = system.model.explained_layer(self.inputs.probe) if explained else None
        about = {"explainer": system.explainer.name, "search": system.route, "transfer": system.by_transfer}
        return about | {"layer": layer and str(layer), "grid": layer and layer.grid}

    def _samples(self, summary: Summary) -> pd.DataFrame:
        """A row for each image and goal, with the image's own figures repeated in each."""
        tables = [summary.shard.table(goal).assign(goal=goal) for goal in self.plan.goals]
        own = [figure.column for figure in figures_of("clean") if not figure.measure]
        clean = summary.clean_rows.filter([*own, "stable_radius", "undisguised_radius"])
        samples = pd.concat(tables, ignore_index=True).join(clean, on="row")
        flags = [f.flag for f in figures_of("goals") if f.flag in samples and samples[f.flag].dtype != bool]
        samples[flags] = samples[flags].astype("boolean")
        samples["image"] = (
            samples["row"].map({row: self.inputs.data.name(row) for row in clean.index}).astype("category")
        )
        classes = pd.Series(self._class_names, dtype="category").array
        for column in ("label", "clean_prediction", "prediction"):
            samples[f"{column}_name"] = classes[samples[column].to_numpy()]
        first = ["row", "image", "goal", "label_name", "clean_prediction_name", "prediction_name"]
        return samples[first + [column for column in samples if column not in first]]
