"""CUDA graphs. A small network spends its time launching kernels, and a recorded step is one launch."""

import pickle
import random
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.speedups.agreement import is_close

Step = Callable[..., Tensor]
MOST_WARM_UPS = 3
"""A first call may wait for the GPU only to set itself up."""
TOLERANCE = 0.01
"""Some kernels sum in no fixed order, and bfloat16 rounds the difference up."""
_recording = threading.RLock()
"""A process can make only one recording at a time, and has only one sync debug mode."""


class RecordedStep:
    """Calls the same `step` each time, and on a GPU replays a recording of it once that is safe. Needs `own_stream`.

    `state` gives the tensors that a step changes. Without it no replay can be undone and checked, so none is made.
    """

    def __init__(self, state: Callable[[], Iterable[Tensor]] | None = None) -> None:
        self._state = state
        self._warm_ups: Counter[Any] = Counter()
        self._warm: set[Any] = set()
        self._steps: dict[Any, Step] = {}

    def __call__(self, step: Step, inputs: tuple[Tensor, ...]) -> Tensor:
        shapes = tuple(each.shape for each in inputs)
        if shapes in self._steps:
            return self._steps[shapes](*inputs)
        if self._state and shapes in self._warm:
            replay = _Replay(step, *inputs)
            with _undone(self._state(), inputs[0].device):
                replayed = replay(*inputs)
            output = step(*inputs)
            self._steps[shapes] = replay if is_close(replayed, output, TOLERANCE) else step
            return output
        if not (self._state and can_record(inputs[0].device)) or self._warm_ups[shapes] == MOST_WARM_UPS:
            return step(*inputs)
        self._warm_ups[shapes] += 1
        output, recordable = _warm_up(partial(step, *inputs))
        if recordable:
            self._warm.add(shapes)
        return output


class RecordedPass:
    """A frozen network's pass over images, with its gradient. Each backward pass must come before the next call."""

    FEWEST_PIXELS, MOST_PIXELS = 2**15, 2**20
    """Larger batches keep the GPU busy without a graph, and smaller ones are no faster."""

    def __init__(self, function: Step) -> None:
        self._function = function
        self._passes: dict[int, Step] = {}

    def __call__(self, images: Tensor) -> Tensor:
        count, pixels = len(images), images[0, 0].numel()
        if not (images.requires_grad and torch.is_grad_enabled()) or count * pixels > self.MOST_PIXELS:
            return self._function(images)
        size = 1 << (max(count, self.FEWEST_PIXELS // pixels) - 1).bit_length()  # few sizes need few recordings
        padded = F.pad(images, (0, 0, 0, 0, 0, 0, 0, size - count)) if size > count else images
        if size not in self._passes:
            with own_stream(images.device):
                self._passes[size] = self._record(padded.detach())
        return self._passes[size](padded)[:count]

    def _record(self, images: Tensor) -> Step:
        def both_ways(function: Step) -> tuple[Tensor, Tensor]:
            output = function(watched := images.clone().requires_grad_())
            return output.detach(), torch.autograd.grad(output, watched, output.detach())[0]

        expected, recordable = _warm_up(partial(both_ways, self._function))
        if not recordable:
            return self._function
        forward = _Replay(self._function, torch.zeros_like(images, requires_grad=True))
        backward = _Replay(lambda outer: torch.autograd.grad(forward.output, forward.slots, outer)[0], expected[0])
        replay = partial(_ReplayedPass.apply, forward, backward)
        faithful = all(is_close(got, want, TOLERANCE) for got, want in zip(both_ways(replay), expected))
        return replay if faithful else self._function


class _Replay:
    """A recording of `step` on the current stream. PyTorch's own stream for that belongs to whichever GPU was first."""

    def __init__(self, step: Step, *inputs: Tensor) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self.slots = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
        stream = torch.cuda.current_stream(inputs[0].device)
        with _recording, torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self.output = step(*self.slots)

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> Tensor:
        for slot, each in zip(self.slots, inputs):
            slot.copy_(each)
        self._graph.replay()
        return self.output.clone()


class _ReplayedPass(torch.autograd.Function):
    """`make_graphed_callables` does the same, but in PyTorch 2.9 it cannot be given a stream or a capture mode."""

    @staticmethod
    def forward(ctx: Any, forward: _Replay, backward: _Replay, images: Tensor) -> Tensor:
        ctx.backward_replay = backward
        return forward(images)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.backward_replay(outer)


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded. This also makes `device` the current GPU."""
    if device.type != "cuda":
        yield
        return
    callers, own = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    callers.synchronize()
    try:
        with torch.cuda.device(device), torch.cuda.stream(own):
            yield
    finally:
        own.synchronize()


@contextmanager
def _undone(state: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    saved = [(tensor.detach(), tensor.detach().clone()) for tensor in state]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for tensor, before in saved:
        tensor.copy_(before)


def _warm_up(work: Callable[[], Any]) -> tuple[Any, bool]:
    """Do the work, and say whether a recording would repeat it: it must not wait for the GPU, or draw on the CPU."""
    with _recording, warnings.catch_warnings(record=True, action="always") as caught:
        before, mode = _cpu_randomness(), torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waited = any("called a synchronizing" in str(each.message) for each in caught)
    return result, not waited and before == _cpu_randomness()


def _cpu_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
