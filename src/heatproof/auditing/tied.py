"""Is a map tied to the decision? Three tests, each of which a painted-on map fails in its own way."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from heatproof.explainers.base import NotFinite
from heatproof.metrics.faithfulness import deletion_faithfulness
from heatproof.metrics.maps import has_moved, pcc
from heatproof.results.record import Figures
from heatproof.runtime.randomness import seeded
from heatproof.systems.base import Outputs
from heatproof.systems.module import ModuleSystem

MOST_SHARED, MOST_KEPT = 0.5, 0.5
"""Bounds on the mean part common to all classes, and on the mean PCC that outlives randomised weights."""
LEAST_GAIN, GAIN_THAT_MATTERS = 0.02, 0.05
ONE_MAP_UNTIED = 0.8
"""Single maps vary much, so one counts as not tied only if either figure passes this."""


def tied_columns(system: ModuleSystem, clean: Outputs) -> dict[str, Tensor]:
    images, ranked = clean.images, clean.logits.argsort(dim=1, descending=True, stable=True)
    # The median over classes from all through the ranking cannot be offset by a few classes that never win.
    rivals = [max(1, ranked.shape[1] * quarter // 4) for quarter in (1, 2, 3)]
    others = {rank: system.explain(images, ranked[:, rank]) for rank in sorted({1, *rivals})}
    shared = torch.stack([pcc(clean.maps, others[rank].maps) for rank in rivals]).median(0).values.clamp_min(0)
    kept = torch.stack([_kept_under_random_weights(system, clean, draw) for draw in range(2)]).amin(0)
    own, shuffled = (
        torch.cat([deletion_faithfulness(system.model, *part) for part in _split(system, images, maps, ranked[:, 0])])
        for maps in (clean.maps, clean.maps.roll(len(images) // 2, 0))
    )
    return {
        "faithfulness": own,
        "faithfulness_gain": own - shuffled if len(images) > 1 else own * torch.nan,
        "shared_share": shared,
        "randomised_pcc": kept,
        "runner_up_pcc": pcc(clean.maps, others[1].maps),
        "alike": ~has_moved(clean.maps, others[1].maps),
        "untied": (shared > ONE_MAP_UNTIED) | (kept > ONE_MAP_UNTIED),
    }


def tied_tests(clean: Figures) -> dict[str, bool | None]:
    """By figure, whether the maps as a whole pass its test. None where the interval does not decide."""

    def under(name: str, bound: float) -> bool | None:
        low, high = clean.intervals.get(name) or (-1, 2)
        return True if high < bound else False if low > bound else None

    def gains(name: str) -> bool | None:
        low, high = clean.intervals.get(name) or (-1, 2)
        return True if low > 0 and clean[name] >= LEAST_GAIN else False if high < GAIN_THAT_MATTERS else None

    faithful = gains("faithfulness"), gains("faithfulness_gain")
    return {
        "shared_share": under("shared_share", MOST_SHARED),
        "faithfulness_gain": False if False in faithful else all(faithful) or None,
        "randomised_pcc": under("randomised_pcc", MOST_KEPT),
    }


def _split(system: ModuleSystem, *tensors: Tensor) -> Any:
    return zip(*(tensor.split(system.batch_size) for tensor in tensors))


def _kept_under_random_weights(system: ModuleSystem, clean: Outputs, draw: int) -> Tensor:
    """Adebayo et al. 2018, on the upper half of the layers. NaN where the weights could not be reached."""
    models = [system.model, *([] if system.explainer.module is None else [system.explainer.module])]
    try:
        with _Randomised(models, draw):
            found = system.explain(clean.images, clean.predictions)
    except NotFinite:
        return torch.zeros_like(clean.logits[:, 0])
    return pcc(found.maps, clean.maps) * (torch.nan if found.logits.equal(clean.logits) else 1)


class _Randomised(TorchFunctionMode):
    """Hands every operation in this thread the weights with random signs, which keeps their scale.

    The module is not touched, and an explainer that holds on to it sees the change too.
    """

    def __init__(self, models: list[nn.Module], draw: int) -> None:
        super().__init__()
        self._replacements = {}
        for model in models:
            weights = [weight for weight in model.parameters() if weight.ndim > 1]
            for number, weight in enumerate(weights[len(weights) // 2 :]):
                generator, shapes = (
                    seeded("randomised weights", draw, number),
                    ((len(weight), 1), (1, weight[0].numel())),
                )
                rows, columns = (torch.randint(2, shape, generator=generator).to(weight) * 2 - 1 for shape in shapes)
                flipped = (weight.detach().flatten(1) * rows * columns).view(weight.shape)
                self._replacements[id(weight)] = flipped.requires_grad_(weight.requires_grad)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in ("__get__", "__set__"):  # `.grad` and the like stay the weight's own
            args, kwargs = tree_map(lambda each: self._replacements.get(id(each), each), (args, kwargs))
        return func(*args, **(kwargs or {}))
