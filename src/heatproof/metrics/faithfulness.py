"""Does a map point at what the model uses?"""

from collections.abc import Callable

import torch
from torch import Tensor

DELETION_SHARES = (0.1, 0.3, 0.5, 0.7)


@torch.no_grad()
def deletion_faithfulness(model: Callable[[Tensor], Tensor], images: Tensor, maps: Tensor, classes: Tensor) -> Tensor:
    """The class's probability with the coldest pixels deleted, less that with the hottest deleted.

    This is the gap between two deletion curves: 0 for a map that knows nothing, and 1 at most.
    """
    fill = images.mean((2, 3), keepdim=True)

    def remaining(heat: Tensor) -> Tensor:
        ranks = heat.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(1).view_as(heat)[:, None]
        variants = (torch.where(ranks < share * heat[0].numel(), fill, images) for share in DELETION_SHARES)
        return torch.cat([model(variant).softmax(1).gather(1, classes[:, None]) for variant in variants], 1).mean(1)

    return remaining(-maps) - remaining(maps)
