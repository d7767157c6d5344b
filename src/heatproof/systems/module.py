"""A PyTorch module and its explainer, as the system under test."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from heatproof.explainers.base import Explained, Explainer, require_finite
from heatproof.explainers.table import EXPLAINERS
from heatproof.models.batching import fitting_batch_size
from heatproof.models.classifier import Classifier
from heatproof.speedups.copies import Tuned, frozen_copy
from heatproof.systems.base import Outputs, System
from heatproof.systems.gradient_check import has_graph, is_differentiable
from heatproof.systems.surrogate import Surrogate


@dataclass
class ModuleSystem(System):
    """Attacks search on the surrogates, and only the real model and explainer say what they achieved."""

    model: Classifier
    explainer: Explainer
    surrogates: tuple[Surrogate, ...]
    by_transfer: bool
    """The explainer has no true gradient, so the surrogates use other explainers."""
    batch_size: int

    def __post_init__(self) -> None:
        self.has_gradients, self.is_random, self.cost = True, self.explainer.random, self.explainer.passes

    @classmethod
    def build(
        cls, model: Classifier, explainer: Explainer, probe: Tensor, tuned: bool = True, batch_size: int | None = None
    ) -> Self:
        explainer(model, probe)
        fast = frozen_copy(model, probe, order=1 if explainer.uses_layer else 2) if tuned else model
        if isinstance(fast, Tuned) and explainer.uses_layer:
            fast.record_passes()
        surrogates = []
        if has_graph(explainer, model, probe):
            surrogates.append(Surrogate(model if explainer.foreign else fast, explainer))
        if explainer.gradient in (None, "unknown"):
            names = ["gradcam", "gradient"] if model.has_layer(probe) else ["gradient"]
            surrogates += [Surrogate(fast, EXPLAINERS[name]) for name in names]
        passes = (partial(Surrogate(model, each.explainer), classes=None) for each in surrogates)
        batch_size = batch_size or min(fitting_batch_size(model, probe, each) for each in passes)
        return cls(model, explainer, tuple(surrogates), not is_differentiable(explainer, model, probe), batch_size)

    @property
    def surrogate(self) -> Surrogate:
        return self.surrogates[0]

    def __call__(self, images: Tensor) -> Outputs:
        found = self.explain(images)
        return Outputs(images, found.logits, found.maps)

    def explain(self, images: Tensor, classes: Tensor | None = None) -> Explained:
        batches = (slice(start, start + self.batch_size) for start in range(0, len(images), self.batch_size))
        parts = [self.explainer(self.model, images[at], None if classes is None else classes[at]) for at in batches]
        logits, attributions = torch.cat([p.logits for p in parts]), torch.cat([p.attributions for p in parts])
        return require_finite(Explained(logits, attributions, parts[0].size), images)

    def through_each_surrogate(self) -> list[Self]:
        return [replace(self, surrogates=(surrogate,)) for surrogate in self.surrogates]

    def centred(self) -> Self:
        """The same probabilities, with maps that lack the part that all classes share."""
        surrogates = tuple(replace(each, model=each.model.centred()) for each in self.surrogates)
        return replace(self, model=self.model.centred(), surrogates=surrogates)
