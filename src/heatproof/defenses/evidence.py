"""What a classifier bases its decision on, in a form that `anchor` can hold still."""

from dataclasses import dataclass

import torch
from torch import Tensor

from heatproof.explainers.cam import gradcam
from heatproof.models.classifier import Classifier
from heatproof.runtime.state import unfused_attention

MOST_CLASSES = 5
"""Each costs a pass through the head. The others' maps follow from the activations, since the head is frozen."""


@dataclass(frozen=True)
class Evidence:
    logits: Tensor
    activations: Tensor
    classes: Tensor
    """N×k"""
    maps: Tensor
    """N×k×h×w: each class's signed Grad-CAM map, less the mean of the k, so without what all classes share."""

    def detach(self) -> "Evidence":
        return Evidence(*(part.detach() for part in vars(self).values()))


def read_evidence(model: Classifier, images: Tensor, classes: Tensor | None = None) -> Evidence:
    """For `classes`, or else the likeliest. In a model with no layer to explain, the logits stand in for one."""
    with unfused_attention():
        passed = model.layer_pass(images, differentiable=True) if model.has_layer(images) else None
    logits = passed.logits if passed else model(images)
    if classes is None:
        classes = logits.topk(min(MOST_CLASSES, logits.shape[1])).indices
    if passed:
        activations = passed.activations
        weighted = (gradcam(activations, passed.gradient(each)) * activations for each in classes.T)
        maps = torch.stack([each.sum(1) for each in weighted], 1)
    else:
        activations = (logits - logits.mean(1, keepdim=True))[..., None, None]
        maps = logits.gather(1, classes)[..., None, None]
    return Evidence(logits, activations, classes, maps - maps.mean(1, keepdim=True))
