"""A frozen network's wide 3×3 convolutions on the CPU, with a quarter of the multiplications.

This is F(4×4, 3×3) from Lavin and Gray 2016. oneDNN, which PyTorch calls, has no such kernel for x86.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

TILE, PATCH = 4, 6
"""Each tile of the output comes from a patch of the input."""
POINTS = (0, 1, -1, 0.5, -2)
"""These round less than the usual ±1 and ±2, and the matrices that they give are exact in bfloat16."""
FEWEST_CHANNELS, FEWEST_TILES, LEAST_FILL = 128, 32, 0.7
"""Below any, the transforms cost more than is saved. The fill is the share of the tiles that the image covers."""
_ONE_PRODUCT_PER_POSITION = [0, 0], [1, 1], [1, 1], PATCH**2
"""The padding, stride, dilation and groups that make a 1×1 convolution a batch of matrix products."""

_packed_filters = WeakTensorKeyDictionary()


def is_wide(weight: Tensor) -> bool:
    return weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= FEWEST_CHANNELS


def gains(x: Tensor, weight: Tensor, bias: Tensor | None = None, *geometry: Any) -> bool:
    """Takes the arguments of `conv2d`, as `nn.Conv2d` passes them."""
    if not is_wide(weight) or geometry != ((1, 1), (1, 1), (1, 1), 1) or x.ndim != 4 or x.dtype != weight.dtype:
        return False
    tiles = len(x) * math.prod(math.ceil(side / TILE) for side in x.shape[2:])
    return tiles >= FEWEST_TILES and x[:, 0].numel() >= LEAST_FILL * tiles * TILE**2 and _suits_processor(x.dtype)


def _suits_processor(dtype: torch.dtype) -> bool:
    """Only x86 is measured. With AMX, bfloat16 products are too cheap to be worth saving."""
    costly = dtype == torch.float32 or (dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported())
    return costly and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class Convolution(torch.autograd.Function):
    """The gradient by the input is the same convolution with its filters turned round."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, turned: bool) -> Tensor:
        ctx.weight, ctx.turned = weight, turned
        with torch.autocast("cpu", enabled=False):
            y = _convolve(x, weight, turned)
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return Convolution.apply(gradient, ctx.weight, None, not ctx.turned), None, None, None


def _convolve(x: Tensor, weight: Tensor, turned: bool) -> Tensor:
    count, channels, height, width = x.shape
    into, _, back = _transforms(x.dtype)
    padded = F.pad(x.movedim(1, -1), (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE))
    patches = padded.unfold(1, PATCH, TILE).unfold(2, PATCH, TILE).movedim(3, -1)
    rows, columns = patches.shape[1:3]
    spectra = (into @ patches.reshape(-1, PATCH**2, channels)).view(1, count * rows * columns, 1, -1).movedim(-1, 1)
    products = torch.ops.mkldnn._convolution_pointwise(
        spectra, _filters(weight, turned, spectra.shape), None, *_ONE_PRODUCT_PER_POSITION, "none", [], ""
    )
    tiles = back @ products.movedim(1, -1).view(count * rows * columns, PATCH**2, -1)
    y = tiles.view(count, rows, columns, TILE, TILE, -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)
    # Autograd forbids an in-place ReLU on a view that a custom function returns.
    return y[:, :height, :width].movedim(-1, 1).contiguous(memory_format=_usual_layout(x, weight)).detach()


def _usual_layout(*operands: Tensor) -> torch.memory_format:
    """That of a plain convolution's output, on which a module's `view` may rely."""
    last = any(each.is_contiguous(memory_format=torch.channels_last) for each in operands)
    return torch.channels_last if last else torch.contiguous_format


def _filters(weight: Tensor, turned: bool, shape: torch.Size) -> Tensor:
    """oneDNN packs them for one shape of input and one number of threads, and is very slow with any other."""
    known = _packed_filters.setdefault(weight, {})
    made_for = weight._version, weight.dtype, shape, torch.get_num_threads()
    if turned not in known or known[turned][0] != made_for:
        taps = weight.permute(2, 3, 1, 0).flip(0, 1) if turned else weight.permute(2, 3, 0, 1)
        spectra = (_transforms(torch.float32)[1] @ taps.reshape(9, -1).float()).to(weight.dtype)
        packed = torch.ops.mkldnn._reorder_convolution_weight(
            spectra.view(-1, taps.shape[3], 1, 1), *_ONE_PRODUCT_PER_POSITION, shape
        )
        known[turned] = made_for, packed
    return known[turned][1]


@cache
@torch.inference_mode(False)
def _transforms(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """For a flattened patch, filter and tile, by Toom and Cook's rule: polynomials at `POINTS` and at infinity."""

    def values(terms: int) -> Tensor:
        finite = torch.linalg.vander(torch.tensor(POINTS, dtype=torch.float64), N=terms)
        return torch.cat([finite, torch.eye(terms)[-1:]])

    interpolation = values(PATCH).inverse().T
    denominators = torch.cat([interpolation[:-1, -2:-1], interpolation[-1:, -1:]])
    sides = (interpolation / denominators).round(decimals=6), values(3) * denominators, values(TILE).T
    return tuple(torch.kron(side.contiguous(), side.contiguous()).to(dtype) for side in sides)
