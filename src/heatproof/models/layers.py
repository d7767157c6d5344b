"""Finding the layer to explain."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.errors import InputError, listing
from heatproof.models.borrowing import watching
from heatproof.models.grids import WHOLE, Layout, find_layout
from heatproof.models.outputs import first_tensor, with_tensor
from heatproof.models.tracing import Node, Trace

_PASS_THROUGH = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Dropout, nn.Dropout2d, nn.Identity, nn.Flatten)
_MEND = "Name a layer with `layer` (--layer), or use an explainer that needs none, such as 'gradient'."


@dataclass(frozen=True)
class Branch:
    """One run of one module."""

    name: str
    run: int
    runs: int
    """How often the module runs in a pass."""
    layout: Layout
    rectified: bool
    """A ReLU that is no module of its own follows, and counts as part of the layer."""

    def __str__(self) -> str:
        return self.name + f" (run {self.run + 1})" * (self.runs > 1) + " and its ReLU" * self.rectified


@dataclass(frozen=True)
class Layer:
    """Most have one branch. The members of an ensemble are explained together, as channels of one grid."""

    branches: tuple[Branch, ...]

    @property
    def name(self) -> str:
        return self.branches[0].name

    @property
    def rectified(self) -> bool:
        return self.branches[0].rectified

    @cached_property
    def grid(self) -> tuple[int, int]:
        heights, widths = zip(*(branch.layout.covering_grid for branch in self.branches))
        return max(heights), max(widths)

    @property
    def seen(self) -> Tensor:
        """h×w: the cells that the model looks at, which are all of them unless it crops."""
        return self.as_grid(*(torch.ones(branch.layout.shape) for branch in self.branches))[0].any(0)

    def __str__(self) -> str:
        return " + ".join(map(str, self.branches))

    def as_grid(self, *outputs: Tensor) -> Tensor:
        """N×C×h×w over the whole image, without class or register tokens, from one output for each branch."""
        grids = [branch.layout.read(output, self.grid) for branch, output in zip(self.branches, outputs, strict=True)]
        return torch.cat(grids, 1) if len(grids) > 1 else grids[0]

    def gradient_as_grid(self, *gradients: Tensor) -> Tensor:
        """A coarse branch's cell becomes several, which share its gradient."""
        shares = [math.prod(each.layout.grid) / each.layout.area / math.prod(self.grid) for each in self.branches]
        return self.as_grid(*(each if share == 1 else each * share for each, share in zip(gradients, shares)))


@dataclass(eq=False)
class _Output:
    name: str
    part: nn.Module
    run: int
    node: Node
    images: int
    logits: Callable[[], Tensor]

    @cached_property
    def layout(self) -> Layout | None:
        positions = self.node.positions
        return find_layout(positions, self.images) if positions is not None and self.node.placed else None

    @cached_property
    def gradient(self) -> Tensor:
        return _gradient(self.logits(), self.node.tensor)

    @property
    def is_tokens(self) -> bool:
        return self.node.tensor.ndim == 3

    @property
    def is_gate(self) -> bool:
        assert self.layout is not None
        return self.node.tensor.numel() < 2 * self.images * math.prod(self.layout.grid)

    @property
    def has_say(self) -> bool:
        """Side branches have none, nor have a ViT's last patches, which only the class token outlives."""
        return _any_placed(self.gradient, self.node)


