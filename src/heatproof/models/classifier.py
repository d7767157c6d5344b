"""Pixels to logits, and to one layer's activations."""

import copy
import hashlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, unknown
from heatproof.models.architectures import Architecture
from heatproof.models.backprop import Obstacles
from heatproof.models.borrowing import in_mode, owners_copy, watching
from heatproof.models.layers import Branch, Layer, find_layer
from heatproof.models.outputs import Reader, first_reading, first_tensor, two_sided, with_tensor
from heatproof.models.smoothing import SmoothReLUs

Statistic = float | Sequence[float] | Tensor | None


@dataclass
class LayerPass:
    """One forward pass, with the explained layer exposed."""

    logits: Tensor
    activations: Tensor
    gradient: Callable[[Tensor], Tensor]
    """Classes to the derivative of their logits by the activations: N×C×h×w, or N×C×1×1 where it is uniform."""


class Classifier(nn.Module):
    """Wraps a module so that it takes N×C×H×W pixels in [0, 1] and returns N×K logits.

    The module always runs in evaluation mode, and is left as it was found.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        module: nn.Module,
        mean: Statistic = None,
        std: Statistic = None,
        layer: str | nn.Module | None = None,
        *,
        classes: Sequence[str] | Mapping | None = None,
        preprocessing: Preprocessing | None = None,
        architecture: Architecture | None = None,
        multi_label: bool = False,
        softplus: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(module).__name__}.")
        self.module: nn.Module = getattr(module, "_orig_mod", module)
        self.layer = _layer_name(self.module, layer)
        self.classes = None if classes is None else _class_names(classes) or None
        self.preprocessing = preprocessing or Preprocessing()
        self.architecture = architecture
        """How to build the module again, if it was loaded by name."""
        self.multi_label = multi_label
        """Each output is a yes-or-no decision of its own. The first pass sets this if the module ends in sigmoids."""
        self.softplus = softplus or None
        """The β of the softplus that runs in place of each ReLU, in a network that was trained so."""
        self.label: int | None = None
        """The module's output that a `decision` is about."""
        with torch.inference_mode(False):
            device = next(self.module.parameters(), torch.empty(0)).device
            self.register_buffer("mean", _per_channel("mean", mean, 0).to(device), persistent=False)
            self.register_buffer("std", _per_channel("std", std, 1).to(device), persistent=False)
        if (self.std <= 0).any():
            raise InputError(f"Every value of std must be above 0, but it is {std}.")
        self._labels = self.classes
        self._learning = self._centred = False
        self._reader: Reader | None = None
        self._layers: dict[tuple[int, ...], Layer] = {}

    @property
    def device(self) -> torch.device:
        return self._weight.device

    @property
    def _weight(self) -> Tensor:
        return next((weight for weight in self.module.parameters() if weight.is_floating_point()), self.mean)

    def forward(self, images: Tensor) -> Tensor:
        return self._run(images)

    def decision(self, label: int | str) -> Self:
        """The yes-or-no classifier for one label of a multi-label model. It shares this one's module."""
        if self.label is not None:
            raise InputError("This classifier is already the decision on one label.")
        number = _label_number(label, self.classes)
        name = self.classes[number] if self.classes else str(number)
        one = copy.copy(self)
        one._modules, one._buffers, one._layers = dict(self._modules), dict(self._buffers), {}
        one.label, one._labels, one.classes, one.multi_label = number, self.classes, (f"not {name}", name), False
        return one

    def layer_pass(self, images: Tensor, differentiable: bool = False) -> LayerPass:
        layer = self.explained_layer(images)
        parts = [self.module.get_submodule(branch.name) for branch in layer.branches]
        runs: Counter[nn.Module] = Counter()
        captured: dict[Branch, Tensor] = {}

        def capture(part: nn.Module, _: Any, output: Any) -> Any:
            runs[part] += 1
            branch = next((b for b, own in zip(layer.branches, parts) if own is part and b.run == runs[part] - 1), None)
            if branch is None:
                return None
            torch.set_grad_enabled(True)  # for a plain map, only the head needs a graph
            tensor = first_tensor(output)
            assert tensor is not None
            exposed = tensor.relu() if branch.rectified else tensor
            captured[branch] = exposed if exposed.requires_grad else exposed.detach().requires_grad_()
            # A later in-place ReLU gets a copy. The tiny offset lets the gradient through the layer's own ReLU.
            return with_tensor(output, tensor, captured[branch] + 1e-30 * branch.rectified)

        with watching(set(parts), capture), torch.set_grad_enabled(differentiable):
            logits = self._run(images)
        if any(runs[part] != branch.runs for branch, part in zip(layer.branches, parts)):
            raise InputError(
                f"How often layer {layer.name!r} runs depends on the batch, so it has no one grid to explain. "
                "Let the model take all images at once, or use an explainer that needs no layer, such as 'gradient'."
            )
        outputs = [captured[branch] for branch in layer.branches]

        def gradient(classes: Tensor) -> Tensor:
            found = [class_gradient(logits, classes, by, differentiable, by is not outputs[-1]) for by in outputs]
            return at_least_float32(layer.gradient_as_grid(*found))

        return LayerPass(logits, at_least_float32(layer.as_grid(*outputs)), gradient)

    def explained_layer(self, images: Tensor) -> Layer:
        key = tuple(images.shape[1:])
        if key not in self._layers or self.layer not in (None, self._layers[key].name):
            with self.learning(False):
                if self._reader is None:  # a first pass may run the module more than once
                    with torch.no_grad():
                        self._run(images[:1])
                self._layers[key] = find_layer(self.module, self._run, images[:1], self.layer)
        return self._layers[key]

    def has_layer(self, images: Tensor) -> bool:
        try:
            return bool(self.explained_layer(images))
        except InputError:
            return False

    def evaluating(self) -> AbstractContextManager[None]:
        """Hold the module in evaluation mode, for code that may call it directly."""
        return in_mode(self.module, False)

    @contextmanager
    def learning(self, enabled: bool = True) -> Iterator[None]:
        """Let dropout and BatchNorm train. Only for copies that heatproof owns."""
        before, self._learning = self._learning, enabled
        try:
            yield
        finally:
            self._learning = before

    def clone(self, sharing: bool = False) -> Self:
        """A copy in float32. With `sharing` its weights are frozen views of these, to be replaced but never written."""
        # weight_norm leaves tensors that deepcopy refuses.
        held = [value for part in self.modules() for value in list(vars(part).values())]
        made: dict[int, Any] = {id(value): value.detach() for value in held if isinstance(value, Tensor)}
        if sharing:
            made |= {id(w): nn.Parameter(w.detach(), False) for w in self.parameters() if type(w) is nn.Parameter}
        for hooks in (part._forward_hooks for part in self.modules()):
            if (kept := OrderedDict(each for each in hooks.items() if not _collects_for_a_cam(each[1]))) != hooks:
                made[id(hooks)] = kept
        return owners_copy(self, made).float()

    def at_layer(self, layer: str | None) -> Self:
        """The same module, explained at another layer."""
        if layer == self.layer:
            return self
        view = copy.copy(self)
        view.layer, view._layers = layer, {}
        return view

    def centred(self) -> Self:
        """The same module and probabilities, with the mean logit subtracted: its maps lack what all classes share."""
        view = copy.copy(self)
        view._centred = True
        return view

    def thawed(self) -> Self:
        """Ready to train. Layers that the user froze stay so, unless all were, as for inference."""
        return self if any(weight.requires_grad for weight in self.parameters()) else self.requires_grad_(True)

    def on(self, device: torch.device) -> Self:
        """This model if it can be judged on `device` as it is, or else a copy that can."""
        tensors = [t for t in chain(self.parameters(), self.buffers()) if t.is_floating_point()]
        if any(t.device != device or t.dtype != torch.float32 or t.is_inference() for t in tensors):
            return self.clone().to(device)
        return self

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.layer if self.label is None else (self.layer, self.label)).encode())
        digest.update(f"softplus {self.softplus:g}".encode() if self.softplus else b"")
        for value in (self.mean, self.std, *self.module.state_dict().values()):
            for tensor in value if isinstance(value, tuple) else [value]:  # a quantised layer packs its weights
                if isinstance(tensor, Tensor):
                    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach()
                    digest.update(plain.float().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def _run(self, images: Tensor) -> Tensor:
        inputs = self.standardise(images)
        smoothing = SmoothReLUs(self.softplus, exact=False) if self.softplus else nullcontext()
        with in_mode(self.module, self._learning), smoothing:
            scores = self._first_scores(inputs) if self._reader is None else self._reader(self.module, inputs)
        return self._finish(at_least_float32(scores))

    def _finish(self, scores: Tensor) -> Tensor:
        """The module's scores as logits. This is linear, so it also turns a linear head's rows into the logits' own."""
        if self.label is not None and self.label >= scores.shape[1]:
            raise InputError(f"There is no label {self.label}: the model's run from 0 to {scores.shape[1] - 1}.")
        logits = two_sided(scores if self.label is None else scores[:, self.label, None])
        return logits - logits.mean(1, keepdim=True) if self._centred else logits

    def _first_scores(self, inputs: Tensor) -> Tensor:
        """Learn how the module's output is read."""
        names = self.classes if self.label is None else self._labels
        with Obstacles(self.module) as obstacles:
            scores, reader, sigmoids = first_reading(self.module, inputs, len(names) if names else None)
        self.multi_label |= sigmoids and self.label is None
        self._reader = obstacles.around(reader)
        return scores if self._reader is reader else self._reader(self.module, inputs)

    def standardise(self, images: Tensor) -> Tensor:
        inputs = (images - self.mean) / self.std
        return (inputs.flip(1) if self.preprocessing.bgr else inputs).to(self._input_dtype)

    @property
    def _input_dtype(self) -> torch.dtype:
        return self._weight.dtype


def as_classifier(model: nn.Module) -> Classifier:
    return model if isinstance(model, Classifier) else Classifier(model)


def class_gradient(logits: Tensor, classes: Tensor, by: Tensor, differentiable: bool, again: bool = False) -> Tensor:
    """Zero where a model cuts its own graph, which the audit's checks then report. `again` keeps the graph."""
    if not logits.requires_grad:
        return torch.zeros_like(by)
    with torch.enable_grad():
        chosen = logits.gather(1, classes[:, None]).sum()
    return torch.autograd.grad(chosen, by, None, differentiable or again, differentiable, materialize_grads=True)[0]


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _collects_for_a_cam(hook: Any) -> bool:
    """These libraries leave a hook on the module that stores every pass, which in a copy nothing would ever clear."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(("pytorch_grad_cam", "torchcam"))


def _layer_name(module: nn.Module, layer: str | nn.Module | None) -> str | None:
    names = {part: name for name, part in module.named_modules() if name}
    if isinstance(layer, nn.Module):
        if layer not in names:
            raise InputError("The layer to explain is not a part of the model.")
        return names[layer]
    if layer is not None and layer not in names.values():
        raise unknown("layer", layer, names.values())
    return layer


def _label_number(label: int | str, names: Sequence[str] | None) -> int:
    for spelling in (str, str.casefold):
        if isinstance(label, str) and spelling(label) in (spelt := [spelling(name) for name in names or ()]):
            return spelt.index(spelling(label))
    if not str(label).isdecimal() or (names and int(label) >= len(names)):
        raise unknown("label", label, names or ())
    return int(label)


def _class_names(classes: Sequence[str] | Mapping) -> tuple[str, ...]:
    """From a list, or a table in either direction between names and numbers."""
    if isinstance(classes, Mapping):
        by_name = all(isinstance(number, int) for number in classes.values())
        names = (
            {number: name for name, number in classes.items()} if by_name else {int(k): v for k, v in classes.items()}
        )
        if sorted(names) != list(range(len(classes))):
            raise InputError("The class numbers must run from 0 without gaps.")
        classes = [names[number] for number in sorted(names)]
    return tuple(map(str, classes))


def _per_channel(name: str, values: Statistic, default: float) -> Tensor:
    try:
        tensor = torch.as_tensor(default if values is None else values, dtype=torch.float32).clone().reshape(-1, 1, 1)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} must be a number, or one per channel, but is {values!r}.") from error
    if not tensor.isfinite().all() or tensor.abs().max() > 10:
        raise InputError(f"The {name} must be given for pixels in [0, 1], but is {values}. Divide it by 255.")
    return tensor
