"""PyTorch's global state, set for a call and put back after it."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral

import numpy as np
import torch

from heatproof.errors import InputError
from heatproof.runtime.randomness import reseed
from heatproof.speedups.allocator import keeping_freed_memory


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run with gradients on, autocast off and a seeded RNG, whatever the caller had, and put it all back."""
    if not isinstance(seed, Integral):
        raise InputError(f"The seed must be a whole number, but is {seed!r}.")
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as stack:
        stack.enter_context(keeping_freed_memory())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(gpus))
        # An autocast inside this one would otherwise keep its first copy of the weights through all of training.
        stack.enter_context(torch.autocast("cpu", enabled=False, cache_enabled=False))
        if torch.cuda.is_available():
            stack.enter_context(torch.autocast("cuda", enabled=False))
            # Without this, float32 convolutions run in TF32.
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
        stack.callback(random.setstate, random.getstate())  # data sets augment with these two
        stack.callback(np.random.set_state, np.random.get_state())
        reseed(seed)
        yield
