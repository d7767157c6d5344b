"""What an attack can differentiate when the explainer's or the model's own gradient will not do."""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.errors import InputError
from heatproof.explainers.base import Explainer
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.maps import mse
from heatproof.models.classifier import Classifier

TWIN_MSE = 2e-5


def find_twin(explainer: Explainer, model: Classifier, probe: Tensor) -> tuple[Classifier, Explainer] | None:
    """A built-in explainer that gives the same maps for the two likeliest classes, with the model at its layer."""
    parts = (explainer.layer or "").split(".")
    names = {name for name, _ in model.module.named_modules() if name}
    # The object's own model may wrap the module.
    layer = next((name for at in range(len(parts)) if (name := ".".join(parts[at:])) in names), model.layer)
    ranked = model(probe).topk(2).indices.T
    model, wanted = model.at_layer(layer), [explainer(model, probe, classes).maps for classes in ranked]
    for built_in in EXPLAINERS.values():
        twin = replace(built_in, signed=explainer.signed)
        if twin.gradient and twin.passes == 1 and wanted[0].any():
            try:
                if all(mse(twin(model, probe, c).maps, maps).max() < TWIN_MSE for c, maps in zip(ranked, wanted)):
                    return model, twin
            except InputError:  # the layer gives no grid
                continue
    return None


def straight_through(model: Classifier) -> Classifier:
    """A copy in which whatever comes before the first convolution has the gradient of the identity.

    This is Athalye et al.'s BPDA. It sees through rounding, filters and detach() in front of a network.
    """
    copy, waiting = model.clone(sharing=True), list[Tensor]()

    def note(_: nn.Module, inputs: Any) -> None:
        waiting[:] = inputs[:1]

    def reroute(_: nn.Module, inputs: Any) -> Any:
        if not waiting or (image := waiting.pop()).shape[:2] != inputs[0].shape[:2]:
            return None
        image = F.interpolate(image, inputs[0].shape[2:], mode="bilinear")
        return inputs[0].detach() + (image - image.detach()), *inputs[1:]

    copy.module.register_forward_pre_hook(note)
    for part in copy.module.modules():
        if isinstance(part, nn.Conv2d):
            part.register_forward_pre_hook(reroute)
    return copy
