"""Reading a layer's output as a grid over the image, given the position that each of its numbers answers to."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from heatproof.errors import InputError
from heatproof.models import positions as at

Span = tuple[float, float]
"""Where a grid starts and ends along one side of the image, which runs from 0 to 1."""
WHOLE = (0.0, 1.0)


@dataclass(eq=False)
class Layout:
    shape: tuple[int, ...]
    """Of the output for one image."""
    batch_axis: int
    interleaved: bool
    """The images take turns along that axis, where otherwise each has its windows or views together."""
    channel_axes: tuple[int, ...]
    cells: slice | Tensor
    """The positions in reading order, without class tokens, registers and padding."""
    grid: tuple[int, int]
    spans: tuple[Span, Span]

    @property
    def covering_grid(self) -> tuple[int, int]:
        """As many cells of this size as the whole image takes."""
        height, width = (max(1, round(size / (end - start))) for size, (start, end) in zip(self.grid, self.spans))
        return height, width

    @property
    def area(self) -> float:
        return math.prod(end - start for start, end in self.spans)

    def read(self, output: Tensor, grid: tuple[int, int]) -> Tensor:
        """N×C×h×w over the whole image, with zeros where the model does not look."""
        expected = list(self.shape)
        expected[self.batch_axis] *= output.numel() // math.prod(self.shape)
        if list(output.shape) != expected:
            raise InputError(
                f"The explained layer gave {self.shape} for one image and now gives {tuple(output.shape)}, so its "
                "grid cannot be placed. Name an earlier layer, or use an explainer that needs none, such as 'gradient'."
            )
        if isinstance(self.cells, Tensor):
            self.cells = self.cells.to(output.device)
        output = _by_image(output, self.batch_axis, self.shape[self.batch_axis], self.interleaved)
        output = _by_channel(output, self.channel_axes)[:, :, self.cells].unflatten(2, (-1, *self.grid)).flatten(1, 2)
        if self.spans == (WHOLE, WHOLE) and grid == self.grid:
            return output
        rows, columns = (_overlaps(*side, output.dtype, output.device) for side in zip(self.spans, self.grid, grid))
        return rows @ output @ columns.T


def find_layout(positions: Tensor, images: int) -> Layout | None:
    """None unless the positions form rows and columns. With one image, the batch is taken to be the first axis."""
    numbers = at.image_numbers(at.compact(positions))
    batch_axes = [axis for axis in range(positions.ndim) if _changes(numbers, axis)] if images > 1 else [0]
    if len(batch_axes) != 1 or positions.shape[axis := batch_axes[0]] % images:
        return None
    length = positions.shape[axis] // images
    for interleaved in (False, True):
        own = _by_image(positions, axis, length, interleaved)[:1]
        if not at.image_numbers(at.compact(own)).nan_to_num().any():
            break
    else:
        return None
    shape, own = tuple(own.shape[1:]), at.compact(own)
    channel_axes = tuple(each for each in range(1, own.ndim) if not _changes(own, each))
    places = _by_channel(own, channel_axes)[0, 0]
    cells = (~places.isnan()).nonzero()[:, 0]
    (row, ys), (column, xs) = _lines(places[cells].real), _lines(places[cells].imag)
    cell = row * len(xs) + column
    repeats = cell.bincount(minlength=len(ys) * len(xs))  # views of one image that share a batch repeat each cell
    down, across = _span(ys), _span(xs)
    if len(repeats) < 2 or (repeats != repeats[0]).any() or not (down and across):
        return None
    cells = cells[cell.argsort(stable=True)].view(len(repeats), -1).T.flatten()
    in_order = slice(int(cells[0]), int(cells[-1]) + 1) if (cells.diff() == 1).all() else cells
    return Layout(shape, axis, interleaved, channel_axes, in_order, (len(ys), len(xs)), (down, across))


def _by_image(output: Tensor, axis: int, length: int, interleaved: bool) -> Tensor:
    """With a new first axis for the images."""
    return output.unflatten(axis, (length, -1) if interleaved else (-1, length)).movedim(axis + interleaved, 0)


def _by_channel(output: Tensor, channel_axes: tuple[int, ...]) -> Tensor:
    """Images × channels × positions."""
    moved = output.movedim(channel_axes, tuple(range(1, len(channel_axes) + 1)))
    return moved.reshape(len(output), math.prod(output.shape[axis] for axis in channel_axes), -1)


def _changes(values: Tensor, axis: int) -> bool:
    first = values.narrow(axis, 0, 1)
    same = ((values - first).abs() < at.TOLERANCE) | (values.isnan() & first.isnan())
    return not (same.all() if values.is_complex() else (same | values.isnan() | first.isnan()).all())


def _lines(coordinates: Tensor) -> tuple[Tensor, Tensor]:
    """The number of the row, or column, that each lies on, and those lines' coordinates."""
    ordered = coordinates.sort().values
    lines = ordered[ordered.diff(prepend=ordered[:1] - 1) > at.TOLERANCE]
    return torch.bucketize(coordinates.contiguous(), lines, right=True) - 1, lines


def _span(centres: Tensor) -> Span | None:
    """None if the lines are far from evenly spaced."""
    if (count := len(centres)) < 2:
        return WHOLE
    step = float(centres[-1] - centres[0]) / (count - 1)
    start, end = float(centres[0]) - step / 2, float(centres[-1]) + step / 2
    unevenness = float((centres - torch.linspace(centres[0], centres[-1], count, device="cpu")).abs().max()) / step
    offset = float((centres * count - torch.arange(count, device="cpu") - 0.5).abs().max())
    # Strides and odd sizes shift or bend a grid by part of a cell, which Grad-CAM ignores. A crop or a pad scales it.
    bent, scaled = unevenness > 0.01, abs(end - start - 1) * count > 0.1
    if offset < (0.75 if bent else 0.05 if scaled else 0.5):
        return WHOLE
    return (start, end) if unevenness < 0.5 else None


@cache
@torch.inference_mode(False)
def _overlaps(span: Span, old: int, new: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """new × old: the share of each of the image's cells that each of the layer's covers."""
    ours, theirs = torch.linspace(0, 1, new + 1)[:, None], torch.linspace(*span, old + 1)
    shares = (ours[1:].minimum(theirs[1:]) - ours[:-1].maximum(theirs[:-1])) * new
    return shares.round(decimals=3).clamp_min(0).to(device, dtype)
