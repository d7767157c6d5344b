"""PyTorch's global state, set for a call and put back after it."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from heatproof.errors import InputError
from heatproof.runtime.randomness import reseed

_lock = threading.Lock()
_calls: list[ExitStack] = []
_attention: list[ExitStack] = []


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run seeded, with gradients and in true float32, whatever the caller had, and put it all back."""
    if not isinstance(seed, Integral):
        raise InputError(f"The seed must be a whole number, but is {seed!r}.")
    with (
        _for_all_threads(_calls, partial(_seed_generators, seed), _use_full_precision),
        torch.inference_mode(False),
        torch.enable_grad(),
        # An autocast inside this one would otherwise keep its first copy of the weights through all of training.
        torch.autocast("cpu", enabled=False, cache_enabled=False),
        torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
    ):
        yield


def unfused_attention() -> AbstractContextManager[None]:
    """The fused attention kernels have no second derivative."""
    return _for_all_threads(_attention, lambda undo: undo.enter_context(sdpa_kernel(SDPBackend.MATH)))


@contextmanager
def _for_all_threads(saved: list[ExitStack], *changes: Callable[[ExitStack], None]) -> Iterator[None]:
    """Threads end in any order, so each undoes the newest changes, not its own. The last restores the host's state."""
    with _lock, ExitStack() as undo:
        for change in changes:
            change(undo)
        saved.append(undo.pop_all())
    try:
        yield
    finally:
        with _lock:
            saved.pop().close()


def _seed_generators(seed: int, undo: ExitStack) -> None:
    """A user's data set or dropout draws from the global ones."""
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:  # should the call start CUDA, leave it as `torch.manual_seed` would have
        hosts = torch.initial_seed()
        undo.callback(lambda: torch.cuda.manual_seed_all(hosts) if torch.cuda.is_initialized() else None)
    reseed(seed)


def _use_full_precision(undo: ExitStack) -> None:
    """PyTorch has old and new switches for TF32, and refuses to read an old one while the two disagree."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    # Parents come first, so that a switch which only inherits its value is never set.
    switches = [backends, mkldnn.matmul, mkldnn.conv, mkldnn.rnn, cudnn, backends.cuda.matmul]
    switches += [cudnn.conv, cudnn.rnn] if torch.cuda.is_available() else []
    undo.callback(_set_precisions, switches, [switch.fp32_precision for switch in switches])
    for switch in switches:
        if switch.fp32_precision not in ("ieee", "none"):
            switch.fp32_precision = "ieee"
    if (matmul := torch.get_float32_matmul_precision()) != "highest":
        undo.callback(torch.set_float32_matmul_precision, matmul)
        torch.set_float32_matmul_precision("highest")
    if torch.cuda.is_available():
        for name, value in {"allow_tf32": False, "benchmark": False, "deterministic": True}.items():
            try:
                before = getattr(cudnn, name)
            except RuntimeError:  # the new switches are off by now, so the old one is on
                before = True
            if before != value:
                undo.callback(setattr, cudnn, name, before)
                setattr(cudnn, name, value)


def _set_precisions(switches: list[Any], precisions: list[str]) -> None:
    for switch, precision in zip(switches, precisions):
        if switch.fp32_precision != precision:
            switch.fp32_precision = precision
