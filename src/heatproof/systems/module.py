"""A PyTorch module and its explainer, as the system under test."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from heatproof.explainers.base import Explained, Explainer, require_finite
from heatproof.explainers.foreign import with_known_sign
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.logits import logit_scale
from heatproof.metrics.maps import mse
from heatproof.models.batching import fitting_batch_size
from heatproof.models.classifier import Classifier
from heatproof.speedups.copies import Tuned, frozen_copy
from heatproof.systems.base import Outputs, System
from heatproof.systems.gradient_check import GradientCheck, has_graph, is_differentiable
from heatproof.systems.stand_ins import find_twin, straight_through
from heatproof.systems.surrogate import Surrogate, averaged

SEARCH_DRAWS, JUDGING_DRAWS = 3, 8
"""How many passes of a random model or explainer are averaged."""


@dataclass
class ModuleSystem(System):
    """Attacks search on the surrogates, and only the real model and explainer say what they achieved."""

    model: Classifier
    explainer: Explainer
    surrogates: tuple[Surrogate, ...]
    route: str
    """How the search reaches the maps, in words."""
    by_transfer: bool
    """The explainer has no true gradient, so the surrogates use other explainers."""
    batch_size: int
    is_random: bool = False
    gradient_check: GradientCheck | None = None

    def __post_init__(self) -> None:
        self.has_gradients, self.cost = True, self.explainer.passes * (JUDGING_DRAWS if self.is_random else 1)

    @classmethod
    def build(
        cls, model: Classifier, explainer: Explainer, probe: Tensor, tuned: bool = True, batch_size: int | None = None
    ) -> Self:
        explainer = with_known_sign(explainer, model, probe)
        is_random = _is_random(model, explainer, probe)
        twin = find_twin(explainer, model, probe) if explainer.foreign and not is_random else None
        model, searched = twin or (model, explainer)
        fast = frozen_copy(model, probe, order=1 if searched.uses_layer else 2) if tuned else model
        if isinstance(fast, Tuned) and searched.uses_layer:
            fast.record_passes()
        pairs = [(model if searched.foreign else fast, searched)] if has_graph(searched, model, probe) else []
        if searched.gradient in (None, "unknown"):
            names = ["gradcam", "gradient"] if model.has_layer(probe) else ["gradient"]
            pairs += [(fast, EXPLAINERS[name]) for name in names]
        draws = SEARCH_DRAWS if is_random else 1
        passes = [partial(Surrogate(model, each, draws), classes=None) for _, each in pairs]
        passes += [partial(explainer, model)] * explainer.foreign
        batch_size = batch_size or min(fitting_batch_size(model, probe, each) for each in passes)
        direct = bool(explainer.masking) or is_differentiable(searched, model, probe)
        route = (
            f"through the built-in {searched.name}, which gives the same maps"
            if twin
            else "through a few of the explainer's masks at each step"
            if explainer.masking
            else "through the explainer's own gradient"
            if direct
            else "by transfer from other explainers, and by queries"
        )
        surrogates = tuple(Surrogate(*pair, draws) for pair in pairs)
        return cls(model, explainer, surrogates, route, not direct, batch_size, is_random)

    @property
    def surrogate(self) -> Surrogate:
        return self.surrogates[0]

    def __call__(self, images: Tensor) -> Outputs:
        found = self.explain(images)
        return Outputs(images, found.logits, found.maps)

    def explain(self, images: Tensor, classes: Tensor | None = None) -> Explained:
        draws, parts = JUDGING_DRAWS if self.is_random else 1, []
        for at in torch.arange(len(images)).split(self.batch_size):
            wanted = None if classes is None else classes[at]
            parts.append(averaged(partial(self.explainer, self.model), self.model, images[at], wanted, draws))
        logits, attributions = torch.cat([p.logits for p in parts]), torch.cat([p.attributions for p in parts])
        return require_finite(Explained(logits, attributions, parts[0].size, any(p.signed for p in parts)), images)

    def grid(self, probe: Tensor) -> Tensor:
        """The cells of the map, with False for any that the model never looks at."""
        searched = self.explainer if self.by_transfer else self.surrogate.explainer
        if self.explainer.masking:
            return torch.ones(probe.shape[2:])
        if searched.uses_layer:
            return self.model.explained_layer(probe).seen
        return torch.ones(searched(self.model, probe[:1]).attributions.shape[1:])

    def checked_on(self, images: Tensor, reach: float) -> Self:
        """With a check of its gradients on these images, which runs when it is first asked."""
        explainer = None if self.by_transfer or self.explainer.masking else self.explainer
        check = GradientCheck(self.model, explainer, self.surrogate, images, self.batch_size, reach)
        return replace(self, gradient_check=check)

    def through_each_surrogate(self) -> list[Self]:
        return [replace(self, surrogates=(surrogate,)) for surrogate in self.surrogates]

    def seen_through(self) -> Self:
        """With a surrogate that ignores whatever masks the gradient in front of the network."""
        usable = next(each for each in self.surrogates if each.explainer.module is None)
        return replace(self, surrogates=(replace(usable, model=straight_through(self.model)),))

    def centred(self) -> Self:
        """The same probabilities, with maps that lack the part that all classes share.

        Another library's object holds a model of its own, so its twin stands in for it, if it has one.
        """
        surrogates = tuple(replace(each, model=each.model.centred()) for each in self.surrogates)
        twin = self.explainer.foreign and not self.by_transfer
        explainer = self.surrogate.explainer if twin else self.explainer
        return replace(self, model=self.model.centred(), explainer=explainer, surrogates=surrogates)


@torch.no_grad()
def _is_random(model: Classifier, explainer: Explainer, probe: Tensor) -> bool:
    """A built-in explainer that samples has a seed, and repeats itself."""
    found = explainer(model, probe) if explainer.foreign or explainer.uses_layer else None
    first, second = model(probe), model(probe)
    if ((first - second).abs().amax(1) > 1e-3 * logit_scale(first)).any():
        return True
    return bool(found and explainer.foreign and mse(found.maps, explainer(model, probe).maps).max() > 1e-5)
