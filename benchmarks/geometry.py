"""Whether a model's map lies where it should, judged by planting patches and seeing where the explained layer stirs.

This uses only the layer's activations, and nothing of how heatproof places them.

    python benchmarks/geometry.py timm:resnet18 timm:swin_tiny_patch4_window7_224
"""

import sys
from dataclasses import dataclass
from itertools import product
from typing import Literal

import timm
import torch
import torch.nn.functional as F

import heatproof as hp
from heatproof.models.classifier import Classifier, as_classifier


@dataclass
class Geometry:
    verdict: Literal["right", "wrong", "unclear", "refused"]
    """Unclear: the layer answers alike wherever the patch is, or not at all, as some do with random weights."""
    detail: str


def check_geometry(model: torch.nn.Module, shape: tuple[int, int, int]) -> Geometry:
    """For images of `shape`, C×H×W. It takes ten passes, or forty in doubt, and wants a grid of 3×3 or more."""
    model = as_classifier(model)
    found = _plant_patches(model, shape)
    return _plant_patches(_calibrated(model, shape), shape, 3) if found.verdict == "unclear" else found


def _calibrated(model: Classifier, shape: tuple[int, int, int]) -> Classifier:
    """A copy whose BatchNorm has seen images, without which a random network's signal may die out."""
    model = model.clone()
    for part in model.modules():
        if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
            part.momentum, part.eps = 1.0, 1e-8
    with torch.no_grad(), model.learning():
        model(torch.rand(4, *shape, generator=torch.Generator().manual_seed(1)))
    return model


def _plant_patches(model: Classifier, shape: tuple[int, int, int], draws: int = 1) -> Geometry:
    generator = torch.Generator().manual_seed(0)
    plain = 0.4 + 0.2 * torch.rand(1, *shape, generator=generator)
    try:
        layer = model.explained_layer(plain)
    except hp.InputError as error:
        return Geometry("refused", str(error))
    places = list(product(*(_bands(cells, pixels) for cells, pixels in zip(layer.grid, shape[1:]))))
    before, changes = model.layer_pass(plain).activations.detach().double(), []
    for rows, columns in places * draws:
        planted = plain.clone()
        patch = planted[..., rows, columns]
        patch.copy_(torch.rand(patch.shape, generator=generator).round() * 0.7 + 0.3)
        changes.append((model.layer_pass(planted).activations.detach() - before).norm(dim=1))
    where = f"{layer}, {layer.grid[0]}×{layer.grid[1]}"
    maps = F.interpolate(torch.stack(changes).unflatten(0, (draws, -1)).mean(0), shape[1:], mode="nearest-exact")[:, 0]
    # One row for each patch, and one column for each place where the change is read.
    table = torch.stack([maps[:, rows, columns].mean((1, 2)) for rows, columns in places], 1)
    peaks = maps.amax((1, 2))
    seen = peaks > 1e-5 * before.norm(dim=1).max()
    if not (maps.isfinite().all() and seen.any()):
        return Geometry("unclear", f"{where}: no patch changes the layer")
    if (table[seen][:, peaks == 0] > peaks[seen, None] / 2).any():
        return Geometry("wrong", f"{where}: the layer stirs at a place that the model does not see")
    # Some patches stir more, and some places are more easily stirred. Balancing the table takes out both.
    shares = table[seen][:, seen] + 1e-9 * peaks.max()
    for _ in range(20):
        shares = shares / shares.sum(1, keepdim=True)
        shares = shares / shares.sum(0, keepdim=True)
    found = shares.argmax(1) == torch.arange(len(shares))
    # A sharp answer must include the patch, which shows up a shift by a single token. Strides move a peak half a cell.
    sharp = seen & (
        (maps > peaks[:, None, None] / 2).float().mean((1, 2)) < 2.5 * patch[0, 0].numel() / maps[0].numel()
    )
    astray = [
        bool(sharp[n] and maps[n, rows, columns].max() < peaks[n] / 7) for n, (rows, columns) in enumerate(places)
    ]
    detail = f"{where}: {int(found.sum())} of {len(found)} patches found, {sum(astray)} sharply elsewhere"
    if found.float().mean() > 0.75 and sum(astray) < 2:
        return Geometry("right", detail)
    contrast = float(shares.amax(1).median()) * len(shares)
    return Geometry("wrong" if (contrast > 2 and found.float().mean() < 0.4) or sum(astray) > 1 else "unclear", detail)


def _bands(cells: int, pixels: int) -> list[slice]:
    """Three cells along one side, or fewer where there are fewer."""
    chosen = sorted({int(cells * share) for share in (0.17, 0.5, 0.83)})
    return [slice(cell * pixels // cells, (cell + 1) * pixels // cells) for cell in chosen]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        net = timm.create_model(name.removeprefix("timm:"))
        print(name, check_geometry(net, net.pretrained_cfg["input_size"]))
