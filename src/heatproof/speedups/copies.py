"""Faster copies of a classifier. Each speed-up is kept only if the copy still agrees with the original."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from heatproof.models.borrowing import watching
from heatproof.models.classifier import Classifier, LayerPass, at_least_float32
from heatproof.models.layers import Layer
from heatproof.runtime.devices import has_fast_bfloat16
from heatproof.runtime.randomness import uniform_per_image
from heatproof.speedups.agreement import BY_LAYER, agree, behaviour
from heatproof.speedups.graphs import RecordedPass, can_record

LARGE_IMAGE = 128**2


class Tuned(Classifier):
    """Runs a private copy of a classifier, perhaps channels-last, in bfloat16, and with its head in closed form."""

    _plain: Classifier

    def __init__(self, plain: Classifier) -> None:
        super().__init__(plain.module, plain.mean, plain.std, classes=plain.classes, preprocessing=plain.preprocessing)
        object.__setattr__(self, "_plain", plain)  # as a submodule, it would put each weight in the state twice
        self.softplus = plain.softplus
        self.speedups: list[str] = []
        self._head: str | None = None
        self._folded: dict[str, str] = {}
        self._recorded: RecordedPass | None = None
        self._channels_last = self._bfloat16 = False

    @property
    def head(self) -> nn.Linear | None:
        """The linear layer that turns the pooled activations into logits, if the head is no more than that."""
        head = self._head and self.module.get_submodule(self._head)
        return head if isinstance(head, nn.Linear) else None

    def forward(self, images: Tensor) -> Tensor:
        return self._run(images) if self._head is None else self.layer_pass(images, torch.is_grad_enabled()).logits

    def layer_pass(self, images: Tensor, differentiable: bool = False) -> LayerPass:
        if (head := self.head) is None:
            return super().layer_pass(images, differentiable)
        with torch.set_grad_enabled(differentiable):
            activations = (self._recorded or self._activations)(images)
            logits = self._finish(self._plain._finish(F.linear(activations.mean((2, 3)), head.weight, head.bias)))
            rows = self._finish(self._plain._finish(head.weight.T)).T / activations.shape[2:].numel()
        return LayerPass(logits, activations, lambda classes: F.embedding(classes, rows)[..., None, None])

    def explained_layer(self, images: Tensor) -> Layer:
        with self._precision(images):
            return self._plain.explained_layer(images)

    def learning(self, enabled: bool = True) -> Any:
        return self._plain.learning(enabled)

    def record_passes(self) -> None:
        """For a search that differentiates each pass once, before the next."""
        if self._head and can_record(self.device):
            self._recorded = RecordedPass(self._activations)
            self.speedups.append("CUDA graphs")

    @torch.no_grad()
    def follow(self, model: Classifier) -> None:
        """Take over another model's present weights. Only for a `following_copy`."""
        state = model.module.state_dict()
        for conv, norm in self._folded.items():
            folded = _fold(model.module.get_submodule(conv), model.module.get_submodule(norm))
            state[f"{conv}.weight"], state[f"{conv}.bias"] = folded
        for name, tensor in self.module.state_dict().items():
            tensor.copy_(state[name])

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

    def _run(self, images: Tensor) -> Tensor:
        if self._channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        with self._precision(images):
            return self._finish(self._plain._run(images))

    def _precision(self, images: Tensor) -> AbstractContextManager:
        return (
            torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False) if self._bfloat16 else nullcontext()
        )


Change = Callable[[Tuned, Tensor], str | None]
"""Alters a copy, and names the speed-up if it applied."""


def frozen_copy(
    model: Classifier, images: Tensor, purpose: Literal["search", "maps"] = "search", order: int = 2
) -> Classifier:
    """A copy for maps stays in float32. It is checked on as many derivatives by the pixels as `order` says."""
    changes: list[Change] = [_fold_batch_norms, _closed_form_head, _channels_last]
    fast = _tune(model, images, changes, _bfloat16_weights if purpose == "search" else None, order, sharing=True)
    return fast.requires_grad_(False) if fast else model


def following_copy(model: Classifier, images: Tensor, order: int = 2) -> Tuned | None:
    """A frozen copy whose weights are its own, so that it may `follow` a model in training."""
    fast = frozen_copy(model.clone(), images, order=order)
    return fast if isinstance(fast, Tuned) else None


def trainable_copy(model: Classifier, images: Tensor, closed_form: bool, order: int = 2) -> Classifier:
    """Has the original's parameters under their own names, so that its weights can be handed back."""
    changes: list[Change] = [_closed_form_head, _channels_last] if closed_form else [_channels_last]
    return (_tune(model, images, changes, _bfloat16, order, sharing=False) or model.clone()).thawed()


@torch.enable_grad()
def _tune(
    model: Classifier, images: Tensor, exact: list[Change], rounding: Change | None, order: int, sharing: bool
) -> Tuned | None:
    """The exact changes are checked in float32 first, where bfloat16's tolerance cannot hide a mistake."""
    probe = images[: 1 if images[0, 0].numel() > LARGE_IMAGE else 2].detach()
    # In a flat region, rounding alone would decide which pixel gets the gradient of a max-pooling.
    probe = probe.lerp(uniform_per_image(probe, "probe").abs(), 0.005)
    with_layer, expected = model.has_layer(probe), []
    with suppress(RuntimeError):  # a derivative that the original lacks is not asked of its copy
        for name, part in behaviour(model, probe, with_layer, order):
            expected.append((name, part.detach()))
    by_layer = dict(expected).get(BY_LAYER)
    if by_layer is None or not torch.allclose(by_layer, by_layer[..., :1, :1]):  # the head does more than pool
        exact = [change for change in exact if change is not _closed_form_head]

    def attempt(changes: list[Change], start: Tuned | None = None) -> Tuned | None:
        with suppress(Exception):  # a user's module may object to a speed-up in any way
            fast = start or Tuned(model.clone(sharing))
            fast.speedups += [name for change in changes if (name := change(fast, probe))]
            if expected and agree(behaviour(fast, probe, with_layer, order), expected, fast._bfloat16):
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


def _fold_batch_norms(fast: Tuned, images: Tensor) -> str | None:
    """Pairs are found by watching one pass, which works where tracing does not."""
    if not any(isinstance(part, nn.BatchNorm2d) for part in fast.modules()):
        return None
    names = {part: name for name, part in fast.module.named_modules()}
    explained = fast.explained_layer(images).name if fast.has_layer(images) else None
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
        fast(images[:1])
    for conv, norm in pairs.items():
        if calls[conv] == calls[norm] == 1 and names[conv] != explained:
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


def _bfloat16(fast: Tuned, images: Tensor) -> str | None:
    fast._bfloat16 = True
    return "bfloat16"


def _bfloat16_weights(fast: Tuned, images: Tensor) -> str | None:
    """Frozen weights are cast once, not by autocast on every pass. The first stays, since it sets the input's type."""
    for part in [part for part in fast.module.modules() if isinstance(part, nn.Conv2d | nn.Linear)][1:]:
        if part is not fast.head:
            part.to(torch.bfloat16)
    return _bfloat16(fast, images)
