"""Repeatable randomness."""

import random
import zlib

import numpy as np
import torch
from torch import Tensor

from heatproof.runtime.devices import send


def reseed(*key: object) -> None:
    seed = _seed(key)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def seeded(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(_seed(key))


def uniform_per_image(images: Tensor, *key: object) -> Tensor:
    """Noise in [-1, 1], from a hash of each image's own pixels, so that neither batching nor the device changes it."""
    bits = images.detach().float().flatten(1).contiguous().view(torch.int32)
    draws = torch.randint(-(2**31), 2**31, (3, bits.shape[1]), generator=seeded(*key), dtype=torch.int32)
    weights, factors, offsets = send(draws | 1, images.device)
    # Products wrap around and only carry upward, so the sign and exponent are mixed downward first.
    hashes = ((bits ^ (bits >> 16)) * weights).sum(1, keepdim=True, dtype=torch.int32)
    return (hashes * factors).add_(offsets).to(images.dtype).div_(2**31).view(images.shape)


def _seed(key: tuple[object, ...]) -> int:
    """NumPy's and PyTorch's scalars count as the Python values that they hold."""
    plain = tuple(part.item() if isinstance(part, np.generic | np.ndarray | Tensor) else part for part in key)
    return zlib.crc32(repr(plain).encode())
