"""CUDA graphs. A small network spends its time launching kernels, and a recorded step is one launch."""

import pickle
import random
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

T = TypeVar("T")
MOST_REHEARSALS = 3
"""A first call may wait for the GPU only to set itself up."""


class RecordedStep:
    """Calls the same `step` each time, and on a GPU replays a recording of it once that is safe. Needs `own_stream`."""

    def __init__(self) -> None:
        self._rehearsals: Counter[Any] = Counter()
        self._safe: set[Any] = set()
        self._recordings: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, step: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
        shapes = tuple(each.shape for each in inputs)
        if shapes in self._safe:
            return self._replay(step, shapes, inputs)
        if not inputs[0].is_cuda or self._rehearsals[shapes] == MOST_REHEARSALS:
            return step(*inputs)
        self._rehearsals[shapes] += 1
        output, safe = rehearse(lambda: step(*inputs))
        if safe:
            self._safe.add(shapes)
        return output

    def _replay(self, step: Callable[..., Tensor], shapes: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        if shapes not in self._recordings:
            graph, slots = torch.cuda.CUDAGraph(), [each.clone() for each in inputs]
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
                self._recordings[shapes] = graph, slots, step(*slots)
        graph, slots, output = self._recordings[shapes]
        for slot, each in zip(slots, inputs):
            slot.copy_(each)
        graph.replay()
        return output.clone()


class RecordedPass:
    """A frozen network's pass over images, with its gradient. Each backward pass must come before the next call."""

    FEWEST_PIXELS, MOST_PIXELS = 2**15, 2**20
    """Larger batches keep the GPU busy without a graph, and smaller ones are no faster."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._recordings: dict[int, Callable[..., Any]] = {}

    def __call__(self, images: Tensor) -> Tensor:
        count, pixels = len(images), images[0, 0].numel()
        if not (images.requires_grad and torch.is_grad_enabled()) or count * pixels > self.MOST_PIXELS:
            return self._function(images)
        size = 1 << (max(count, self.FEWEST_PIXELS // pixels) - 1).bit_length()  # few sizes need few recordings
        padded = F.pad(images, (0, 0, 0, 0, 0, 0, 0, size - count)) if size > count else images
        if size not in self._recordings:
            self._recordings[size] = self._record(padded.detach().clone().requires_grad_())
        return self._recordings[size](padded)[:count].clone()

    def _record(self, sample: Tensor) -> Callable[..., Any]:
        copy = sample.detach().requires_grad_()
        with torch.cuda.device(sample.device):
            if not rehearse(lambda: torch.autograd.grad(self._function(copy).sum(), copy))[1]:
                return self._function
            with warnings.catch_warnings():  # PyTorch warms up on one stream, records on another, and warns of it
                warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
                return torch.cuda.make_graphed_callables(self._function, (sample,), 1)  # type: ignore[return-value]


def rehearse(work: Callable[[], T]) -> tuple[T, bool]:
    """Do the work, and say whether a recording would repeat it: it must not wait for the GPU, or draw on the CPU."""
    before, mode = _cpu_randomness(), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waited = any("called a synchronizing" in str(each.message) for each in caught)
    return result, not waited and before == _cpu_randomness()


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded."""
    if device.type != "cuda" or torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        yield
        return
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


def _cpu_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
