"""The audit of some of the images. Shards merge, and keep no image or map apart from the gallery's."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from heatproof.attacks.base import AttackResult
from heatproof.attacks.criterion import Attacker, Batch
from heatproof.attacks.goals import GOALS
from heatproof.attacks.recipes import get_attack
from heatproof.auditing.gallery import gallery, merged
from heatproof.auditing.radius import radius_columns
from heatproof.auditing.tied import tied_columns
from heatproof.data.imageset import image_digests
from heatproof.data.pixels import save_png
from heatproof.metrics.figures import Change, figures_of
from heatproof.metrics.maps import Spread, is_blank, pcc
from heatproof.runtime.progress import Progress, silent
from heatproof.systems.base import Outputs, System
from heatproof.systems.module import ModuleSystem

LARGE_SHARED_PCC = 0.9
"""A map's shared part is large if the map correlates less than this with itself without that part."""


@dataclass
class Shard:
    tables: dict[str, list[pd.DataFrame]] = field(default_factory=dict)
    """Rows of per-image figures: for "clean", "noise", each goal, "misclassified" and "without_shared"."""
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    """By goal, 2×steps: how many images have the wanted prediction, and their summed map term."""
    spread: Spread = field(default_factory=Spread)
    reference_spread: Spread = field(default_factory=Spread)
    pictures: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, name: str, rows: Tensor, columns: dict[str, Tensor]) -> None:
        values = {column: each.cpu().numpy().copy() for column, each in ({"row": rows} | columns).items()}
        self.tables.setdefault(name, []).append(pd.DataFrame(values))

    def table(self, name: str) -> pd.DataFrame:
        rows = pd.concat(self.tables.get(name) or [pd.DataFrame({"row": np.empty(0, int)})])
        return rows.sort_values("row", kind="stable", ignore_index=True)

    def merge(self, later: "Shard") -> Self:
        for name, frames in later.tables.items():
            self.tables.setdefault(name, []).extend(frames)
        for goal, curve in later.curves.items():
            both = [curve, self.curves.get(goal, np.zeros((2, 1)))]
            length = max(each.shape[1] for each in both)
            self.curves[goal] = np.add(*(np.pad(each, ((0, 0), (0, length - each.shape[1])), "edge") for each in both))
        self.spread.merge(later.spread)
        self.reference_spread.merge(later.reference_spread)
        self.pictures = merged(self.pictures, later.pictures)
        return self


