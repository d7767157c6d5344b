"""The victim, what it serves, and the images: all that a leak run is about."""

import os
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.data.sources import has_splits, open_data
from heatproof.errors import InputError
from heatproof.explainers.api import fit_for_the_job
from heatproof.explainers.base import Explainer
from heatproof.explainers.foreign import with_known_sign
from heatproof.explainers.table import EXPLAINERS, get_explainer
from heatproof.extraction.adversary import QUERY_BATCH, Adversary, shrunk
from heatproof.extraction.countermeasures import map_treatment, poisoned
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs, first_images, prepare
from heatproof.runtime.devices import pick_device
from heatproof.runtime.randomness import seeded
from heatproof.settings.leak import DEFAULT_QUERIES, LeakSettings
from heatproof.systems.answers import Store
from heatproof.systems.service import Answers, Budget, Service, as_maps

FEWEST_IMAGES, FEWEST_UNLABELLED = 8, 1000


@dataclass
class Experiment:
    settings: LeakSettings
    explainer: Explainer | None
    pool: ImageSet
    """The adversary's images, in a seeded order."""
    affordable: int
    """How many of them the budget buys."""
    test_set: ImageSet
    victim: Service
    labeller: Service
    """The victim again, for the test set. A local model need make no maps for that."""
    inputs: Inputs | None = None
    model: Classifier | None = None
    """These two only for a local model."""

    @property
    def device(self) -> torch.device:
        return self.model.device if self.model else pick_device(self.settings.device or "auto")

    @cached_property
    def labelled_test_set(self) -> tuple[Tensor, Tensor]:
        """At the substitutes' size, with the victim's labels."""
        batches = [(shrunk(part), self.labeller.answer(part).labels) for _, part in self.test_set.batches(QUERY_BATCH)]
        return torch.cat([images for images, _ in batches]), torch.cat([labels for _, labels in batches])

    @cached_property
    def first_answers(self) -> Answers:
        """For the first evaluation images, which a service is asked about anyway."""
        answers = self.victim.answer(self.test_set.read(slice(QUERY_BATCH)))
        if self.settings.serves_scores and answers.scores is None:
            raise InputError("Scores are to be served, but the victim answers only labels.")
        if self.explainer and answers.maps is None:
            raise InputError("The victim returned no maps. Return (labels or scores, maps), or use --explainer none.")
        return answers

    def adversary(self, budget: int, setting: str | None) -> Adversary:
        """One who is served the maps as `setting` treats them, and nothing that the threat model withholds."""
        treat = map_treatment(setting, self.model, self.pool.read(slice(1)).shape[1])

        def serve(images: Tensor) -> Answers:
            full = self.victim.answer(images)
            scores = full.scores if self.settings.serves_scores else None
            scores = poisoned(scores) if self.settings.poison_scores and scores is not None else scores
            if not self.explainer or full.maps is None or full.attributions is None:
                return Answers(full.labels, scores, None)
            if setting is None:
                return replace(full, scores=scores)
            if full.attributions.shape[1] == 1:
                return Answers(full.labels, scores, treat(full.maps))
            treated = treat(full.attributions)
            return Answers(full.labels, scores, as_maps(treated, full.maps.shape[1:]), treated)

        return Adversary(self.pool, serve, Budget(budget), self.settings)


