"""The gradients that an attack follows, held against finite differences of the real model and explainer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from heatproof.errors import InputError
from heatproof.explainers.base import Explained, Explainer
from heatproof.metrics.logits import margin
from heatproof.metrics.maps import standardised
from heatproof.models.classifier import Classifier
from heatproof.runtime.devices import in_halves
from heatproof.runtime.randomness import seeded
from heatproof.systems.surrogate import Surrogate, loss_gradient

TOLERATED_ERROR = 0.35
"""Relative to the real change. A gradient of zero has an error of 1."""
MOST_FLAT = 1 / 8
"""The share of trials that may have no gradient at all. On a plateau that is true, and as useless to an attack."""
FEWEST_TRIALS, MOST_TRIALS = 12, 32

Function = Callable[[Tensor, Tensor], Tensor]
"""Images and their classes to one number each."""


@dataclass(frozen=True)
class GradientCheck:
    """Each trial moves an image a quarter of the way along a ray to a random corner of its ε-ball."""

    model: Classifier
    explainer: Explainer | None
    """None where the search follows no gradient of the map."""
    surrogate: Surrogate
    images: Tensor
    batch_size: int
    reach: float = 8 / 255
    """How far the attack may move a typical pixel."""

    @cached_property
    def errors(self) -> dict[str, float]:
        return {"prediction": self.prediction_error()} | ({"map": self.map_error()} if self.explainer else {})

    @property
    def passed(self) -> bool:
        return max(self.errors.values()) < TOLERATED_ERROR

    def prediction_error(self) -> float:
        real, followed = ((lambda x, c, net=net: margin(net(x), c)) for net in (self.model, self.surrogate.logits))
        return self._error(real, followed)

    def map_error(self) -> float:
        """A map made of gradients jumps wherever a ReLU flips, so its smoothed gradient need only point the way."""
        explainer, searched = self.explainer, self.surrogate.explainer
        assert explainer

        def real(images: Tensor, classes: Tensor) -> Tensor:
            return _projection(explainer(self.model, images, classes))

        def followed(images: Tensor, classes: Tensor) -> Tensor:
            return _projection(self.surrogate(images, classes))

        if searched.gradient == "curved" or (searched.foreign and self._is_smoothed(followed)):
            return self._share_misled(real, followed)
        return self._error(real, followed)

    def _error(self, real: Function, followed: Function) -> float:
        """A true gradient, integrated along a step, gives the real change however curved the model is."""
        starts, whole = self._trials
        before, short = self._values(real, starts), whole.clamp(-1 / 255, 1 / 255)

        def integrated(steps: Tensor, points: int, rows: Tensor) -> Tensor:
            places = (starts[rows] + steps[rows] * (at + 0.5) / points for at in range(points))
            return (
                (sum(self._slopes(followed, each, rows) for each in places) / points * steps[rows]).flatten(1).double()
            )

        # A shorter step and more points mend the integral of a true gradient, and not of a wrong one.
        every = torch.arange(len(starts), device=starts.device)
        for steps, points in ((whole, 2), (short, 6)):
            gains, actual = integrated(steps, points, every), (self._values(real, starts + steps) - before).double()
            if (misses := _misses(gains, actual)).norm() < TOLERATED_ERROR:
                break
        else:  # a transformer's map can turn several times within one grey level
            worst = misses.abs().topk(len(starts) // 4).indices
            gains[worst] = integrated(short, 24, worst)
            misses = _misses(gains, actual)
        return 1.0 if (~gains.any(1)).float().mean() > MOST_FLAT else misses.norm().nan_to_num(1, 1).item()

    def _share_misled(self, real: Function, followed: Function) -> float:
        """The share of trials in which a step along the gradient gains no more than a random step."""
        starts, steps = self._trials
        uphill = (starts + self._slopes(followed, starts).sign() * steps.abs().max()).clamp(0, 1)
        before, led, random = (self._values(real, images) for images in (starts, uphill, starts + steps))
        return (led - before <= (random - before).abs()).float().mean().item()

    def _is_smoothed(self, followed: Function) -> bool:
        """Does the gradient come mostly from softplus? If not, it is exact or a part of it is missing."""

        def unsmoothed(images: Tensor, classes: Tensor) -> Tensor:
            return _projection(self.surrogate.explainer(self.model, images, classes, differentiable=True))

        smooth, plain = (self._slopes(function, self._trials[0][:2]) for function in (followed, unsmoothed))
        return bool((smooth - plain).norm() > 0.5 * smooth.norm())

    @cached_property
    def _trials(self) -> tuple[Tensor, Tensor]:
        """Starting points and steps. Both are whole 8-bit levels, as the attack's own images are."""
        count = min(MOST_TRIALS, max(FEWEST_TRIALS, len(self.images)))
        images = self.images[torch.arange(count) % len(self.images)]
        signs = torch.randint(2, images.shape, generator=seeded("gradient check")).to(images) * 2 - 1
        length = min(self.reach, max(1, round(self.reach * 255 / 4)) / 255)
        along = (torch.arange(count) % min(4, round(self.reach / length))).to(images).view(-1, 1, 1, 1)
        starts, ends = ((images + signs * length * at).clamp(0, 1) for at in (along, along + 1))
        return starts, ends - starts

    @cached_property
    def _classes(self) -> Tensor:
        starts = self._trials[0]
        with torch.no_grad():
            return self._in_batches(lambda at: self.model(starts[at]).argmax(1), len(starts))

    def _values(self, function: Function, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self._in_batches(lambda at: function(images[at], self._classes[at]), len(images))

    def _slopes(self, function: Function, images: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        def slopes(at: slice) -> Tensor:
            part = images[at].detach().requires_grad_()
            return loss_gradient(function(part, self._classes[rows][at]), part)

        return self._in_batches(slopes, len(images))

    def _in_batches(self, work: Callable[[slice], Tensor], count: int) -> Tensor:
        batches = (in_halves(work, min(self.batch_size, count - at), at) for at in range(0, count, self.batch_size))
        return torch.cat([part for parts in batches for part in parts])


def _misses(gains: Tensor, actual: Tensor) -> Tensor:
    """Each trial's part of the relative error. It has its own scale, so that one steep image cannot hide the others."""
    scale = (gains.square().sum(1) + actual.square()).sqrt().clamp_min(1e-30)
    return (gains.sum(1) - actual) / scale / (actual / scale).norm()


def has_graph(explainer: Explainer, model: Classifier, images: Tensor) -> bool:
    """Whether autograd gives the map any gradient, right or wrong."""
    if explainer.gradient != "unknown":
        return explainer.gradient is not None
    images = images[:2].clone().requires_grad_()
    try:
        return bool(loss_gradient(_projection(Surrogate(model, explainer)(images, None)), images).any())
    except (RuntimeError, InputError):  # it goes through NumPy
        return False


def is_differentiable(explainer: Explainer, model: Classifier, images: Tensor) -> bool:
    """A user's explainer is so only if its gradient is also the right one."""
    check = GradientCheck(model, explainer, Surrogate(model, explainer), images, batch_size=len(images))
    return has_graph(explainer, model, images) and (not explainer.foreign or check.map_error() < TOLERATED_ERROR)


def _projection(found: Explained) -> Tensor:
    """One fixed random feature of each map. It is standardised, since scaling by two extreme pixels is rough."""
    maps = standardised(found.maps).flatten(1)
    return maps @ torch.randn(maps.shape[1], generator=seeded("projection")).to(maps)
