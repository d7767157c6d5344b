"""What is kept of each batch. Images and maps are not, apart from the gallery's."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from heatproof.attacks.problem import Candidates
from heatproof.attacks.recipes import Campaign
from heatproof.auditing.measure import as_frame, change_columns, clean_columns, goal_columns
from heatproof.data.pixels import thumbnails
from heatproof.metrics.maps import Spread

GALLERY_IMAGES = 4
CURVE_POINTS = 100


@dataclass
class Tally:
    frames: defaultdict[str, list[pd.DataFrame]] = field(default_factory=lambda: defaultdict(list))
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    """By goal, 2×steps: images with the wanted prediction, and their summed map term."""
    spread: Spread = field(default_factory=Spread)
    original_spread: Spread = field(default_factory=Spread)
    pictures: dict[str, np.ndarray] = field(default_factory=dict)

    def add(
        self, rows: Tensor, campaign: Campaign, goals: list[str], noise: Candidates, original: Tensor | None
    ) -> None:
        clean = campaign.clean
        contrast = {"contrast": clean.maps.var((1, 2), correction=0)}
        self.frames["clean"].append(as_frame(rows, clean_columns(campaign, original) | contrast))
        self.frames["noise"].append(as_frame(rows, change_columns(campaign, noise, original)))
        for goal in goals:
            self.frames[goal].append(as_frame(rows, goal_columns(campaign, campaign[goal], original)))
            self._add_curve(goal, torch.stack(campaign[goal].history.curves()).double().sum(1).numpy())
        self.spread.add(clean.maps)
        if original is not None:
            self.original_spread.add(original)
        if not self.pictures:  # the first images, so that nobody chose them
            for name, found in {"clean": clean, **{goal: campaign[goal].best for goal in goals}}.items():
                self.pictures[f"{name}.images"] = thumbnails(found.images[:GALLERY_IMAGES])
                self.pictures[f"{name}.maps"] = thumbnails(found.maps[:GALLERY_IMAGES, None])
                self.pictures[f"{name}.predictions"] = found.predictions[:GALLERY_IMAGES].cpu().numpy()
            self.pictures["target.maps"] = thumbnails(campaign.arena.target.map[None, None])

    def merge(self, later: "Tally") -> "Tally":
        for name, frames in later.frames.items():
            self.frames[name] += frames
        for goal, curve in later.curves.items():
            self._add_curve(goal, curve)
        self.spread.merge(later.spread)
        self.original_spread.merge(later.original_spread)
        self.pictures = self.pictures or later.pictures
        return self

    def table(self, name: str) -> pd.DataFrame:
        return pd.concat(self.frames[name], ignore_index=True)

    def convergence(self, goal: str) -> dict[str, Any]:
        curve = self.curves[goal] / self.spread.count
        steps = np.unique(np.linspace(0, curve.shape[1] - 1, CURVE_POINTS).round().astype(int))
        return {"steps": steps, "prediction_as_wanted": curve[0, steps].round(5), "map_term": curve[1, steps].round(5)}

    def _add_curve(self, goal: str, curve: np.ndarray) -> None:
        both = [curve, self.curves.get(goal, np.zeros((2, 1)))]
        length = max(each.shape[1] for each in both)
        self.curves[goal] = np.add(*(np.pad(each, ((0, 0), (0, length - each.shape[1])), "edge") for each in both))
