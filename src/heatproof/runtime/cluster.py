"""Ray, started so that a local cluster talks to this machine only."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from heatproof.errors import InputError
from heatproof.runtime.plugins import USER_MODULE_PREFIX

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


def require_ray_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"Ray hands out the GPUs itself, so --device must be cpu or cuda, not {device}. "
            "To keep to some GPUs, set CUDA_VISIBLE_DEVICES before Ray starts."
        )


class Cluster:
    def __init__(self, address: str, device: str, threads: int) -> None:
        require_ray_device(device)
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
        if address == "local" and self.device == "cuda" and not resources.get("GPU"):  # its jobs would wait for ever
            self.close()
            raise InputError("Ray finds no GPU on this machine. Use --device cpu.")
        room = resources.get("GPU", 0) if self.device == "cuda" else resources.get("CPU", 0) // threads
        self.slots = 2 * max(8, int(room))  # more than fit, so that an autoscaler sees the demand

    def call(self, function: Any, *arguments: Any) -> Any:
        resources = {"num_cpus": self.threads, "num_gpus": int(self.device == "cuda"), "max_retries": RETRIES}
        return self.ray.remote(function).options(**resources).remote(*arguments, self.device, self.threads)

    def share(self, value: Any) -> Any:
        """Send a value once, for many calls."""
        for name, module in list(sys.modules.items()):
            if name.startswith(USER_MODULE_PREFIX):  # workers cannot import a user's file by this name
                self.ray.cloudpickle.register_pickle_by_value(module)
        return self.ray.put(value)

    def result(self, call: Any) -> Any:
        try:
            return self.ray.get(call)
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def close(self) -> None:
        self.ray.shutdown()
