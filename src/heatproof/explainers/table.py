"""Every explainer by name, and users' own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from heatproof.errors import InputError, choose, unknown
from heatproof.explainers import cam, gradients, perturbation
from heatproof.explainers.base import Explainer, explained_classes
from heatproof.models.classifier import Classifier, at_least_float32
from heatproof.runtime.plugins import import_object
from heatproof.settings.attack import SamplingSettings

ExplainerLike = str | Explainer | Callable[[Classifier, Tensor, Tensor], Tensor]

EXPLAINERS = {
    explainer.name: explainer
    for explainer in (
        cam.cam("gradcam", cam.gradcam),
        cam.cam("gradcam++", cam.gradcam_plus_plus),
        cam.cam("hirescam", cam.hirescam),
        Explainer("gradient", gradients.gradient, gradient="curved"),
        Explainer("gradient-x-input", gradients.gradient_x_input, gradient="curved"),
        Explainer("smoothgrad", gradients.smoothgrad, {"samples": 16, "sigma": 0.1, "seed": 0}, "curved", random=True),
        Explainer("integrated-gradients", gradients.integrated_gradients, {"samples": 16}, "curved"),
        Explainer("mask", perturbation.mask, {"samples": 100}),
        Explainer("rise", perturbation.rise, {"samples": 1000, "cells": 7, "seed": 0}, random=True, fewest_samples=2),
        Explainer("lime", perturbation.lime, {"samples": 1000, "seed": 0}, random=True, fewest_samples=2),
    )
}


def get_explainer(method: ExplainerLike, **options: Any) -> Explainer:
    if isinstance(method, str):
        method = import_object(method) if ":" in method else choose("explainer", method, EXPLAINERS)
    explainer = method if isinstance(method, Explainer) else _custom(method)
    for name in options.keys() - explainer.options.keys():
        raise unknown(f"option of {explainer.name}", name, explainer.options)
    options = SamplingSettings.of(options).given()
    if options.get("samples", explainer.passes) < explainer.fewest_samples:
        raise InputError(f"{explainer.name} compares samples with each other, so it needs at least two.")
    return replace(explainer, options=explainer.options | options)


def _custom(function: Any) -> Explainer:
    name = getattr(function, "__name__", type(function).__name__)

    def compute(
        model: Classifier, images: Tensor, classes: Tensor | None, differentiable: bool
    ) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(differentiable):
            logits = model(images)
        given = images if differentiable and images.requires_grad else images.detach().clone().requires_grad_()
        gradients = {weight: weight.grad for weight in model.parameters()}
        model.zero_grad()
        try:
            with torch.enable_grad():
                maps = torch.as_tensor(function(model, given, explained_classes(logits, classes)), device=images.device)
        except Exception as error:
            raise InputError(f"The explainer {name}(model, images, classes) failed: {error!r}") from error
        finally:  # it may have called backward()
            for weight, gradient in gradients.items():
                weight.grad = gradient
        channels_first = maps.ndim == 4 and maps.shape[1] in (1, images.shape[1])
        if not (maps.ndim == 3 or channels_first) or len(maps) != len(images):
            raise InputError(f"The explainer {name} must return N×H×W or N×C×H×W maps, but gave {tuple(maps.shape)}.")
        maps = at_least_float32(maps).to(images.dtype)
        return logits, maps if maps.ndim == 3 else maps.abs().sum(1)

    return Explainer(name, compute, gradient="unknown", foreign=True)
