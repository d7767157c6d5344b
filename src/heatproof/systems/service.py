"""A user's function as the system under test: queries counted against a budget, and answers checked."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from heatproof.data.pixels import as_tensor
from heatproof.errors import InputError
from heatproof.explainers.base import resize, to_maps, to_signed_maps
from heatproof.systems.answers import Arrays, Store, StoredAnswers
from heatproof.systems.base import Outputs, System

MOST_CLASSES = 100_000
FIRST_PAUSE = 0.05
"""In seconds, before a failed call is made again. Each further pause is ten times as long."""


class BudgetSpent(InputError):
    pass


@dataclass
class Budget:
    limit: int | None
    spent: int = 0

    def allows(self, count: int) -> bool:
        return self.limit is None or self.spent + count <= self.limit

    def charge(self, count: int) -> None:
        if not self.allows(count):
            raise BudgetSpent(f"{count} more queries would pass the budget: {self.spent} of {self.limit} are spent.")
        self.spent += count


@dataclass(frozen=True)
class Answers:
    labels: Tensor
    scores: Tensor | None
    maps: Tensor | None
    attributions: Tensor | None = None
    """N×C×h×w, with the sign, channels, scale and size that were served. Only if the service is `whole`."""


class Service(System):
    """`function` takes N×C×H×W pixels, and gives labels (N) or scores (N×K), alone or in a pair with N×H×W maps."""

    def __init__(
        self,
        function: Callable[[Tensor], Any],
        store: Store | None = None,
        budget: int | None = None,
        *,
        name: str | None = None,
        batch_size: int = 64,
        classes: int = 2,
        retries: int = 0,
        signed: bool = False,
        whole: bool = False,
    ) -> None:
        """Answers are stored under `name`. `classes` is the least width of the logits that stand for bare labels.

        A call that fails is made again up to `retries` times, and paid for each time. With `signed`, a map that has
        negative values keeps them. With `whole`, maps may have channels, and answers have them as `attributions`.
        """
        self.retries, self.signed, self.whole = retries, signed, whole
        self.function, self.budget, self.batch_size, self.classes = function, Budget(budget), batch_size, classes
        self.paid = 0
        """The images that the function itself was asked about."""
        self._stored = store and StoredAnswers(store, name or f"service {_identity(function)}", batch_size)
        self._form: dict[str, tuple[int, ...]] | None = None

    @property
    def spent(self) -> int:
        """Every image counts, even one whose answer was stored."""
        return self.budget.spent

    def __call__(self, images: Tensor) -> Outputs:
        """The maps are blank if the function gives none."""
        answers = self.answer(images)
        if answers.scores is None:
            self.classes = max(self.classes, int(answers.labels.max()) + 1)
            logits = F.one_hot(answers.labels, self.classes).float()
        else:
            logits = answers.scores.clamp_min(1e-30).log()
        maps = torch.zeros_like(images[:, 0]) if answers.maps is None else answers.maps
        return Outputs(images, logits.to(images.device), maps.to(images.device))

    def answer(self, images: Tensor) -> Answers:
        """What the function said, on the CPU, with maps in [0, 1] at the images' size."""
        self.budget.charge(len(images))
        if self._stored:
            parts = self._stored.answers(images.detach(), self._ask, self._ask_beyond_the_call)
        else:
            replies = [self._ask(part) for part in images.detach().split(self.batch_size)]
            parts = {name: np.concatenate([reply[name] for reply in replies]) for name in replies[0]}
        if not all(np.isfinite(part).all() for part in parts.values()):
            raise InputError("The service answered NaN or infinity.")
        scores, maps = (torch.from_numpy(parts[name]).float() if name in parts else None for name in ("scores", "map"))
        labels = torch.from_numpy(parts["label"]) if scores is None else scores.argmax(1)
        if maps is not None and self.whole:
            low, high = torch.from_numpy(parts["range"]).T[..., None, None, None]
            served = torch.lerp(low, high, maps if maps.ndim == 4 else maps[:, None])
            return Answers(labels, scores, as_maps(served, tuple(images.shape[2:])), served)
        return Answers(labels, scores, None if maps is None else resize(maps, tuple(images.shape[2:])))

    def _ask(self, images: Tensor) -> Arrays:
        parts = _read_reply(self._call(images), len(images), self.signed, self.whole)
        form = {name: part.shape[1:] for name, part in parts.items()}
        self._form = self._form or form
        if form != self._form:
            raise InputError(f"The service changed the shape of its answers, from {self._form} to {form}.")
        return parts

    def _call(self, images: Tensor) -> Any:
        for attempt in count():
            self.paid += len(images)
            try:
                return self.function(images.clone())
            except Exception as error:
                if attempt == self.retries:
                    raise InputError(f"The service failed: {type(error).__name__}: {error}") from error
            self.failures += 1
            self.budget.charge(len(images))
            time.sleep(FIRST_PAUSE * 10**attempt)

    def _ask_beyond_the_call(self, images: Tensor) -> Arrays | None:
        if not self.budget.allows(len(images)):
            return None
        self.budget.charge(len(images))
        return self._ask(images)


