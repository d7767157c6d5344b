"""Fitting a user's data to a service, as `prepare` does for a model."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from heatproof.data.imageset import ImageSet
from heatproof.data.labels import match_labels
from heatproof.data.sources import open_data
from heatproof.errors import InputError, unknown
from heatproof.models.inputs import first_images
from heatproof.settings.attack import AttackSettings
from heatproof.systems.answers import Store
from heatproof.systems.service import Service

DEFAULT_QUERIES, RETRIES = 1000, 3
BATCH_SIZE = 16


@dataclass(frozen=True)
class ServiceInputs:
    service: Service
    data: ImageSet
    probe: Tensor
    classes: tuple[str, ...]

    def class_number(self, name: int | str) -> int:
        if name not in self.classes and not str(name).isdecimal():
            raise unknown("class", name, self.classes)
        return self.classes.index(name) if name in self.classes else int(name)

    def describe(self) -> dict[str, object]:
        function = self.service.function
        return {
            "model": getattr(function, "__qualname__", type(function).__name__),
            "classes": len(self.classes),
            "data": self.data.source,
            "images": len(self.data),
            "shape": list(self.probe.shape[1:]),
            "labels": "the service's own predictions" if self.data.labels is None else "given",
            **self.data.describe(),
        }


def open_service(
    function: Any,
    images: Any,
    labels: Any,
    settings: AttackSettings,
    goals: list[str],
    store: Store | None = None,
    size: tuple[int, int] | None = None,
    classes: list[str] | None = None,
) -> ServiceInputs:
    """One query shows what the service answers. Every image is read first, so that a bad one costs nothing."""
    if unused := {"explainer", "label", "ray"} & settings.model_fields_set:
        raise InputError(f"A service gives its own maps and is asked from here, so it takes no {min(unused)}.")
    if getattr(settings, "sweep", None) or getattr(settings, "radius", None):
        raise InputError("A sweep or a radius would pass the service's budget. Audit each ε on its own.")
    if settings.recipe == "paper":
        raise InputError("The `paper` recipe needs gradients, which a service does not give.")
    data = open_data(images, labels, window=settings.window).sample(settings.limit, settings.seed, balanced=True)
    data = replace(data, preprocessing=replace(data.preprocessing, size=size or data.preprocessing.size))
    probe = first_images(data)
    for _ in data.batches(BATCH_SIZE):
        pass
    budget = (settings.queries or DEFAULT_QUERIES) * len(data) * len(goals)
    service = Service(
        function, store, budget, batch_size=settings.batch_size or BATCH_SIZE, retries=RETRIES, signed=True
    )
    first = service.answer(probe[:1])
    if first.maps is None and goals != ["po"]:
        raise InputError("The service returned no maps. Return (labels or scores, maps), or attack only the goal po.")
    named = len(classes or data.classes or ()) or (1 if data.labels is None else int(data.labels.max()) + 1)
    service.classes = max(2, named, int(first.labels) + 1) if first.scores is None else first.scores.shape[1]
    data = match_labels(data, classes, service.classes)
    return ServiceInputs(service, data, probe, data.classes or tuple(map(str, range(service.classes))))
