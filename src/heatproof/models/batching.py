"""How many images fit in one pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from heatproof.models.classifier import Classifier

CPU_BUDGET = 512 * 2**20
"""Larger batches leave the caches and run no faster."""
CPU_CEILING = 2 * 2**30


def fitting_batch_size(model: Classifier, images: Tensor, work: Callable[[Tensor], object]) -> int:
    """Measured from what autograd keeps for one image, and never from free memory, so that runs repeat."""
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work(images[:1].clone().requires_grad_())
    needed = max(sum(kept.values()), 16 * images[0].nbytes)
    if model.device.type == "cuda":
        return max(1, min(8192, torch.cuda.get_device_properties(model.device).total_memory // 8 // needed))
    return max(1, min(128, CPU_BUDGET // needed), min(8, CPU_CEILING // needed))
