"""Finding the layer to explain, and reading its output as a grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.errors import InputError
from heatproof.models.borrowing import watching
from heatproof.models.outputs import first_tensor, with_tensor

_PASS_THROUGH = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Dropout, nn.Dropout2d, nn.Identity, nn.Flatten)


@dataclass(frozen=True)
class Layer:
    name: str
    layout: str
    """'channels-first', 'channels-last' or 'tokens'."""
    grid: tuple[int, int]
    rectified: bool = False
    """A ReLU that is no module of its own follows, and counts as part of the layer."""

    def __str__(self) -> str:
        return self.name + " and its ReLU" * self.rectified

    def as_grid(self, output: Tensor) -> Tensor:
        """N×C×h×w, without class or register tokens."""
        if self.layout == "tokens":
            output = output[:, -math.prod(self.grid) :].unflatten(1, self.grid)
        return output if self.layout == "channels-first" else output.permute(0, 3, 1, 2)


def find_layer(module: nn.Module, run: Callable[[Tensor], Tensor], images: Tensor, wanted: str | None) -> Layer:
    """The wanted layer, or else the last one that is laid out like the image and has a say in the logits."""
    names = {part: name for name, part in module.named_modules() if name}
    outputs: dict[nn.Module, Tensor] = {}
    reused = set()

    def note(part: nn.Module, _: Any, output: Any) -> Any:
        if part in names and (tensor := first_tensor(output)) is not None and tensor.is_floating_point():
            if outputs.pop(part, None) is not None:
                reused.add(part)
            outputs[part] = tensor
            return with_tensor(output, tensor, tensor.clone())  # a later in-place change gets the clone

    with watching(module.modules(), note), torch.enable_grad():
        logits = run(images.detach().clone().requires_grad_())
    grids = {part: layer for part, out in outputs.items() if (layer := _describe(names[part], part, out, images))}
    if wanted is not None:
        if (chosen := grids.get(module.get_submodule(wanted))) is None:
            raise InputError(f"Layer {wanted!r} does not give a grid of activations. Choose an earlier layer.")
        return chosen
    candidates = [
        part
        for part, layer in reversed(grids.items())
        if part not in reused
        and not isinstance(part, _PASS_THROUGH)
        and (layer.layout != "tokens" or "Norm" in type(part).__name__)
    ]
    if not candidates:
        raise InputError(
            "Found no layer with a grid of activations. Name one with `layer` (--layer), "
            "or use an explainer that needs none, such as 'gradient'. TorchScript hides a model's layers, "
            "and a layer that runs twice in one pass has no single map."
        )
    candidates.sort(key=lambda part: grids[part].as_grid(outputs[part]).shape[1] == 1)  # one channel is a gate
    for part in candidates:
        layer, output = grids[part], outputs[part]
        # Side branches have no gradient, nor have a ViT's last patches, which only the class token outlives.
        if layer.as_grid(gradient := _gradient(logits, output)).any():
            return replace(layer, rectified=bool((output < 0).any() and not gradient[output < 0].any()))
    return grids[candidates[0]]


@torch.enable_grad()
def _gradient(logits: Tensor, output: Tensor) -> Tensor:
    if not (logits.requires_grad and output.requires_grad):
        return torch.zeros_like(output)
    return torch.autograd.grad(logits[:, 0].sum(), output, retain_graph=True, materialize_grads=True)[0]


def _describe(name: str, part: nn.Module, output: Tensor, images: Tensor) -> Layer | None:
    aspect = images.shape[2] / images.shape[3]
    if output.ndim not in (3, 4) or len(output) != len(images):
        return None
    if output.ndim == 3:
        grid = _token_grid(output.shape[1], aspect)
        return Layer(name, "tokens", grid) if grid else None
    _, a, b, c = output.shape
    first, last = abs(math.log(b / c / aspect)), abs(math.log(a / b / aspect))
    if last < 0.2 and (first > 0.7 or (type(part) is nn.LayerNorm and last <= first)):
        return Layer(name, "channels-last", (a, b)) if a * b > 1 else None
    return Layer(name, "channels-first", (b, c)) if b * c > 1 and (first < 0.75 or b * c < 4) else None


def _token_grid(tokens: int, aspect: float) -> tuple[int, int] | None:
    for patches in range(tokens, max(tokens - 9, 3), -1):
        rows = round(math.sqrt(patches * aspect))
        if rows and patches % rows == 0 and abs(math.log(rows * rows / patches / aspect)) < 0.05:
            return rows, patches // rows
    return None
