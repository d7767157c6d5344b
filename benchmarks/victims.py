"""Services in front of the undefended ResNet-20, for `heatproof leak --victim benchmarks/victims.py:NAME`."""

import torch
from common import resnet20

from heatproof.runtime.randomness import uniform_per_image

MODEL = resnet20()


@torch.no_grad()
def noise(images):
    return MODEL(images).argmax(1), uniform_per_image(images, "maps")[:, 0]


@torch.enable_grad()
def gradient(images):
    """Signed, with its three channels."""
    best = MODEL(images := images.clone().requires_grad_()).max(1)
    return best.indices, torch.autograd.grad(best.values.sum(), images)[0]