def set_up(victim: Any, images: Any, size: tuple[int, int] | None, settings: LeakSettings, store: Store) -> Experiment:
    options = {"samples": settings.explainer_samples} if settings.explainer_samples else {}
    explainer = get_explainer(settings.explainer, **options) if settings.serves_maps else None
    data, evaluation = _open(images, settings)
    if not isinstance(victim, nn.Module | str | os.PathLike):
        if not callable(victim):
            raise InputError(f"The victim must be a model or a function, not {type(victim).__name__}.")
        if settings.label is not None:
            raise InputError("--label is for a model. Have your function return the decision on that label.")
        data = replace(data, preprocessing=replace(data.preprocessing, size=size)) if size else data
        first_images(data)
        evaluation = evaluation and replace(evaluation, preprocessing=data.preprocessing)
        service = Service(victim, store, batch_size=QUERY_BATCH, whole=True)
        return Experiment(settings, explainer, *_divide(data, evaluation, settings), service, service)
    if size:
        raise InputError("`size` is for a function. Give a model its size with heatproof.load(size=…).")
    inputs = prepare(victim, data, device=settings.device, labelled=False, label=settings.label)
    sets = _divide(inputs.data, evaluation and prepare(inputs.model, evaluation, labelled=False).data, settings)
    explainer = explainer and with_known_sign(explainer, inputs.model, inputs.probe)
    model, tuned, batch_size = fit_for_the_job(inputs, explainer or EXPLAINERS["gradcam"])  # which needs one pass, too

    def serving(method: Explainer | None) -> Service:
        def serve(images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
            if method is None:
                with torch.no_grad():
                    return model(images.to(model.device)).softmax(1)
            found = method(model, images.to(model.device))
            return found.logits.softmax(1), found.maps

        name = f"model {inputs.model.fingerprint()} {method and (method.name, method.options)}"
        return Service(serve, store, name=name, batch_size=batch_size, whole=True)

    labeller = serving(None)
    return Experiment(settings, explainer, *sets, serving(tuned) if explainer else labeller, labeller, inputs, model)


def _open(images: Any, settings: LeakSettings) -> tuple[ImageSet, ImageSet | None]:
    """Without their labels, since the adversary has only the victim's."""
    evaluation, split = settings.evaluation, "test" if settings.adversary == "disjoint" else "train"
    if split == "train" and evaluation is None:
        if not (isinstance(images, str | os.PathLike) and has_splits(images)):
            raise InputError(
                f"For --adversary {settings.adversary}, give the victim's training images as --data, and --eval-data."
            )
        evaluation = images
    opened = partial(open_data, window=settings.window, need_labels=False)
    data = replace(opened(images, split=split), labels=None).sample(settings.limit, settings.seed)
    return data, None if evaluation is None else replace(opened(evaluation), labels=None)


def _divide(data: ImageSet, test_set: ImageSet | None, settings: LeakSettings) -> tuple[ImageSet, int, ImageSet]:
    """The adversary's images, how many of them the budget buys, and others to compare the models on."""
    wanted = settings.queries and max(1, settings.queries // settings.queries_per_image)
    digests, pool = data.digests(), torch.randperm(len(data), generator=seeded("leak", settings.seed))
    if test_set is None:
        size = min(settings.eval_images, max(len(data) // 10, min(len(data) // 5, len(data) - (wanted or 0))))
        if size < 2:
            raise InputError(f"{len(data)} images are too few to both query and evaluate. Give some hundreds at least.")
        pool, held = pool[size:], pool[:size]
        asked = {digests[row] for row in pool[: wanted or DEFAULT_QUERIES].tolist()}
        unseen = [row for row in held.tolist() if digests[row] not in asked]  # public data sets repeat the odd image
        _require_apart(size - len(unseen), size // 10, "Remove the repeated images from the data.")
        test_set = data.subset(torch.tensor(unseen))
    else:
        test_set = test_set.sample(settings.eval_images, settings.seed)
        shared = set(digests) & set(test_set.digests())
        _require_apart(len(shared), 0, "Give separate ones, or only --data to have it split.")
    count = wanted or (len(pool) if settings.adversary == "equal" else min(DEFAULT_QUERIES, len(pool)))
    if count > len(pool):
        raise InputError(
            f"The budget needs {count:,} images, but there are only {len(pool):,} to query, beside {len(test_set):,} "
            "to evaluate on. Lower --queries, or give more images."
        )
    if count < FEWEST_IMAGES:
        raise InputError(f"The budget buys only {count} images. Raise --queries to buy at least {FEWEST_IMAGES}.")
    spare = max(FEWEST_UNLABELLED, 2 * count) if settings.unlabelled_images is None else settings.unlabelled_images
    evaluated = set(test_set.digests())
    others = [row for row in pool[count : count + spare].tolist() if digests[row] not in evaluated]
    return data.subset(torch.tensor(pool[:count].tolist() + others)), count, test_set


def _require_apart(shared: int, allowed: int, mend: str) -> None:
    if shared > allowed:
        raise InputError(f"The query and evaluation images overlap in {shared}, which would inflate agreement. {mend}")
