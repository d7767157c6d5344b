"""Where jobs run: on Ray, or in one process for each of this machine's GPUs or groups of cores."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from heatproof.runtime.cluster import Cluster
from heatproof.runtime.devices import pick_device
from heatproof.speedups.allocator import keep_freed_memory
from heatproof.studies.jobs import Job
from heatproof.studies.store import JobStore
from heatproof.studies.work import run_job


class RayExecutor(Cluster):
    def submit(self, job: Job, store: JobStore) -> Future:
        return self.call(run_job, job, store).future()


class LocalExecutor:
    """Each slot is a pool of its own, so that a worker that dies takes only its own job with it."""

    def __init__(self, device: str, threads: int, workers: int | None) -> None:
        pick_device(device)
        gpus = range(torch.cuda.device_count()) if device in ("auto", "cuda") else ()
        devices = [f"cuda:{number}" for number in gpus] or [device]
        on_cpu = not gpus and device in ("auto", "cpu")
        self.slots = workers or (max(1, torch.get_num_threads() // threads) if on_cpu else len(devices))
        self._devices = [devices[slot % len(devices)] for slot in range(self.slots)]
        self._threads = threads
        self._pools: dict[int, ProcessPoolExecutor] = {}
        self._latest: dict[int, Future] = {}

    def submit(self, job: Job, store: JobStore) -> Future:
        slot = next(slot for slot in range(self.slots) if slot not in self._latest or self._latest[slot].done())
        if slot not in self._latest or isinstance(self._latest[slot].exception(), BrokenProcessPool):
            self._pools[slot] = worker()
        self._latest[slot] = self._pools[slot].submit(run_job, job, store, self._devices[slot], self._threads)
        return self._latest[slot]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)


def worker() -> ProcessPoolExecutor:
    """A fresh process, which starts with its first task."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)


def _start_worker() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    keep_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
