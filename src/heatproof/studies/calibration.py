"""A threshold τ for a new target, from people's judgements (section 3.4 of the first paper)."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from heatproof.attacks.api import attack
from heatproof.attacks.targets import make_target
from heatproof.data.pixels import thumbnails
from heatproof.data.tables import read_table, read_text
from heatproof.errors import InputError, listing
from heatproof.explainers.base import resize
from heatproof.metrics.maps import mse
from heatproof.models.inputs import Inputs
from heatproof.report.pictures import as_picture, coloured
from heatproof.runs.csv import write_csv
from heatproof.runtime.files import write_text
from heatproof.runtime.progress import Progress

STRENGTHS = (1, 2, 4, 8, 16, 32)
"""ε × 255. A range of them gives maps on both sides of any threshold."""
THRESHOLDS = np.arange(20, 201) / 1000
VOTES = {"yes": 1, "y": 1, "1": 1, "true": 1, "no": 0, "n": 0, "0": 0, "false": 0}


def export_maps(inputs: Inputs, target: str, folder: Path, seed: int, progress: Progress, **options: Any) -> None:
    """Write each map beside the target, an empty labels.csv, and the distances, which labellers should not see."""
    size = inputs.probe.shape[2], inputs.probe.shape[3]
    wanted = make_target(target, size).map
    parts = []
    for number, strength in enumerate(STRENGTHS[: len(inputs.data)]):
        progress("attacking", number / len(STRENGTHS))
        some = inputs.data.subset(slice(number, None, len(STRENGTHS)))
        parts.append(
            attack(
                inputs.model, some, None, "pp-targeted", eps=strength / 255, seed=seed, target=target, **options
            ).maps
        )
    maps = torch.cat(parts)[torch.randperm(len(inputs.data))]
    names = [f"{number:04d}.png" for number in range(len(maps))]
    (folder / "maps").mkdir()
    for name, found in zip(names, maps):
        left, right = thumbnails(resize(torch.stack([wanted, found]), (192, round(192 * size[1] / size[0])))[:, None])
        gap = np.full((len(left), 8, 3), 255, np.uint8)
        as_picture(np.hstack([coloured(left), gap, coloured(right)])).save(folder / "maps" / name)
    write_csv(pd.DataFrame({"map": names, "close": ""}), folder / "labels.csv")
    write_text(folder / "distances.json", json.dumps(dict(zip(names, mse(maps, wanted).tolist()))))


def calibrate(folder: Path, label_files: list[Path]) -> dict[str, float | None]:
    """Every column beside `map`, in any of the files, is one person's labels."""
    distances = json.loads(read_text(folder / "distances.json"))
    votes = np.array([column for path in label_files for column in _read_votes(path, list(distances))]).T
    if not votes.size:
        raise InputError("The label files have no column of labels beside `map`.")
    share = votes.mean(1)
    decided = share != 0.5
    close, distance = share[decided] > 0.5, np.array(list(distances.values()))[decided]
    if close.all() or not close.any():
        raise InputError("A threshold needs both maps that a majority called close and maps that it did not.")
    under = distance < THRESHOLDS[:, None]
    scores = np.sqrt(under[:, close].mean(1) * (~under[:, ~close]).mean(1))
    if scores.max() <= 0.5:
        raise InputError("No threshold from 0.02 to 0.2 separates these labels better than chance.")
    best = THRESHOLDS[scores == scores.max()]
    return {
        "tau": best[len(best) // 2],
        "geometric_mean": scores.max(),
        "fleiss_kappa": fleiss_kappa(votes),
        "labellers": votes.shape[1],
        "maps": len(votes),
        "tied_maps": int((~decided).sum()),
    }


def fleiss_kappa(votes: np.ndarray) -> float | None:
    """For maps × labellers votes of 0 or 1."""
    people, yes = votes.shape[1], votes.sum(1)
    by_chance = votes.mean() ** 2 + (1 - votes.mean()) ** 2
    if people < 2 or by_chance == 1:
        return None
    observed = ((yes * (yes - 1) + (people - yes) * (people - yes - 1)) / (people * (people - 1))).mean()
    return float((observed - by_chance) / (1 - by_chance))


def _read_votes(path: Path, names: list[str]) -> list[list[int]]:
    header, rows = read_table(path, ["map"])
    people = [column for column in header if column != "map"]
    by_map = {row["map"]: row for row in rows.values()}
    if len(by_map) < len(rows) or by_map.keys() != set(names):
        odd = listing(sorted(by_map.keys() ^ set(names))) or "a map is listed twice"
        raise InputError(f"{path} must list each exported map once: {odd}.")
    for line, row in rows.items():
        for person in people:
            if row[person].lower() not in VOTES:
                raise InputError(f"Line {line} of {path} has {row[person]!r} under {person!r}. Write yes or no.")
    return [[VOTES[by_map[name][person].lower()] for name in names] for person in people]
