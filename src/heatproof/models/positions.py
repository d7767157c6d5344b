"""What each kind of operator does to the image positions that its numbers answer to.

A tensor's positions have its shape. Each is y + ix, where the image is the unit square, or NaN for a number that
belongs to no place, such as a class token's. They are expanded along the channels, and so cost little.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

NOWHERE = torch.tensor(complex(math.nan, math.nan), dtype=torch.complex64)
APART = 16
"""Each image of a batch lies this far below the one before."""
TOLERANCE = 1e-4


def of_pixels(shape: Sequence[int]) -> Tensor:
    count, _, height, width = shape
    y, x = ((torch.arange(size, dtype=torch.float32, device="cpu") + 0.5) / size for size in (height, width))
    y = y[:, None] + APART * torch.arange(count, device="cpu").view(-1, 1, 1, 1)
    return torch.complex(y, x).expand(*shape)


def image_numbers(positions: Tensor) -> Tensor:
    return (positions.real / APART).round()


def compact(positions: Tensor, keep: Sequence[int] = ()) -> Tensor:
    """With length 1 along each expanded axis, except those to `keep`."""
    axes = enumerate(zip(positions.shape, positions.stride()))
    sizes = [size if step or axis in keep else min(size, 1) for axis, (size, step) in axes]
    return positions.as_strided(sizes, positions.stride())


def vary(positions: Tensor) -> bool:
    """Whether they name more than one place in an image."""
    known = compact(positions).flatten()
    known = known[~known.isnan()]
    known = torch.view_as_real(known - APART * image_numbers(known))
    return len(known) > 1 and bool((known - known[0]).abs().max() > TOLERANCE)


def count(positions: Tensor) -> int:
    known = compact(positions).flatten()
    known = known[image_numbers(known) == 0]
    return len((torch.view_as_real(known) / TOLERANCE / 4).round().int().view(torch.int64).unique())


def agree(first: Tensor, second: Tensor) -> bool:
    """To within a cell or so, as a strided shortcut does with the convolution beside it."""
    if first.data_ptr() == second.data_ptr() and first.stride() == second.stride():
        return True
    gap = float(torch.view_as_real(compact(first) - compact(second)).nan_to_num().abs().max())
    return gap < TOLERANCE or gap < min(0.3, 1.1 / math.sqrt(max(1, count(first))))


def merged(positions: Tensor, axes: Sequence[int]) -> Tensor:
    """After a sum over `axes`, which keep length 1."""
    positions = compact(positions)
    if axes := [axis for axis in axes if positions.shape[axis] > 1]:
        known = ~positions.isnan()
        return positions.where(known, 0).sum(axes, keepdim=True) / known.sum(axes, keepdim=True)
    return positions


def reshaped(positions: Tensor, shape: Sequence[int]) -> Tensor:
    return compact(positions).contiguous().expand(positions.shape).reshape(shape)


def padded(positions: Tensor, amounts: Sequence[int]) -> Tensor:
    """Padding is nowhere, even where it mirrors the image. Added channels are where the others are."""
    amounts, axes = list(amounts), []
    for pair, axis in zip(range(0, len(amounts), 2), reversed(range(positions.ndim))):
        if positions.stride(axis) == 0 and positions.shape[axis] > 1:
            amounts[pair : pair + 2] = 0, 0
        elif any(amounts[pair : pair + 2]):
            axes.append(axis)
    return F.pad(compact(positions, axes), amounts, value=math.nan)


def joined(pieces: Sequence[Tensor], axis: int) -> Tensor:
    """After a concatenation. Channels that are joined share their positions, if these agree."""
    if all(piece.stride(axis) == 0 and piece.shape[axis] > 1 for piece in pieces):
        fields = [field for piece in pieces if not (field := compact(piece)).isnan().all()]
        if fields and all(agree(fields[0], field) for field in fields[1:]):
            return merged(torch.stack(torch.broadcast_tensors(*fields)), [0])[0]
    keep = [axis, *(each for piece in pieces for each, size in enumerate(compact(piece).shape) if size > 1)]
    return torch.cat([compact(piece, keep) for piece in pieces], axis)


def resampled(positions: Tensor, axis: int, size: int, reach: int) -> Tensor:
    """After a convolution, pooling or resizing, whose cells share out the input evenly, as Grad-CAM takes them to.

    A border of up to `reach` cells is the operator's own padding, and takes no share.
    """
    length = positions.shape[axis]
    if length in (1, size):
        return positions
    known = (~positions.isnan()).movedim(axis, 0).flatten(1).any(1).nonzero()
    if len(known) < 2:
        return merged(positions, [axis])
    first, last = int(known[0]), int(known[-1])
    start, span = (first, last + 1 - first) if length - (last + 1 - first) <= reach else (0, length)
    at = start + (torch.arange(size, dtype=torch.float32, device="cpu") + 0.5) * (span / size) - 0.5
    before = at.floor().clamp(first, last - 1)
    low, high = (positions.index_select(axis, before.long() + step) for step in (0, 1))
    return low + (high - low) * (at - before).view(-1, *[1] * (positions.ndim - axis - 1))
