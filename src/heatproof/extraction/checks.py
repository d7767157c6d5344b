"""Reasons why a leak run that found nothing has shown nothing."""

from typing import Any

import numpy as np

from heatproof.auditing.checks import Check, check
from heatproof.extraction.scene import Scene
from heatproof.metrics.maps import is_blank


def leak_checks(scene: Scene, methods: dict[str, Any], labels: np.ndarray) -> list[Check]:
    commonest = np.bincount(labels).max() / len(labels)
    best = max(figures["agreement"] for figures in methods.values())
    maps = scene.first_answers().maps if scene.terms.explainer else None
    return [
        check(
            "victim",
            commonest < 1,
            "The victim's answers vary.",
            "The victim gave every evaluation image the same class. Check its weights and normalisation.",
        ),
        check(
            "copy",
            best > commonest,
            "The copy beats always naming the commonest class.",
            f"The best copy agrees on {best:.1%}, no better than always naming the commonest class ({commonest:.1%}), "
            "so it could not have shown a leak. Raise --queries or --epochs.",
        ),
        check(
            "blank-maps",
            maps is None or is_blank(maps).float().mean() < 0.5,
            "The served maps are not blank.",
            "Most served maps are blank. Check the explainer and its layer.",
        ),
    ]
