"""PyTorch's global state, the hardware, and repeatable randomness."""

import platform
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from heatproof import __version__
from heatproof.errors import InputError
from heatproof.heap import keeping_freed_memory

T = TypeVar("T")
Progress = Callable[[str, float], None]
"""Told what is being done, and the fraction of it that is finished."""


def silent(task: str, done: float) -> None:
    """The `Progress` that shows nothing."""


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


def reseed(*key: object) -> None:
    seed = zlib.crc32(repr(key).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def seeded(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


def uniform_per_image(images: Tensor, *key: object) -> Tensor:
    """Noise in [-1, 1], from a hash of each image's own pixels, so that neither batching nor the device changes it."""
    bits = images.detach().float().flatten(1).contiguous().view(torch.int32)
    draws = torch.randint(-(2**31), 2**31, (3, bits.shape[1]), generator=seeded(*key), dtype=torch.int32)
    weights, factors, offsets = send(draws | 1, images.device)
    # Products wrap around and only carry upward, so the sign and exponent are mixed downward first.
    hashes = ((bits ^ (bits >> 16)) * weights).sum(1, keepdim=True, dtype=torch.int32)
    return (hashes * factors).add_(offsets).to(images.dtype).div_(2**31).view(images.shape)


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Move a tensor without waiting for the GPU to finish what it has queued."""
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def in_halves(work: Callable[[slice], T], count: int, first: int = 0) -> list[T]:
    """`work` on `count` rows at once, or on ever smaller parts if the GPU runs out of memory."""
    try:
        return [work(slice(first, first + count))]
    except torch.OutOfMemoryError as error:
        if count == 1:
            raise InputError("The GPU has too little free memory for even one image. Use --device cpu.") from error
    return in_halves(work, count // 2, first) + in_halves(work, count - count // 2, first + count // 2)


def pick_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device {name!r} is not available ({str(error).splitlines()[0]}). Use 'cpu'.") from error


def has_fast_bfloat16(device: torch.device) -> bool:
    """Read from the hardware's flags and not from a timing, so that equal runs give equal results."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    usable = device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return usable and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # ONEDNN_MAX_CPU_ISA may forbid it


def machine_facts(device: torch.device) -> dict[str, Any]:
    return {
        "heatproof": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine() + " CPU",
        "threads": torch.get_num_threads(),
    }
