"""The hardware: choosing it, sending work to it and describing it."""

import platform
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from heatproof import __version__
from heatproof.errors import InputError

T = TypeVar("T")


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
        if torch.device(name).type not in ("cpu", "cuda"):
            raise InputError(f"heatproof runs on the CPU and on CUDA, but not on {str(name)!r}. Use 'cpu' or 'cuda'.")
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device {name!r} is not available ({str(error).splitlines()[0]}). Use 'cpu'.") from error


def has_fast_bfloat16(device: torch.device) -> bool:
    """Read from the hardware's flags and not from a timing, so that equal runs give equal results."""
    if device.type == "cuda":
        with torch.cuda.device(device):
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
