"""A victim, the images, and what is served: all that a leak run is about."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.data.sources import open_data
from heatproof.errors import InputError
from heatproof.explainers.api import fit_for_the_job
from heatproof.explainers.base import Explainer
from heatproof.explainers.table import EXPLAINERS
from heatproof.extraction.adversary import QUERY_BATCH, Adversary
from heatproof.extraction.countermeasures import map_treatment, poisoned
from heatproof.extraction.images import divide
from heatproof.extraction.oracle import Oracle, Policy
from heatproof.extraction.victim import Answers, Victim, local_service
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Device, first_images, prepare
from heatproof.runtime.devices import pick_device
from heatproof.systems.answers import Store


@dataclass(frozen=True)
class Terms:
    explainer: Explainer | None
    scores: bool
    poison_scores: bool
    map_builder: str | None
    queries_per_image: int


@dataclass
class Scene:
    terms: Terms
    pool: ImageSet
    exam: ImageSet
    victim: Victim
    """Answers the adversary."""
    referee: Victim
    """Labels the examination. For a local model, that needs no maps."""
    model: Classifier | None
    device: torch.device
    classes: tuple[str, ...] | None
    description: dict[str, Any] = field(default_factory=dict)

    def treatment(self, setting: str | None) -> Callable[[Tensor], Tensor]:
        channels = self.exam.read(slice(1)).shape[1]
        return (lambda maps: maps) if setting is None else map_treatment(setting, self.model, channels)

    def hire(self, budget: int, setting: str | None) -> Adversary:
        terms = self.terms
        scores = poisoned if terms.poison_scores else (lambda scores: scores) if terms.scores else None
        policy = Policy(scores, self.treatment(setting) if terms.explainer else None)
        return Adversary(
            self.pool, Oracle(self.victim.answer, policy, budget), terms.map_builder, terms.queries_per_image
        )

    def first_answers(self) -> Answers:
        """For the pool's first images, which the adversary will buy anyway."""
        answers = self.victim.answer(self.pool.read(slice(QUERY_BATCH)))
        if self.terms.scores and answers.scores is None:
            raise InputError("Scores are to be served, but the victim answers only labels.")
        if self.terms.explainer and answers.maps is None:
            raise InputError("The victim returned no maps. Return (labels or scores, maps), or use --explainer none.")
        return answers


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


def set_scene(
    victim: Any, images: Any, evaluation: Any, terms: Terms, wanted: int | None, store: Store, device: Device, seed: int
) -> Scene:
    if not isinstance(victim, nn.Module | str | os.PathLike):
        if not callable(victim):
            raise InputError(f"The victim must be a model or a function, not {type(victim).__name__}.")
        name = getattr(victim, "__qualname__", type(victim).__name__)
        data = open_data(images)
        first_images(data)
        exam = None if evaluation is None else replace(open_data(evaluation), preprocessing=data.preprocessing)
        remote = Victim(victim, f"service {_identity(victim)}", store, QUERY_BATCH)
        about = {"model": name, "data": data.source}
        return Scene(
            terms, *divide(data, exam, wanted, seed), remote, remote, None, pick_device(device or "auto"), None, about
        )
    inputs = prepare(victim, images, device=device, labelled=False)
    exam = None if evaluation is None else prepare(inputs.model, evaluation, labelled=False).data
    pool, exam = divide(inputs.data, exam, wanted, seed)
    model, tuned, size = fit_for_the_job(inputs, terms.explainer or EXPLAINERS["gradcam"])  # which needs one pass, too

    def serving(explainer: Explainer | None) -> Victim:
        name = f"model {inputs.model.fingerprint()} {explainer and (explainer.name, explainer.options)}"
        return Victim(local_service(model, explainer), name, store, size)

    about = {key: value for key, value in inputs.describe().items() if key not in ("labels", "images")}
    return Scene(
        terms, pool, exam, serving(terms.explainer and tuned), serving(None), model, model.device, inputs.classes, about
    )
