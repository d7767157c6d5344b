"""A backbone's frozen features. Each image passes through it once, and every copy then shares the result."""

import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import numpy as np
import torch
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
        pooled = torch.cat(list(self._extract(probe, pool, test_set, progress)))
        # Only the adversary's own images say where the features lie.
        self._centre = pooled[: len(pool)].mean(0)
        centred = pooled[: len(pool)] - self._centre
        self._scale = centred.square().sum(1).mean().sqrt().clamp_min(1e-6)
        wide = pooled.shape[1] > MOST_DIRECTIONS
        self._axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -MOST_DIRECTIONS:] if wide else None
        self.pooled = self._standardised(pooled)
        """N×D, of unit length on average."""

    def cells(self, rows: Tensor) -> Tensor:
        """N×h×w×D. Their mean over the grid is `pooled`."""
        return self.as_cells(self._activations[rows])

    def as_cells(self, activations: Tensor) -> Tensor:
        return self._standardised(_compressed(activations).movedim(1, 3))

    def _standardised(self, features: Tensor) -> Tensor:
        features = (features - self._centre.to(features)) / self._scale.item()
        return features if self._axes is None else features @ self._axes.to(features)

    def _extract(self, probe: Tensor, pool: ImageSet, test_set: ImageSet, progress: Progress) -> Iterator[Tensor]:
        model, done = frozen_copy(self.backbone.model, probe, "maps", 0), 0
        stage = model.module.get_submodule(self.layer.name)
        keeping = stage.register_forward_pre_hook(lambda _, x: self.stage_inputs.append(x[0])) if self.stage else None
        with keeping or nullcontext():
            for _, images in (batch for data in (pool, test_set) for batch in data.batches(BATCH_SIZE, model.device)):
                progress(f"features of {self.backbone.name}", done / (len(pool) + len(test_set)))
                activations = model.layer_pass(self.backbone.preprocessing.apply(images)).activations.detach()
                self._activations.append(activations)
                done += len(images)
                yield _compressed(activations).mean((2, 3)).cpu()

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


def _compressed(activations: Tensor) -> Tensor:
    """Nearly a square root, which keeps a few strong channels from drowning the rest."""
    return activations * (activations.abs() + 1e-2).rsqrt()