class _Pass:
    """One traced pass, and what each module gave in it."""

    def __init__(self, module: nn.Module, run: Callable[[Tensor], Tensor], images: Tensor) -> None:
        names = {part: name for name, part in module.named_modules() if name}
        self.outputs: list[_Output] = []
        self.runs: Counter[nn.Module] = Counter()

        def note(part: nn.Module, _: Any, output: Any) -> Any:
            self.runs[part] += 1
            tensor = first_tensor(output)
            if tensor is not None and tensor.ndim > 2 and (node := self.trace.node(tensor)):
                self.outputs.append(_Output(names[part], part, self.runs[part] - 1, node, len(images), lambda: logits))
                return with_tensor(output, tensor, tensor.clone())  # a later in-place change gets the clone

        images = images.detach().clone().requires_grad_()
        with watching(names, note), torch.enable_grad(), Trace(images) as self.trace:
            logits = run(images)
        self.logits, self.end = logits, self.trace.node(logits)

    def named(self, name: str) -> list[_Output]:
        """Of a module that runs several times, each run that no later one builds on."""
        runs = [each for each in self.outputs if each.name == name]
        runs = [each for each in runs if self._reaches_logits(each.node)] or runs
        runs = [each for each in runs if each.node.placed or each.node.lost]
        chosen = [each for each in runs if not any(each.node.feeds(later.node) for later in runs if later is not each)]
        if not chosen or not all(each.layout for each in chosen):
            cause = _cause(next(each for each in chosen if not each.layout)) if chosen else ""
            raise InputError(f"Layer {name!r} does not give a grid of activations.{cause} Choose an earlier layer.")
        return chosen

    def last(self) -> list[_Output]:
        """The last grid with a say in the logits, on each branch that leads to them."""
        usable = [each for each in reversed(self.outputs) if self._is_usable(each)]
        usable = [each for each in usable if self._reaches_logits(each.node)] or usable
        first = _best(usable) or next((each for each in usable if each.layout), None)
        for each in usable[: usable.index(first) if first else None]:
            if not each.layout and _should_be_a_grid(each) and (not first or each.gradient.any()):
                raise InputError(
                    f"The grid of layer {each.name!r} cannot be placed on the image.{_cause(each)} {_MEND}"
                )
        if first is None:
            raise InputError(f"Found no layer with a grid of activations. {_MEND} TorchScript hides a model's layers.")
        chosen = [first]
        while others := [each for each in usable if self._is_another_branch(each.node, chosen)]:
            # A member that has no say on this image, as under a maximum, may have it on the next.
            if not (
                other := _best(others) or next((each for each in others if not _is_hidden(each) and each.layout), None)
            ):
                break
            chosen.append(other)
        if any(map(_is_hidden, others)) or any(self._goes_around(node, chosen) for node in self.trace.nodes):
            raise InputError(
                f"The decision also comes through a branch that goes around layer {first.name!r}, as in a multi-scale "
                f"head or an ensemble, so that layer's map would show only part of it. {_MEND}"
            )
        return chosen

    def layer(self, chosen: Sequence[_Output]) -> Layer:
        branches = []
        for each in chosen:
            assert each.layout is not None
            negative = each.node.tensor < 0
            rectified = bool(negative.any() and each.has_say and not each.gradient[negative].any())
            branches.append(Branch(each.name, each.run, self.runs[each.part], each.layout, rectified))
        areas = [branch.layout.area for branch in branches]
        if len({each.is_tokens for each in chosen}) > 1 or max(areas) > 1.05 * min(areas):
            raise InputError(
                f"The decision comes through several branches ({listing(branches)}) that differ in kind or in how much "
                f"of the image they see, so their maps have no common scale. {_MEND}"
            )
        if self.trace.steered and any(branch.layout.spans != (WHOLE, WHOLE) for branch in branches):
            raise InputError(
                "The model crops or pads by an amount that may change from pass to pass, so its map cannot be placed. "
                "Crop the images beforehand, or use an explainer that needs no layer, such as 'gradient'."
            )
        return Layer(tuple(branches))

    def _is_usable(self, output: _Output) -> bool:
        part = output.part
        shared = self.runs[part] > 1 and next(part.parameters(), None) is None  # one ReLU often serves every layer
        return not (shared or isinstance(part, _PASS_THROUGH)) and (
            not output.is_tokens or "Norm" in type(part).__name__
        )

    def _reaches_logits(self, node: Node) -> bool:
        return self.end is not None and node.feeds(self.end)

    def _is_beside(self, node: Node, chosen: Sequence[_Output]) -> bool:
        return self._reaches_logits(node) and not any(node.feeds(each.node) or each.node.feeds(node) for each in chosen)

    def _is_another_branch(self, node: Node, chosen: Sequence[_Output]) -> bool:
        """The keys and queries of one attention are none."""
        if not self._is_beside(node, chosen):
            return False
        after = (later for later in self.trace.nodes if node.feeds(later))
        meeting = next((later for later in after if any(each.node.feeds(later) for each in chosen)), node)
        return not (meeting.kind in ("attend", "multiply") and meeting.placed)

    def _goes_around(self, node: Node, chosen: Sequence[_Output]) -> bool:
        """Whether other features are pooled here, or joined to the chosen ones. A residual shortcut is neither."""
        if node.kind == "join" and self._reaches_logits(node):
            after = {any(each.node.feeds(piece) for each in chosen) for piece in node.parents if piece.placed}
            return len(after) == 2 and _any_placed(_gradient(self.logits, node.tensor), node)
        if node.kind not in ("reduce", "resample", "multiply") or not self._is_beside(node, chosen):
            return False
        pooled = not node.placed and any(parent.placed for parent in node.parents)
        return pooled and bool(_gradient(self.logits, node.tensor).any())


@torch.inference_mode(False)
def find_layer(module: nn.Module, run: Callable[[Tensor], Tensor], images: Tensor, wanted: str | None) -> Layer:
    """The wanted layer, or else the last one that is laid out like the image and has a say in the logits."""
    for count in (1, 2):  # a second image shows where the batch is, if it is not plainly first
        traced = _Pass(module, run, images[:1].repeat(count, 1, 1, 1))
        chosen = traced.last() if wanted is None else traced.named(wanted)
        if all(len(each.node.tensor) == 1 for each in chosen):
            break
    return traced.layer(chosen)


def _best(outputs: Sequence[_Output]) -> _Output | None:
    heard = (each for each in outputs if each.layout and each.has_say)
    first = next(heard, None)
    return next((each for each in heard if not each.is_gate), first) if first and first.is_gate else first


def _should_be_a_grid(output: _Output) -> bool:
    sides = sum(size > 1 for size in output.node.tensor.shape) - (output.images > 1)
    return output.node.placed or (output.node.lost is not None and sides > 1)


def _is_hidden(output: _Output) -> bool:
    """It has a say that no map can show: it runs without gradients, or its positions are unknown."""
    return not output.node.tensor.requires_grad or (not output.layout and _should_be_a_grid(output))


def _cause(output: _Output) -> str:
    if output.node.lost:
        return f" The image's positions cannot be followed through the operator {output.node.lost!r} before it."
    return " Its positions do not form rows and columns, as when crops overlap or tokens are dropped."


def _any_placed(values: Tensor, node: Node) -> bool:
    return node.positions is not None and bool(((values != 0).cpu() & ~node.positions.real.isnan()).any())


@torch.enable_grad()
def _gradient(logits: Tensor, output: Tensor) -> Tensor:
    if not (logits.requires_grad and output.requires_grad):
        return torch.zeros_like(output)
    mixture = logits * torch.arange(logits.shape[1], device=logits.device).cos()  # a branch may serve only one class
    return torch.autograd.grad(mixture.sum(), output, retain_graph=True, materialize_grads=True)[0]
