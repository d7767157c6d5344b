"""Per-image figures: the rows of samples.csv."""

import pandas as pd
import torch
from torch import Tensor

from heatproof.attacks.problem import Candidates
from heatproof.attacks.recipes import Campaign
from heatproof.attacks.search import Search
from heatproof.metrics.faithfulness import deletion_faithfulness
from heatproof.metrics.maps import DISTANCES, centre_shift, is_blank, pcc, top_k_overlap

MOVED_MSE, MOVED_PCC = 0.084, 0.5
"""A map has moved if it passes either. MSE alone would miss sparse maps, which differ little even when unrelated."""

Columns = dict[str, Tensor]


def clean_columns(campaign: Campaign, original: Tensor | None) -> Columns:
    clean, arena = campaign.clean, campaign.arena
    parts = zip(*(tensor.split(arena.batch_size) for tensor in (clean.images, clean.maps, clean.predictions)))
    columns = {
        "correct": clean.predictions == campaign.labels,
        "blank": is_blank(clean.maps),
        "faithfulness": torch.cat([deletion_faithfulness(arena.model, *part) for part in parts]),
    }
    if arena.explainer.gradient:  # too slow to run twice
        runner_up = clean.logits.topk(2).indices[:, 1]
        pairs = zip(clean.images.split(arena.batch_size), runner_up.split(arena.batch_size))
        others = torch.cat([arena.explainer(arena.model, *pair).maps for pair in pairs])
        columns["runner_up_pcc"] = pcc(clean.maps, others)
    return columns if original is None else columns | _distances("fidelity", clean.maps, original)


def change_columns(campaign: Campaign, found: Candidates, original: Tensor | None) -> Columns:
    """What any change to the images did. A blank clean map cannot move, so it has no such figures."""
    clean = campaign.clean
    movement = _distances("vulnerability", found.maps, clean.maps)
    movement["moved"] = (movement["vulnerability"] > MOVED_MSE) | (movement["vulnerability_pcc"] < MOVED_PCC)
    movement["top_k_overlap"] = top_k_overlap(found.maps, clean.maps)
    movement["centre_shift"] = centre_shift(found.maps, clean.maps)
    columns = {
        "label": campaign.labels,
        "clean_prediction": clean.predictions,
        "prediction": found.predictions,
        "correct": found.predictions == campaign.labels,
        "blank": is_blank(found.maps),
    } | _unless_blank(movement, clean)
    return columns if original is None else columns | _distances("deviation", found.maps, original)


def goal_columns(campaign: Campaign, search: Search, original: Tensor | None) -> Columns:
    columns = change_columns(campaign, search.best, original)
    goal, target = search.problem.goal, campaign.arena.target
    map_won = {"ignore": torch.ones_like(search.met), "keep": 1 - columns["moved"], "disrupt": columns["moved"]}
    if goal.explanation == "match":
        forgery = _distances("forgeability", search.best.maps, search.problem.reference)
        if target.tau is not None:
            forgery["fooled"] = forgery["forgeability"] < target.tau
        columns |= _unless_blank(forgery, campaign.clean)
        map_won["match"] = columns.get("fooled", torch.full_like(columns["moved"], torch.nan))
    return columns | {
        "prediction_as_wanted": search.met,
        "success": search.met * map_won[goal.explanation],
        "steps": search.history.steps,
        "late_gain": search.history.late_gain() * search.unbroken.cpu(),
    }


def as_frame(rows: Tensor, columns: Columns) -> pd.DataFrame:
    return pd.DataFrame({"row": rows.numpy()} | {name: values.cpu().numpy().copy() for name, values in columns.items()})


def _distances(name: str, a: Tensor, b: Tensor) -> Columns:
    return {name + suffix: distance(a, b) for suffix, distance in DISTANCES.items()}


def _unless_blank(columns: Columns, clean: Candidates) -> Columns:
    blank = is_blank(clean.maps)
    return {name: values.float().masked_fill(blank, torch.nan) for name, values in columns.items()}
