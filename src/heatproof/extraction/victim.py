"""The model or service under test, and the checks on what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heatproof.data.imageset import image_digests
from heatproof.data.pixels import as_tensor
from heatproof.errors import InputError
from heatproof.explainers.base import Explainer, resize
from heatproof.models.classifier import Classifier
from heatproof.systems.answers import Arrays, Store

Service = Callable[[Tensor], Any]
"""N×C×H×W pixels to labels (N) or scores (N×K), alone or in a pair with N×H×W maps."""


@dataclass(frozen=True)
class Answers:
    labels: Tensor
    scores: Tensor | None
    maps: Tensor | None


def local_service(model: Classifier, explainer: Explainer | None) -> Service:
    def serve(images: Tensor) -> Any:
        images = images.to(model.device)
        if explainer is None:
            with torch.no_grad():
                return model(images).softmax(1)
        found = explainer(model, images)
        return found.logits.softmax(1), found.maps

    return serve


class Victim:
    """Asks the service only about images that it has not answered before."""

    def __init__(self, service: Service, name: str, store: Store, batch_size: int) -> None:
        self._service, self._name, self._store, self._batch_size = service, name, store, batch_size
        self._form: dict[str, tuple[int, ...]] | None = None
        self.paid = 0

    def answer(self, images: Tensor) -> Answers:
        digests = image_digests(images)
        known = {digest: self._store.get(self._name, digest) for digest in digests}
        new = [row for digest, row in dict(zip(digests, range(len(digests)))).items() if known[digest] is None]
        for start in range(0, len(new), self._batch_size):
            rows = new[start : start + self._batch_size]
            known |= self._buy(images[rows], [digests[row] for row in rows])
        entries = [self._in_form(known[digest] or {}) for digest in digests]
        parts = {name: torch.from_numpy(np.stack([entry[name] for entry in entries])) for name in entries[0]}
        scores, maps = parts.get("scores"), parts.get("map")
        if maps is not None:
            maps = resize(maps.float(), tuple(images.shape[2:]))
        return Answers(parts["label"] if scores is None else scores.argmax(1), scores, maps)

    def _buy(self, images: Tensor, digests: list[bytes]) -> dict[bytes, Arrays]:
        try:
            reply = self._service(images.clone())
        except Exception as error:
            raise InputError(f"The victim failed: {type(error).__name__}: {error}") from error
        self.paid += len(images)
        parts = _read_reply(reply, images)
        entries = [{name: part[row] for name, part in parts.items()} for row in range(len(images))]
        finite = {
            digest: self._in_form(e)
            for digest, e in zip(digests, entries)
            if all(np.isfinite(a).all() for a in e.values())
        }
        self._store.put(self._name, finite.items())
        if len(finite) < len(images):
            raise InputError(
                f"The victim answered NaN or infinity for {len(images) - len(finite)} of {len(images)} images."
            )
        return finite

    def _in_form(self, entry: Arrays) -> Arrays:
        form = {name: array.shape for name, array in entry.items()}
        self._form = self._form or form
        if form != self._form:
            raise InputError(f"The victim changed the shape of its answers, from {self._form} to {form}.")
        return entry


def _read_reply(reply: Any, images: Tensor) -> Arrays:
    is_pair = isinstance(reply, tuple) and len(reply) == 2
    first, maps = reply if is_pair else (reply, None)
    try:
        first, maps = as_tensor(first), None if maps is None else as_tensor(maps).float()
    except ValueError as error:
        raise InputError(f"The victim must answer labels or scores, or a (those, maps) tuple. {error}") from error
    if first.ndim not in (1, 2) or len(first) != len(images):
        raise InputError(
            f"For {len(images)} images the victim's answer has shape {tuple(first.shape)}, not N or N×classes."
        )
    if first.ndim == 2 and not first.is_floating_point() and first.shape[1] > 1 and (first.sum(1) != 1).any():
        raise InputError("The victim answered several whole numbers per image. Give one label, or scores as floats.")
    parts = _scores(first.float()) if first.ndim == 2 and first.shape[1] > 1 else _labels(first.flatten())
    if maps is not None:
        maps = maps[:, 0] if maps.ndim == 4 and maps.shape[1] == 1 else maps
        if maps.ndim != 3 or len(maps) != len(images):
            raise InputError(f"For {len(images)} images the victim's maps have shape {tuple(maps.shape)}, not N×H×W.")
        low, high = maps.amin((1, 2), keepdim=True), maps.amax((1, 2), keepdim=True)
        parts["map"] = ((maps - low) / (high - low).clamp_min(1e-30)).half().numpy()
    return parts


def _scores(scores: Tensor) -> Arrays:
    are_probabilities = (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < 0.05)
    return {"scores": torch.where(are_probabilities[:, None], scores, scores.softmax(1)).numpy()}


def _labels(labels: Tensor) -> Arrays:
    values = labels.double()
    if not values.isfinite().all():
        raise InputError("The victim answered NaN or infinity as a label.")
    if (values != values.round()).any() or values.min() < 0 or values.max() >= 100_000:
        raise InputError(
            "The victim's labels must be class numbers from 0. Give scores as N×classes, two for a binary model."
        )
    return {"label": labels.long().numpy()}
