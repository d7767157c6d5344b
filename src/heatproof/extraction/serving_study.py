"""What each way of serving the maps gives away, and what it is still good for."""

from typing import Any

import torch
from torch import Tensor

from heatproof.extraction.adversary import QUERY_BATCH, shrunk
from heatproof.extraction.analysis import Design, Outcomes, difference, leak_figures
from heatproof.extraction.scene import Scene
from heatproof.metrics.faithfulness import deletion_faithfulness
from heatproof.metrics.maps import pcc

JUDGED_IMAGES = 256


def serving_rows(scene: Scene, design: Design, outcomes: Outcomes) -> list[dict[str, Any]]:
    """The raw map, then each setting."""
    if not design.settings:
        return []
    queries, lead = design.serving_budget, str(design.lead)
    rows = []
    for setting in (None, *design.settings):
        reduction = difference(outcomes, design.repeats(lead, queries), design.repeats(lead, queries, "real", setting))
        row = {"setting": setting or "raw", "queries": queries, "reduction_interval": reduction[1]}
        rows.append(row | leak_figures(design, outcomes, queries, setting) | _usefulness(scene, setting))
    return rows


def principal_components(scene: Scene, design: Design) -> dict[str, Any]:
    """Figures 12 and 13: the maps that the adversary ends up with, in their two main directions."""
    count = min(JUDGED_IMAGES, len(scene.pool))
    budget = count * scene.terms.queries_per_image
    groups = {setting or "raw": scene.hire(budget, setting).buy(count).maps for setting in (None, *design.settings)}
    flat = {name: shrunk(maps[:, None]).flatten(1) for name, maps in groups.items() if maps is not None}
    if not flat:
        return {}
    centre = flat["raw"].mean(0)
    axes = torch.linalg.svd(flat["raw"] - centre, full_matrices=False).Vh[:2]
    return {name: (axes @ (maps - centre).T).double().round(decimals=2) for name, maps in flat.items()}


def _usefulness(scene: Scene, setting: str | None) -> dict[str, float | None]:
    closeness: list[Tensor] = []
    faithfulness: list[Tensor] = []
    for _, images in scene.pool.subset(slice(JUDGED_IMAGES)).batches(QUERY_BATCH):
        raw = scene.victim.answer(images)
        assert raw.maps is not None
        served = scene.treatment(setting)(raw.maps)
        closeness.append(pcc(served, raw.maps))
        if scene.model is not None:  # a service would have to be paid for the deletions
            parts = (part.to(scene.device) for part in (images, served, raw.labels))
            faithfulness.append(deletion_faithfulness(scene.model, *parts))
    return {
        "closeness": torch.cat(closeness).mean().item(),
        "faithfulness": torch.cat(faithfulness).mean().item() if faithfulness else None,
    }
