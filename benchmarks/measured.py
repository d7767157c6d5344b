"""The figures in figures.jsonl, and differences between them with 95% intervals."""

import json
import math
from pathlib import Path
from statistics import mean

from heatproof.metrics.intervals import student

FIGURES = Path(__file__).parent / "figures.jsonl"


def read():
    return [json.loads(line) for line in FIGURES.read_text().splitlines()]


LINES = read()


def keep(new):
    """Each line replaces the one from the same place. The file is read late, as other runs may add to it."""
    latest = {json.dumps(line["where"]): line for line in [*read(), *new]}
    FIGURES.write_text("".join(json.dumps(line) + "\n" for line in latest.values()))


def lines(study, **where):
    wanted = where | {"study": study}
    return [line for line in LINES if all(line["where"].get(key) == value for key, value in wanted.items())]


def figure(part, name, study, **where):
    """Its value and interval in the one line that fits, or None if that has not been measured."""
    found = lines(study, **where)
    return found[0]["figures"][part].get(name) if found else None


def difference(first, second):
    """By Newcombe's method. It takes the two as independent, which errs on the wide side for the same images."""
    if not (first and second):
        return None
    gap = first[0] - second[0]
    below = math.hypot(first[0] - first[1], second[2] - second[0])
    return gap, gap - below, gap + math.hypot(first[2] - first[0], second[0] - second[1])


def by_seed(extraction, part, name="agreement"):
    found = lines("extraction", extraction=extraction)
    return {line["where"]["seed"]: line["figures"][part][name][0] for line in found if name in line["figures"][part]}


def over_seeds(first, second=None):
    """The mean of `first`, or of its lead over `second`. Each seed has other images, so their doubt is in it too."""
    values = (
        list(first.values()) if second is None else [first[seed] - second[seed] for seed in first if seed in second]
    )
    return (mean(values), *student(values)) if len(values) > 1 else None
