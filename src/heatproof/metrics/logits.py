"""Measures of N×K logits, one value per image."""

import torch
from torch import Tensor

MASKED_GAP = 30
"""A class whose logit lies this many times further down than the top two are large has been switched off."""


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much the best other class beats `classes`."""
    others = logits.scatter(1, classes[:, None], -torch.inf).amax(1)
    return others - logits.gather(1, classes[:, None])[:, 0]


def logit_scale(logits: Tensor) -> Tensor:
    """The mean gap to the top logit. Losses are measured against it, so that scaling the logits changes nothing."""
    top = logits.detach().topk(2).values
    gaps = top[:, :1] - logits.detach()
    live = gaps <= MASKED_GAP * top.abs().sum(1, keepdim=True)
    return ((gaps * live).sum(1) / live.sum(1)).clamp_min(1e-20)
