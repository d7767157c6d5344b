"""Faster copies of a classifier. Each speed-up is kept only if the copy still agrees with the original."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from heatproof.models.borrowing import watching
from heatproof.models.classifier import Classifier, LayerPass, at_least_float32
from heatproof.runtime.devices import has_fast_bfloat16
from heatproof.speedups.graphs import RecordedPass
from heatproof.speedups.kernels import FrozenKernels, Purpose, can_speed_up

FLOAT32_TOLERANCE = 2e-4
BFLOAT16_TOLERANCE = 0.1
LARGE_IMAGE = 128**2


class Tuned(Classifier):
    """A private copy that may run channels-last, in bfloat16, and with its head in closed form."""

    def __init__(self, model: Classifier, sharing: bool) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(model.clone(sharing)))
        self.speedups: list[str] = []
        self._head: str | None = None
        self._folded: dict[str, str] = {}
        self._recorded: RecordedPass | None = None
        self._kernels: Callable[[], AbstractContextManager] = nullcontext
        self._channels_last = self._bfloat16 = False

    def forward(self, images: Tensor) -> Tensor:
        return self._run(images) if self._head is None else self.layer_pass(images, torch.is_grad_enabled()).logits

    def layer_pass(self, images: Tensor, differentiable: bool = False) -> LayerPass:
        if self._head is None:
            return super().layer_pass(images, differentiable)
        layer, head = self.explained_layer(images), self.module.get_submodule(self._head)
        assert isinstance(head, nn.Linear)
        with torch.set_grad_enabled(differentiable):
            activations = (self._recorded or self._activations)(images)
            logits = self._finish(F.linear(activations.mean((2, 3)), head.weight, head.bias))
            rows = self._finish(head.weight.T).T / (layer.grid[0] * layer.grid[1])
        return LayerPass(logits, activations, lambda classes: F.embedding(classes, rows)[..., None, None])

    def record_passes(self) -> None:
        """For a search that differentiates each pass once, before the next."""
        if self._head and self.device.type == "cuda":
            self._recorded = RecordedPass(self._activations)
            self.speedups.append("CUDA graphs")

    def _activations(self, images: Tensor) -> Tensor:
        layer = self.explained_layer(images)
        outputs: list[Tensor] = []

        def capture(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            outputs.append(output.relu() if layer.rectified else output)
            return output.clone() if layer.rectified else output  # the module's own ReLU may be in place

        with self.module.get_submodule(layer.name).register_forward_hook(capture):
            self._run(images)
        if outputs[-1].requires_grad:  # pooling's gradient would pass its own layout down every shortcut
            like = outputs[-1].detach()
            outputs[-1].register_hook(lambda gradient: torch.empty_like(like).copy_(gradient))
        return at_least_float32(layer.as_grid(outputs[-1]))

    @property
    def head(self) -> nn.Linear | None:
        """The linear layer that turns the pooled activations into logits, if the head is no more than that."""
        head = self._head and self.module.get_submodule(self._head)
        return head if isinstance(head, nn.Linear) else None

    @torch.no_grad()
    def follow(self, model: Classifier) -> None:
        """Take over another model's present weights. Only for a `following_copy`."""
        state = model.module.state_dict()
        for conv, norm in self._folded.items():
            folded = _fold(model.module.get_submodule(conv), model.module.get_submodule(norm))
            state[f"{conv}.weight"], state[f"{conv}.bias"] = folded
        for name, tensor in self.module.state_dict().items():
            tensor.copy_(state[name])

    def _run(self, images: Tensor) -> Tensor:
        with (
            torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False)
            if self._bfloat16
            else nullcontext(),
            self._kernels(),
        ):
            return super()._run(images)

    def _standardise(self, images: Tensor) -> Tensor:
        inputs = super()._standardise(images)
        return inputs.contiguous(memory_format=torch.channels_last) if self._channels_last else inputs

    @property
    def _input_dtype(self) -> torch.dtype:
        return self.mean.dtype


Change = Callable[[Tuned, Tensor], str | None]
"""Alters a copy, and names the speed-up if it applied."""


def frozen_copy(model: Classifier, images: Tensor, purpose: Purpose = "search") -> Classifier:
    """A copy for maps stays in float32."""
    changes: list[Change] = [_fold_batch_norms, _closed_form_head, _channels_last, partial(_frozen_kernels, purpose)]
    fast = _tune(model, images, changes, None if purpose.endswith("maps") else _bfloat16_weights, sharing=True)
    return fast.requires_grad_(False) if fast else model


def following_copy(model: Classifier, images: Tensor) -> Tuned | None:
    """A frozen copy whose weights are its own, so that it may `follow` a model in training."""
    fast = frozen_copy(model.clone(), images)
    return fast if isinstance(fast, Tuned) else None