@dataclass(frozen=True)
class Plan:
    """All that is needed to audit any of the images, here or on another machine."""

    system: System
    attacker: Attacker
    goals: list[str]
    reference: ModuleSystem | None = None
    save_images: Path | None = None
    radius: bool = False

    @property
    def stops_at_success(self) -> bool:
        """Searches by masks or queries do, while those by gradients go on until the attacker has won plainly."""
        return not isinstance(self.system, ModuleSystem) or bool(self.system.explainer.masking)

    def audit(self, rows: Tensor, images: Tensor, labels: Tensor | None, progress: Progress = silent) -> Shard:
        system, shard, rows = self.system, Shard(), rows.to(images.device)
        batch = Batch(self.attacker, system(images), labels)
        clean, reference = batch.clean, self.reference(images).maps if self.reference else None
        noise = system(batch.ball.snap(batch.ball.around(batch.noise("noise").sign())))
        results = self._attack(system, batch, self.goals, progress)
        about = {"contrast": clean.maps.var((1, 2), correction=0), "digest": _digests(images)}
        if isinstance(system, ModuleSystem):  # a service explains only its prediction, and every query costs
            about |= tied_columns(system, clean)
            self._attack_misclassified(shard, rows, batch)
            self._attack_without_shared(system, shard, rows, batch, results)
        about |= radius_columns(system, batch, results) if self.radius else {}
        shard.add("clean", rows, _columns("clean", batch, clean, reference) | about)
        shard.add("noise", rows, _columns("goals", batch, noise, reference))
        for goal, result in results.items():
            shard.add(goal, rows, _goal_columns(result, reference, self.stops_at_success))
            scores = result.history.scores
            shard.curves[goal] = torch.stack([~scores.missed, scores.distance]).cpu().double().sum(1).numpy()
            for row, image in zip(rows.tolist(), result.best.images) if self.save_images else ():
                save_png(image, Path(self.save_images or "", goal, f"{row:06d}.png"))
        shard.spread.add(clean.maps)
        if reference is not None:
            shard.reference_spread.add(reference)
        shard.pictures = gallery(rows, batch, results)
        return shard

    def _attack(
        self, system: System, batch: Batch, goals: list[str], progress: Progress = silent
    ) -> dict[str, AttackResult]:
        attack, results = get_attack(self.attacker.settings.recipe), dict[str, AttackResult]()
        for number, goal in enumerate(goals):
            progress(goal, number / len(goals))
            results[goal] = replace(attack.run(system, batch, GOALS[goal], results), known={})
        # Every image found lies in the same ball, so each goal may take any other's.
        for found in [result.best for result in results.values() if self.attacker.settings.recipe != "paper"]:
            results = {goal: result.offered(found) for goal, result in results.items()}
        return results

    def _attack_misclassified(self, shard: Shard, rows: Tensor, batch: Batch) -> None:
        """The goals leave a wrong prediction alone, though it too may be changed behind an unchanged map."""
        wrong = batch.clean.predictions != batch.labels
        if "ep" in self.goals and wrong.any():
            own = Batch(self.attacker, batch.clean[wrong])
            columns = _columns("goals", own, self._attack(self.system, own, ["ep"])["ep"].best)
            shard.add("misclassified", rows[wrong], columns)

    def _attack_without_shared(
        self, served: ModuleSystem, shard: Shard, rows: Tensor, batch: Batch, results: dict[str, AttackResult]
    ) -> None:
        """A map that held may be a picture painted over evidence that does not."""
        of_maps = [result for result in results.values() if result.criterion.goal.threats & {"redraw", "move"}]
        held = [~result.success for result in of_maps]
        if not held or not (at := torch.stack(held).all(0).nonzero()[:, 0]).numel():
            return
        system = served.centred()
        own = Batch(self.attacker, system(batch.clean.images[at]))
        if (large := pcc(own.clean.maps, batch.clean.maps[at]) < LARGE_SHARED_PCC).any():
            for result in self._attack(system, own[large], ["pp-targeted", "pp-untargeted"]).values():
                shard.add("without_shared", rows[at[large]], _goal_columns(result))


def _columns(
    part: str, batch: Batch, found: Outputs, reference: Tensor | None = None, result: AttackResult | None = None
) -> dict[str, Tensor]:
    clean, target = batch.clean, batch.attacker.target
    change = Change(batch.labels, clean.predictions, clean.maps, found.predictions, found.maps, reference)
    if result:
        goal, success = result.criterion.goal, result.success.float()
        if goal.explanation == "match":
            change.target, change.tau = target.map.to(clean.maps), target.tau
        undefined = is_blank(clean.maps) | (change.target is not None and target.tau is None)
        change.success = success.masked_fill(undefined & (goal.explanation != "ignore"), torch.nan)
    figures = {figure.column: figure.values(change) for figure in figures_of(part)}
    return {
        "label": batch.labels,
        "clean_prediction": clean.predictions,
        "prediction": found.predictions,
        "blank": is_blank(found.maps),
        "signed": torch.minimum(found.maps, clean.maps).amin((1, 2)) < 0,
    } | {column: values for column, values in figures.items() if values is not None}


def _goal_columns(
    result: AttackResult, reference: Tensor | None = None, stops_at_success: bool = False
) -> dict[str, Tensor]:
    return _columns("goals", result.criterion.batch, result.best, reference, result) | {
        "prediction_as_wanted": ~result.score.missed,
        "steps": result.history.steps,
        "late_gain": result.history.late_gain() * (~result.success if stops_at_success else result.unsettled),
    }


def _digests(images: Tensor) -> Tensor:
    return torch.tensor([int.from_bytes(digest[:7]) for digest in image_digests(images)])
