"""Dividing the images between the adversary and the examination."""

from dataclasses import replace

import torch

from heatproof.data.imageset import ImageSet
from heatproof.errors import InputError
from heatproof.runtime.randomness import seeded

MOST_EXAMINED, DEFAULT_QUERIES = 2000, 8000
FEWEST_IMAGES = 8


def divide(data: ImageSet, exam: ImageSet | None, wanted: int | None, seed: int) -> tuple[ImageSet, ImageSet]:
    """`wanted` images for the adversary, in a seeded order, and others to compare the models on."""
    data = replace(data, labels=None)  # the adversary has only the victim's
    digests = data.digests()
    if exam is None:
        size = min(MOST_EXAMINED, max(len(data) // 10, min(len(data) // 5, len(data) - (wanted or 0))))
        if size < 2:
            raise InputError(f"{len(data)} images are too few to both query and evaluate. Give some hundreds at least.")
        order = torch.randperm(len(data), generator=seeded("leak", seed))
        pool, held = order[size:], order[:size]
        asked = {digests[row] for row in pool[: wanted or DEFAULT_QUERIES].tolist()}
        unseen = [row for row in held.tolist() if digests[row] not in asked]  # public data sets repeat the odd image
        _require_apart(size - len(unseen), size // 10, "Remove the repeated images from the data.")
        exam = data.subset(torch.tensor(unseen))
    else:
        exam = replace(exam, labels=None).sample(MOST_EXAMINED, seed)
        _require_apart(
            len(set(digests) & set(exam.digests())), 0, "Give separate ones, or only --data to have it split."
        )
        pool = torch.randperm(len(data), generator=seeded("leak", seed))
    count = wanted or min(DEFAULT_QUERIES, len(pool))
    if count > len(pool):
        raise InputError(
            f"The budget needs {count:,} images, but there are only {len(pool):,} to query, beside {len(exam):,} "
            "to evaluate on. Lower --queries, or give more images."
        )
    if count < FEWEST_IMAGES:
        raise InputError(f"The budget buys only {count} images. Raise --queries to buy at least {FEWEST_IMAGES}.")
    return data.subset(pool[:count]), exam


def _require_apart(shared: int, allowed: int, mend: str) -> None:
    if shared > allowed:
        raise InputError(f"The query and evaluation images overlap in {shared}, which would inflate agreement. {mend}")
