"""The method `joint`: which images a capable thief asks about, and which copies it tries."""

from functools import cache, cached_property, partial

import torch
from torch import Tensor

from heatproof.extraction.backbones import NOTHING, Backbones
from heatproof.extraction.copies import Copy, from_nothing
from heatproof.extraction.experiment import Experiment
from heatproof.extraction.features import Features
from heatproof.extraction.finetuning import fine_tuned
from heatproof.extraction.joint import joint
from heatproof.extraction.linear import linear
from heatproof.extraction.probe import Probe
from heatproof.extraction.selection import choose_queries
from heatproof.runtime.progress import Progress
from heatproof.runtime.randomness import seeded

FROM_NOTHING = "from nothing"
FEWEST_TO_TUNE = 128
"""With fewer images, too few are held out to tell whether fine-tuning helped."""


class Thief:
    """The victim is asked about one budget's worth of images. Other seeds and smaller budgets choose among those."""

    def __init__(self, experiment: Experiment, backbones: Backbones, progress: Progress) -> None:
        self._experiment, self.order = experiment, cache(self._order)
        self._features = [Features(each, experiment.pool, experiment.test_set, progress) for each in backbones.found]
        self._adversary = partial(experiment.adversary, experiment.affordable * experiment.settings.queries_per_image)

    @cached_property
    def rows(self) -> Tensor:
        """The images that the whole budget is spent on."""
        count, adversary = self._experiment.affordable, self._adversary(None)
        if not self._features:
            return torch.arange(count)
        features = self._features[0].pooled[: len(self._experiment.pool)]
        return choose_queries(features, count, lambda rows: adversary.buy(rows).labels, self._experiment.settings.seed)

    def copies(self, signed: bool) -> list[Copy]:
        """The first is tried at every budget, and another takes its place only by beating it."""
        images, probes = self._experiment.labelled_test_set[0], [Probe(each) for each in self._features]
        copies = [Copy(f"probe on {probe.features.backbone.name}", probe) for probe in probes]
        if not probes or signed or NOTHING in (self._experiment.settings.backbone or ()):
            rivals = bool(probes) or signed
            copies.append(Copy(FROM_NOTHING, partial(from_nothing, joint, images, rivals), f"{rivals}", bool(probes)))
        for probe in (
            probe for probe in probes if probe.features.stage is not None and len(self.rows) >= FEWEST_TO_TUNE
        ):
            backbone, pooled = probe.features.backbone, probe.features.pooled
            key = f"{backbone.model.fingerprint()} {backbone.preprocessing} {pooled.shape}"
            copies.append(Copy(f"fine-tuned {backbone.name}", partial(fine_tuned, probe), key, challenger=True))
        return copies + [Copy("linear", partial(linear, images))] * signed

    @cached_property
    def _labels(self) -> Tensor:
        return self._adversary(None).buy(self.rows).labels

    def _order(self, seed: int) -> Tensor:
        """Positions in `rows`. A smaller budget buys the first of them."""
        if seed == self._experiment.settings.seed:
            return torch.arange(len(self.rows))
        if not self._features:
            return torch.randperm(len(self.rows), generator=seeded("queries", seed))
        return choose_queries(self._features[0].pooled[self.rows], len(self.rows), self._labels.__getitem__, seed)
