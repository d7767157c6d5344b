"""Running an audit's shards, here or on Ray, unless they are stored already."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from heatproof.auditing.shard import Plan, Shard
from heatproof.auditing.stored_shards import StoredShards, read_shard, write_shard
from heatproof.explainers.base import naming_images
from heatproof.models.inputs import Inputs, ready
from heatproof.runtime.cluster import Cluster
from heatproof.runtime.progress import Progress
from heatproof.runtime.state import isolated
from heatproof.systems.module import ModuleSystem
from heatproof.systems.service_inputs import ServiceInputs
from heatproof.systems.surrogate import Surrogate


def audit_shards(
    plan: Plan,
    inputs: Inputs | ServiceInputs,
    chunks: Iterator[Tensor],
    progress: Progress,
    workdir: Path | None = None,
    cluster: Cluster | None = None,
) -> Iterator[Shard]:
    """One for each chunk of row numbers, in order. `progress` is told how many images are done."""
    data, done = inputs.data, 0
    # A service's answers are stored one by one, and its search replays from those.
    store = StoredShards.of(workdir, plan, inputs.probe) if workdir and isinstance(inputs, Inputs) else None
    shared = cluster.share(_for_workers(plan)) if cluster else None

    def start(rows: Tensor) -> Callable[[], Shard]:
        images = data.read(rows, "cpu" if cluster else inputs.probe.device)
        chunk = rows, images, None if data.labels is None else data.labels[rows].to(images.device)
        path = store.path(*chunk) if store else None
        if path and (stored := read_shard(path)):
            return lambda: stored
        if cluster:
            compute = partial(cluster.result, cluster.call(_audit_on_worker, shared, *chunk))
        else:
            compute = partial(plan.audit, *chunk, lambda goal, share: progress(goal, done + share * len(rows)))

        def finish() -> Shard:
            with naming_images(data, rows, images):
                shard = compute()
            if path:
                write_shard(shard, path)
            return shard

        return finish

    pending = deque[Callable[[], Shard]]()
    while True:
        while len(pending) < (cluster.slots if cluster else 1) and (rows := next(chunks, None)) is not None:
            pending.append(start(rows))
        if not pending:
            return
        progress("on Ray" if cluster else plan.goals[0], done)
        yield (shard := pending.popleft()())
        done += shard.spread.count


def _for_workers(plan: Plan) -> Plan:
    """The images travel with their shard, and each worker makes its own faster copy of the model."""
    assert isinstance(plan.system, ModuleSystem)
    reference = plan.reference and _without_copies(plan.reference, "cpu")
    return replace(plan, system=_without_copies(plan.system, "cpu"), reference=reference)


def _audit_on_worker(
    plan: Plan, rows: Tensor, images: Tensor, labels: Tensor | None, device: str, threads: int
) -> Shard:
    torch.set_num_threads(threads)
    sent, settings, images = plan.system, plan.attacker.settings, images.to(device)
    assert isinstance(sent, ModuleSystem) and sent.gradient_check
    with isolated(settings.seed):
        system = ModuleSystem.build(
            ready(sent.model, device), sent.explainer, images[:2], settings.tuned, sent.batch_size
        )
        system = system.checked_on(sent.gradient_check.images.to(device), sent.gradient_check.reach)
        plan = replace(plan, system=system, reference=plan.reference and _without_copies(plan.reference, device))
        return plan.audit(rows, images, None if labels is None else labels.to(device))


def _without_copies(system: ModuleSystem, device: str) -> ModuleSystem:
    model, check = ready(system.model, device), system.gradient_check
    plain = Surrogate(model, system.explainer)
    check = check and replace(check, model=model, surrogate=plain, images=check.images.cpu())
    return replace(system, model=model, surrogates=(), gradient_check=check)
