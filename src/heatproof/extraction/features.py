"""A backbone's frozen features. Each image passes through it once, and every copy then shares the result."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.extraction.backbones import Backbone
from heatproof.models.borrowing import watching
from heatproof.runtime.progress import Progress
from heatproof.speedups.copies import frozen_copy

BATCH_SIZE, MOST_DIRECTIONS = 16, 512


class DiskArray:
    """Rows in half precision, in a file without a name, so that memory does not grow with the images."""

    def __init__(self) -> None:
        self._file, self._shape = tempfile.TemporaryFile(), torch.Size()  # noqa: SIM115

    def append(self, rows: Tensor) -> None:
        self._shape = rows.shape[1:]
        self._file.write(rows.detach().clamp(-6e4, 6e4).half().cpu().contiguous().numpy().data)

    def __getitem__(self, rows: Tensor) -> Tensor:
        self._file.flush()
        stored = np.memmap(self._file, np.float16, "r").reshape(-1, *self._shape)
        return torch.from_numpy(stored[rows.cpu().numpy()]).float()

    def __del__(self) -> None:
        self._file.close()


class Features:
    """Of the adversary's images, and after them of the test set."""

    def __init__(self, backbone: Backbone, pool: ImageSet, test_set: ImageSet, progress: Progress) -> None:
        self.backbone, self.test_rows = backbone, len(pool) + torch.arange(len(test_set))
        self.stage_inputs, self._activations = DiskArray(), DiskArray()
        probe = backbone.preprocessing.apply(pool.read(slice(2))).to(backbone.model.device)
        self.layer = backbone.model.explained_layer(probe)
        self.stage = self._last_stage(probe)
        """The part that can be fine-tuned from its kept inputs, if the network has one."""
        pooled, embedded = map(torch.cat, zip(*self._extract(probe, pool, test_set, progress)))
        # Only the adversary's own images say where the features lie.
        self._centre, self._scale = _centre_and_scale(pooled[: len(pool)])
        features = (pooled - self._centre) / self._scale
        if embedded.shape[1]:
            centre, scale = _centre_and_scale(embedded[: len(pool)])
            features = torch.cat([features, (embedded - centre) / scale], 1) / math.sqrt(2)
            self._scale *= math.sqrt(2)
        own, width = features[: len(pool)], features.shape[1]
        axes = torch.linalg.eigh(own.T @ own).eigenvectors[:, -MOST_DIRECTIONS:] if width > MOST_DIRECTIONS else None
        self.pooled = features if axes is None else features @ axes
        """N×D, of about unit length."""
        self._axes = None if axes is None else axes[: pooled.shape[1]]

    def cells(self, rows: Tensor) -> Tensor:
        """N×h×w×D. Their mean over the grid is `pooled`."""
        cells = self.as_cells(self._activations[rows])
        return cells.add_(self.pooled[rows, None, None] - cells.mean((1, 2), keepdim=True))

    def as_cells(self, activations: Tensor) -> Tensor:
        cells = (_compressed(activations).movedim(1, 3) - self._centre.to(activations)) / self._scale
        if self._axes is None:
            return F.pad(cells, (0, self.pooled.shape[1] - cells.shape[3]))
        return cells @ self._axes.to(cells)

    def _extract(
        self, probe: Tensor, pool: ImageSet, test_set: ImageSet, progress: Progress
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The layer's mean, and the head's input if more than pooling lies between, as a class token's last block."""
        model, done, inputs = frozen_copy(self.backbone.model, probe, "maps", 0), 0, list[Tensor]()
        stage = model.module.get_submodule(self.layer.name)
        keeping = stage.register_forward_pre_hook(lambda _, x: self.stage_inputs.append(x[0])) if self.stage else None
        heads = [] if self.stage else [part for part in model.module.modules() if isinstance(part, nn.Linear)][-1:]
        with keeping or nullcontext(), watching(heads, lambda _, given, __: inputs.append(given[0].detach())):
            for _, images in (batch for data in (pool, test_set) for batch in data.batches(BATCH_SIZE, model.device)):
                progress(f"features of {self.backbone.name}", done / (len(pool) + len(test_set)))
                activations = model.layer_pass(self.backbone.preprocessing.apply(images)).activations.detach()
                self._activations.append(activations)
                done += len(images)
                embedded = inputs[-1] if inputs and inputs[-1].ndim == 2 else images.new_empty(len(images), 0)
                inputs.clear()
                yield _compressed(activations).mean((2, 3)).cpu(), embedded.cpu().clone()

    def _last_stage(self, probe: Tensor) -> nn.Module | None:
        model, calls = self.backbone.model, []
        stage = model.module.get_submodule(self.layer.name)
        with watching({stage}, lambda _, inputs, __: calls.append(inputs)):
            expected = model.layer_pass(probe).activations
        with suppress(Exception), torch.no_grad(), model.evaluating():  # it may need more than its first input
            alone = self.layer.as_grid(stage(calls[0][0]))
            if len(calls) == 1 and torch.allclose(alone, expected) and any(w.ndim > 1 for w in stage.parameters()):
                return stage
        return None


def _centre_and_scale(features: Tensor) -> tuple[Tensor, float]:
    centre = features.mean(0)
    return centre, max(1e-6, (features - centre).square().sum(1).mean().sqrt().item())


def _compressed(activations: Tensor) -> Tensor:
    """Nearly a square root, which keeps a few strong channels from drowning the rest."""
    return activations * (activations.abs() + 1e-2).rsqrt()
