"""One audit, shard by shard, until the images, the time or the doubt run out."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from heatproof.attacks.api import BATCHES_AT_ONCE
from heatproof.attacks.goals import GOALS
from heatproof.auditing.record import Recorder
from heatproof.auditing.runners import audit_shards
from heatproof.auditing.shard import Plan, Shard
from heatproof.auditing.summary import Summary
from heatproof.auditing.verdict import describe_eps, is_decided
from heatproof.models.inputs import Inputs
from heatproof.results.audit import AuditResults, Stop
from heatproof.results.gate import Condition
from heatproof.results.record import Figures, Record
from heatproof.runtime.cluster import Cluster
from heatproof.runtime.progress import Progress
from heatproof.settings.attack import AuditSettings
from heatproof.systems.module import ModuleSystem
from heatproof.systems.service_inputs import ServiceInputs

FEWEST_IMAGES, QUICK_STEPS = 8, 20
QUICK_GOALS = {"disguise": "ep", "move": "pp-untargeted"}


@dataclass
class AuditRun:
    plan: Plan
    inputs: Inputs | ServiceInputs
    settings: AuditSettings
    progress: Progress
    gates: Sequence[Condition] = ()
    workdir: Path | None = None
    cluster: Cluster | None = None
    deadline: float | None = None
    """By `time.perf_counter`."""
    interruptible: bool = True
    """Ctrl-C ends it with a report. Where more audits would follow, it ends them all instead."""
    looks: int = field(default=0, init=False)
    finished: int = field(default=0, init=False)
    standing: str = field(default="", init=False)

    def __call__(self) -> Record[AuditResults]:
        order = self.inputs.data.balanced_order(self.settings.seed)
        if self.settings.until_decided and (quick := self._quick_look(order)):
            return quick
        recorder, whole, reason, looked_at = Recorder(self.plan, self.inputs), Shard(), None, 0
        try:
            for shard in self._shards(self.plan, self._chunks(order)):
                whole = Shard().merge(whole).merge(shard)  # anew, so that Ctrl-C cannot leave it half merged
                self.finished = whole.spread.count
                if 1.25 * looked_at <= whole.spread.count < len(order):
                    results, looked_at = self._look(recorder, whole, "decided"), whole.spread.count
                    if self.settings.until_decided and self._is_decided(results):
                        return self._with_sweep(recorder.record(whole, results), whole)
            reason = "time" if whole.spread.count < len(order) else "complete" if self.settings.until_decided else None
        except KeyboardInterrupt:
            if not (whole.spread.count and self.interruptible):
                raise
            reason = "interrupt"
        results = self._look(recorder, whole, reason) if reason else recorder.results(whole)
        return self._with_sweep(recorder.record(whole, results), whole)

    def _quick_look(self, order: Tensor) -> Record[AuditResults] | None:
        """A few steps on a few images are enough for most undefended models. They can only ever show weakness."""
        system, attacker = self.plan.system, self.plan.attacker
        goals = [
            goal for threat, goal in QUICK_GOALS.items() if any(threat in GOALS[g].threats for g in self.plan.goals)
        ]
        by_goal = any(gate.path.startswith("goals.") for gate in self.gates)
        extras = self.plan.radius or self.plan.save_images or self.settings.sweep or attacker.settings.recipe != "auto"
        if not isinstance(system, ModuleSystem) or not goals or by_goal or extras:
            return None
        system = replace(system, gradient_check=None)
        attacker = replace(attacker, steps=min(QUICK_STEPS, attacker.steps), hasty=True)
        plan = replace(self.plan, system=system, attacker=attacker, goals=goals)
        (shard,) = audit_shards(plan, self.inputs, iter([order[:FEWEST_IMAGES]]), lambda *_: None, self.workdir)
        recorder = Recorder(plan, self.inputs)
        results = self._look(recorder, shard, "decided", bounds=True)
        return recorder.record(shard, results) if self._is_decided(results) else None

    def _look(self, recorder: Recorder, shard: Shard, reason: str, bounds: bool = False) -> AuditResults:
        self.looks += 1
        stop = Stop(reason=reason, planned=len(self.inputs.data), look=self.looks, bounds=bounds)
        results = recorder.results(shard, stop)
        self.standing = f" ({results.verdict.level} after {shard.spread.count:,} images)"
        return results

    def _is_decided(self, results: AuditResults) -> bool:
        return all(gate.is_decided(results) for gate in self.gates) if self.gates else is_decided(results)

    def _chunks(self, order: Tensor) -> Iterator[Tensor]:
        """Shards start small, so that there is soon something to show, and double up to the size that runs fastest."""
        most, started, at = self.plan.system.batch_size * BATCHES_AT_ONCE, time.perf_counter(), 0
        first = FEWEST_IMAGES if self.settings.until_decided or self.deadline else max(FEWEST_IMAGES, most // 4)
        while at < len(order):
            size = min(most, max(first, at))
            if self.deadline and self.finished:
                rate = self.finished / (time.perf_counter() - started)
                size = min(size, int(rate * (self.deadline - time.perf_counter())) - (at - self.finished))
                if size < 2:
                    return
            size += len(order) - at - size == 1  # a map needs another to be shuffled with
            yield order[at : at + size]
            at += size

    def _shards(self, plan: Plan, chunks: Iterator[Tensor]) -> Iterator[Shard]:
        def report(goal: str, images: float) -> None:
            self.progress(goal + self.standing, images / len(self.inputs.data))

        return audit_shards(plan, self.inputs, chunks, report, self.workdir, self.cluster)

    def _with_sweep(self, record: Record[AuditResults], main: Shard) -> Record[AuditResults]:
        """The same images at the other values of ε."""
        attacker, stop = self.plan.attacker, record.results.stop
        if not {*self.settings.sweep} - {attacker.eps} or (stop and stop.reason == "interrupt"):
            return record
        rows, points = torch.tensor(main.table("clean")["row"].tolist()), list[Figures]()
        for eps in sorted({attacker.eps, *self.settings.sweep}):
            plan, whole = (
                replace(self.plan, attacker=replace(attacker, eps=eps), save_images=None, radius=False),
                Shard(),
            )
            self.standing = f", again at ε = {describe_eps(eps, self.settings.norm)}"
            chunks = iter(rows.split(plan.system.batch_size * BATCHES_AT_ONCE))
            for shard in [main] if eps == attacker.eps else self._shards(plan, chunks):
                whole.merge(shard)
            summary = Summary(whole, plan.goals, stop)
            about = {"eps": eps, "noise": summary.changed("noise")["vulnerability"]}
            points.append(summary.figures(summary.worst_rows, "worst_case").model_copy(update=about))
        record.results.sweep = points
        return record
