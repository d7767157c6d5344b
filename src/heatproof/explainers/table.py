"""Every explainer by name, and users' own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from heatproof.errors import InputError, choose, unknown
from heatproof.explainers import cam, gradients, masking, perturbation
from heatproof.explainers.base import Explainer
from heatproof.explainers.foreign import foreign_explainer
from heatproof.models.classifier import Classifier
from heatproof.runtime.plugins import import_object
from heatproof.settings.attack import SamplingSettings

ExplainerLike = str | Explainer | Callable[[Classifier, Tensor, Tensor], Tensor] | object
"""A name, `file.py:name`, a function, or an object of Captum, grad-cam, TorchCAM or Zennit."""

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
        masking.masking_explainer("rise", masking.rise, samples=1000, cells=7, seed=0),
        masking.masking_explainer("lime", masking.lime, samples=1000, seed=0),
        masking.masking_explainer("occlusion", masking.occlusion, cells=8),
        masking.masking_explainer("kernel-shap", masking.kernel_shap, samples=1000, seed=0),
    )
}


def get_explainer(method: ExplainerLike, **options: Any) -> Explainer:
    if isinstance(method, str):
        method = import_object(method) if ":" in method else choose("explainer", method, EXPLAINERS)
    explainer = method if isinstance(method, Explainer) else foreign_explainer(method)
    for name in options.keys() - explainer.options.keys():
        raise unknown(f"option of {explainer.name}", name, explainer.options)
    options = SamplingSettings.of(options).given()
    if options.get("samples", explainer.fewest_samples) < explainer.fewest_samples:
        raise InputError(f"{explainer.name} compares samples with each other, so it needs at least two.")
    return replace(explainer, options=explainer.options | options)