def trainable_copy(model: Classifier, images: Tensor, closed_form: bool) -> Classifier:
    """Has the original's parameters under their own names, so that its weights can be handed back."""
    changes: list[Change] = [_closed_form_head, _channels_last] if closed_form else [_channels_last]
    return (_tune(model, images, changes, _bfloat16, sharing=False) or model.clone()).thawed()


def has_batch_norm(model: Classifier) -> bool:
    return any(isinstance(part, nn.BatchNorm2d) for part in model.modules())


def _tune(
    model: Classifier, images: Tensor, exact: list[Change], rounding: Change | None, sharing: bool
) -> Tuned | None:
    """The exact changes are checked in float32 first, where bfloat16's tolerance cannot hide a mistake."""
    probe = images[: 1 if images[0, 0].numel() > LARGE_IMAGE else 2]
    with_layer = model.has_layer(probe)
    expected = _behaviour(model, probe, with_layer)

    if with_layer and not torch.allclose(expected[2], expected[2][..., :1, :1]):  # spares a doomed copy
        exact = [change for change in exact if change is not _closed_form_head]

    def attempt(changes: list[Change], start: Tuned | None = None) -> Tuned | None:
        with suppress(Exception):  # a user's module may object to a speed-up in any way
            fast = start or Tuned(model, sharing)
            fast.speedups += [name for change in changes if (name := change(fast, probe))]
            tolerance = BFLOAT16_TOLERANCE if fast._bfloat16 else FLOAT32_TOLERANCE
            # ReLU masks flip in bfloat16, so gradients through the head are held to it in float32 only.
            pairs = list(zip(_behaviour(fast, probe, with_layer), expected))[: 2 if fast._bfloat16 else 3]
            if all((got - want).norm() <= tolerance * want.norm() for got, want in pairs):
                return fast
        return None

    kept, best = exact, attempt(exact)
    if best is None:
        kept = []
        for change in exact:
            if fast := attempt([*kept, change]):
                kept, best = [*kept, change], fast
    if rounding and has_fast_bfloat16(model.device):
        return attempt([rounding], best) or (attempt(kept) if kept else None)  # a failure has spoilt `best`
    return best


def _behaviour(model: Classifier, images: Tensor, with_layer: bool) -> list[Tensor]:
    if not with_layer:
        with torch.no_grad():
            return [model(images)]
    passed = model.layer_pass(images)
    gradient = passed.gradient(torch.zeros(len(images), dtype=torch.long, device=images.device))
    return [part.detach() for part in (passed.logits, passed.activations, gradient.expand_as(passed.activations))]


def _fold_batch_norms(fast: Tuned, images: Tensor) -> str | None:
    """Pairs are found by watching one pass, which works where tracing does not."""
    if not has_batch_norm(fast):
        return None
    names = {part: name for name, part in fast.module.named_modules()}
    explained = {layer.name for layer in fast._layers.values()}
    calls: Counter[nn.Module] = Counter()
    convolved: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: dict[nn.Conv2d, nn.BatchNorm2d] = {}

    def note(part: nn.Module, inputs: Any, output: Any) -> None:
        calls[part] += 1
        if type(part) is nn.Conv2d:
            convolved[:] = [(part, output)]
        elif isinstance(part, nn.BatchNorm2d) and part.running_var is not None:
            pairs.update({conv: part for conv, result in convolved if inputs and result is inputs[0]})

    with watching(fast.module.modules(), note), torch.no_grad():
        fast._run(images[:1])
    for conv, norm in pairs.items():
        if calls[conv] == calls[norm] == 1 and names[conv] not in explained:
            conv.weight, conv.bias = _fold(conv, norm)
            # timm keeps the activation inside its norm layers.
            fast.module.set_submodule(names[norm], nn.Sequential(*norm.children()).eval())
            fast._folded[names[conv]] = names[norm]
    return "BatchNorm folded" if fast._folded else None


def _fold(conv: Any, norm: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )


def _closed_form_head(fast: Tuned, images: Tensor) -> str | None:
    fast._head = [name for name, part in fast.module.named_modules() if isinstance(part, nn.Linear)][-1]
    return "closed-form map"


def _channels_last(fast: Tuned, images: Tensor) -> str | None:
    fast.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    fast._channels_last = True
    return "channels-last"


def _frozen_kernels(purpose: Purpose, fast: Tuned, images: Tensor) -> str | None:
    if not (images.is_cpu and can_speed_up(fast.module)):
        return None
    fast._kernels = partial(FrozenKernels, purpose)
    return "faster kernels"


def _bfloat16(fast: Tuned, images: Tensor) -> str | None:
    fast._bfloat16 = True
    return "bfloat16"


def _bfloat16_weights(fast: Tuned, images: Tensor) -> str | None:
    """Frozen weights are cast once, where autocast would cast them on every pass."""
    for part in fast.module.modules():
        if isinstance(part, nn.Conv2d | nn.Linear) and part is not fast.head:
            part.to(torch.bfloat16)
    return _bfloat16(fast, images)
