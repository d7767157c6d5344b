"""Running an audit's shards, here or on Ray."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from heatproof.attacks.api import chunks
from heatproof.auditing.shard import Plan, Shard
from heatproof.explainers.base import naming_images
from heatproof.models.inputs import Inputs, ready
from heatproof.runtime.cluster import Cluster
from heatproof.runtime.progress import Progress
from heatproof.runtime.state import isolated
from heatproof.settings.attack import AuditSettings
from heatproof.systems.module import ModuleSystem
from heatproof.systems.surrogate import Surrogate


@contextmanager
def runner(settings: AuditSettings) -> Iterator[Callable[..., Shard]]:
    if not settings.ray:
        yield _here
        return
    with closing(Cluster(settings.ray, settings.device or "auto", threads=1)) as cluster:
        yield partial(_on_ray, cluster)


def _here(plan: Plan, inputs: Inputs, progress: Progress) -> Shard:
    whole, count = Shard(), len(inputs.data)
    for rows, images, labels in chunks(inputs, plan.system.batch_size):

        def report(goal: str, done: float, rows: Tensor = rows) -> None:
            progress(goal, (int(rows[0]) + len(rows) * done) / count)

        with naming_images(inputs.data, rows, images):
            whole.merge(plan.audit(rows, images, labels, report))
    return whole


def _on_ray(cluster: Cluster, plan: Plan, inputs: Inputs, progress: Progress) -> Shard:
    """The images travel with their shard. Each worker makes its own faster copy of the model."""
    assert isinstance(plan.system, ModuleSystem)
    system, reference = (each and _without_copies(each, "cpu") for each in (plan.system, plan.reference))
    assert system
    shared = cluster.share(replace(plan, system=system, reference=reference))
    whole, pending = Shard(), deque[Any]()
    for chunk in chunks(replace(inputs, probe=inputs.probe.cpu()), system.batch_size):
        pending.append((chunk, cluster.call(_audit_shard, shared, *chunk)))
        while pending and (len(pending) >= cluster.slots or chunk[0][-1] == len(inputs.data) - 1):
            progress("on Ray", whole.spread.count / len(inputs.data))
            (rows, images, _), call = pending.popleft()
            with naming_images(inputs.data, rows, images):
                whole.merge(cluster.result(call))
    return whole


def _audit_shard(plan: Plan, rows: Tensor, images: Tensor, labels: Tensor | None, device: str, threads: int) -> Shard:
    torch.set_num_threads(threads)
    settings, images = plan.attacker.settings, images.to(device)
    assert isinstance(plan.system, ModuleSystem) and plan.system.gradient_check
    with isolated(settings.seed):
        model, explainer = ready(plan.system.model, device), plan.system.explainer
        system = ModuleSystem.build(model, explainer, images[:2], settings.tuned, plan.system.batch_size)
        system = system.checked_on(plan.system.gradient_check.images.to(device), plan.system.gradient_check.reach)
        plan = replace(plan, system=system, reference=plan.reference and _without_copies(plan.reference, device))
        return plan.audit(rows, images, None if labels is None else labels.to(device))


def _without_copies(system: ModuleSystem, device: str) -> ModuleSystem:
    model, check = ready(system.model, device), system.gradient_check
    check = check and replace(
        check, model=model, surrogate=Surrogate(model, system.explainer), images=check.images.cpu()
    )
    return replace(system, model=model, surrogates=(), gradient_check=check)
