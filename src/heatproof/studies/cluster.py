"""The same jobs on Ray, and one large audit in shards."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from heatproof.attacks.api import BATCHES_PER_CAMPAIGN, build_arena
from heatproof.auditing.audit import Plan, Runner, run_plan
from heatproof.auditing.tally import Tally
from heatproof.errors import InputError
from heatproof.models.inputs import prepare, ready
from heatproof.runtime.plugins import USER_MODULE_PREFIX
from heatproof.runtime.progress import Progress, silent
from heatproof.runtime.state import isolated
from heatproof.studies.jobs import Job
from heatproof.studies.store import JobStore
from heatproof.studies.work import run_job

RETRIES = 3
"""For a worker or node that dies. A job that raises is not tried again."""


@contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray cluster started in here talks to this machine only. Enter it before Ray is first imported."""
    # Without the second, Ray swaps loopback for the machine's public address.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray._private.node import Node

    # Even with the dashboard and usage reports off, the API server asks cloud metadata addresses where it runs.
    with patch.object(Node, "start_api_server", lambda node, **_: None):
        yield


class RayExecutor:
    def __init__(self, address: str, device: str, threads: int) -> None:
        if find_spec("ray") is None:
            raise InputError("--ray needs the `ray` extra. Run: pip install ray")
        with on_loopback() if address == "local" else nullcontext():
            import ray

            options = {"_node_ip_address": "127.0.0.1", "include_dashboard": False} if address == "local" else {}
            try:
                ray.init(address, logging_level="error", log_to_driver=False, **options)
            except (OSError, ValueError, RuntimeError) as error:
                raise InputError(f"Could not reach Ray at {address}: {error}") from error
        self.ray, self.threads, resources = ray, threads, ray.cluster_resources()
        self.device = "cuda" if device == "cuda" or (device == "auto" and resources.get("GPU")) else "cpu"
        room = resources.get("GPU", 0) if self.device == "cuda" else resources.get("CPU", 0) // threads
        self.slots = 2 * max(8, int(room))  # more than fit, so that an autoscaler sees the demand

    def call(self, function: Any, *arguments: Any) -> Any:
        resources = {"num_cpus": self.threads, "num_gpus": int(self.device == "cuda"), "max_retries": RETRIES}
        return self.ray.remote(function).options(**resources).remote(*arguments, self.device, self.threads)

    def submit(self, job: Job, store: JobStore) -> Future:
        return self.call(run_job, job, store).future()

    def close(self) -> None:
        self.ray.shutdown()


@contextmanager
def sharded(address: str, device: str) -> Iterator[Runner]:
    """An audit's runner that spreads it over Ray. The images travel with their shard."""
    executor = RayExecutor(address, device, threads=1)

    def run(plan: Plan, progress: Progress) -> Tally:
        ray, data, arena = executor.ray, plan.inputs.data, plan.arena
        for name, module in list(sys.modules.items()):
            if name.startswith(USER_MODULE_PREFIX):  # workers cannot import a user's file by this name
                ray.cloudpickle.register_pickle_by_value(module)
        aim = plan.settings.target_class
        settings = replace(plan.settings, target=arena.target.map.cpu(), tau=arena.target.tau)
        settings = replace(settings, target_class=None if aim is None else plan.inputs.class_number(aim))
        models = [each and each.model.on(torch.device("cpu")) for each in (arena, plan.reference)]
        shared = ray.put((*models, arena.explainer, settings, plan.goals, plan.save_images, arena.batch_size))
        tally, pending = Tally(), deque[Any]()
        for rows, images in data.batches(arena.batch_size * BATCHES_PER_CAMPAIGN):
            labels = None if data.labels is None else data.labels[rows]
            pending.append(executor.call(_audit_shard, shared, images, labels, int(rows[0])))
            while pending and (len(pending) >= executor.slots or rows[-1] == len(data) - 1):
                progress("on Ray", tally.spread.count / len(data))
                tally.merge(ray.get(pending.popleft()))
        return tally

    try:
        yield run
    finally:
        executor.close()


def _audit_shard(shared: Any, images: Any, labels: Any, first_row: int, device: str, threads: int) -> Tally:
    model, reference, explainer, settings, goals, save_images, batch_size = shared
    torch.set_num_threads(threads)
    with isolated(settings.seed):
        inputs = prepare(model, images, labels, device=device)
        inputs = replace(inputs, classes=tuple(map(str, range(len(inputs.classes)))))
        arena = build_arena(inputs, explainer, settings, batch_size=batch_size)
        arena = replace(arena, target=replace(arena.target, map=settings.target))  # as it is, not rescaled
        original = reference and replace(arena, model=ready(reference, device))
        return run_plan(Plan(inputs, arena, settings, goals, original, save_images), silent, first_row)
