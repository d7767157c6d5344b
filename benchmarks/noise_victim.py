"""A victim whose maps are pure noise, for `heatproof leak --victim benchmarks/noise_victim.py:serve`."""

import torch
from common import resnet20

from heatproof.runtime.randomness import uniform_per_image

MODEL = resnet20()


@torch.no_grad()
def serve(images):
    return MODEL(images).argmax(1), uniform_per_image(images, "maps")[:, 0]