def as_maps(attributions: Tensor, size: tuple[int, ...]) -> Tensor:
    """Summed over channels, and scaled to [0, 1], or to [-1, 1] where there are negative values."""
    summed = attributions.sum(1)
    signed = summed.amin((1, 2), keepdim=True) < 0
    return torch.where(signed, to_signed_maps(summed, size), to_maps(summed, size))


def _read_reply(reply: Any, count: int, signed: bool, whole: bool) -> Arrays:
    first, maps = reply if isinstance(reply, tuple) and len(reply) == 2 else (reply, None)
    try:
        first, maps = as_tensor(first), None if maps is None else as_tensor(maps).float()
    except ValueError as error:
        raise InputError(f"The service must answer labels or scores, or a (those, maps) tuple. {error}") from error
    if first.ndim not in (1, 2) or len(first) != count:
        raise InputError(f"For {count} images the service's answer has shape {tuple(first.shape)}, not N or N×classes.")
    parts = {"scores": _scores(first)} if first.ndim == 2 and first.shape[1] > 1 else {"label": _labels(first)}
    if maps is not None and whole:
        parts |= _whole_maps(maps, count)
    elif maps is not None:
        maps = maps.sum(1) if maps.ndim == 4 and maps.shape[1] in ((1, 3) if signed else (1,)) else maps
        if maps.ndim != 3 or len(maps) != count:
            raise InputError(f"For {count} images the service's maps have shape {tuple(maps.shape)}, not N×H×W.")
        low, high = maps.amin((1, 2), keepdim=True), maps.amax((1, 2), keepdim=True)
        scaled = (maps - low) / (high - low).clamp_min(1e-30)
        parts["map"] = torch.where((low < 0) & signed, to_signed_maps(maps, maps.shape[1:]), scaled)
    return {name: part.numpy() for name, part in parts.items()}


def _whole_maps(maps: Tensor, count: int) -> dict[str, Tensor]:
    """Each scaled to [0, 1], where half precision suits any scale, with the range that undoes this."""
    channels_last = maps.ndim == 4 and maps.shape[1] > 4 and maps.shape[3] in (1, 3)
    if maps.ndim not in (3, 4) or channels_last or len(maps) != count:
        raise InputError(f"For {count} images the service's maps have shape {tuple(maps.shape)}, not N×H×W or N×C×H×W.")
    low, high = maps.flatten(1).aminmax(dim=1, keepdim=True)
    scaled = ((maps.flatten(1) - low) / (high - low).clamp_min(1e-30)).view(maps.shape)
    return {"map": scaled.squeeze(1) if maps.ndim == 4 else scaled, "range": torch.cat([low, high], 1)}


def _scores(scores: Tensor) -> Tensor:
    if not scores.is_floating_point() and (scores.sum(1) != 1).any():
        raise InputError("The service answered several whole numbers per image. Give one label, or scores as floats.")
    scores = scores.float()
    are_probabilities = (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < 0.05)
    return torch.where(are_probabilities[:, None], scores, scores.softmax(1))


def _labels(labels: Tensor) -> Tensor:
    values = labels.double()
    if not values.isfinite().all():
        raise InputError("The service answered NaN or infinity as a label.")
    if (values != values.round()).any() or values.min() < 0 or values.max() >= MOST_CLASSES:
        raise InputError(
            "The service's labels must be class numbers from 0. Give scores as N×classes, two for a binary model."
        )
    return labels.flatten().long()


def _identity(service: Any) -> str:
    """What tells one function from another across runs, though not its code, which the user may have had to mend."""
    if isinstance(service, partial):
        return f"{_identity(service.func)} {_settings(*service.args, *service.keywords.values())}"
    code = getattr(service, "__code__", None)
    if code is None:
        return type(service).__qualname__
    body = (code.co_code, code.co_names, _settings(*code.co_consts)) if service.__name__ == "<lambda>" else ""
    captured = _settings(*(cell.cell_contents for cell in service.__closure__ or ()))
    return hashlib.sha256(
        f"{Path(code.co_filename).name} {service.__qualname__} {body} {captured}".encode()
    ).hexdigest()


def _settings(*values: Any) -> str:
    """Hashed, since one of them may be an access key."""
    return hashlib.sha256(
        repr([value for value in values if isinstance(value, str | int | float)]).encode()
    ).hexdigest()
