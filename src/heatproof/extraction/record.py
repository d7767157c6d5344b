"""A leak run's trials, as results.json, samples.csv and pictures."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from heatproof.data.pixels import thumbnails
from heatproof.extraction import analysis, serving_study
from heatproof.extraction.adversary import shrunk
from heatproof.extraction.checks import leak_checks
from heatproof.extraction.scene import Scene
from heatproof.extraction.verdict import recommend, verdict
from heatproof.results.record import Record

FIGURE_PATHS = ["leak.gain", "leak.agreement", "leak.control_agreement", "leak.queries_saved"]
GALLERY_IMAGES = 8


def leak_record(scene: Scene, design: analysis.Design, outcomes: analysis.Outcomes, labels: np.ndarray) -> Record:
    methods = {name: analysis.method_figures(design, outcomes, name) for name in design.methods}
    figures = {"agreement": None, "control_agreement": None} | analysis.leak_figures(design, outcomes, design.queries)
    saved = (
        analysis.queries_saved(methods[design.lead]["curve"], figures["control_agreement"] or 0)
        if design.lead
        else None
    )
    serving = serving_study.serving_rows(scene, design, outcomes)
    results = {
        "kind": "leak",
        "settings": scene.description | _describe(scene, design),
        "checks": leak_checks(scene, methods, labels),
        "methods": methods,
        "leak": figures | {"queries_saved": saved},
        "serving": serving,
        "recommendation": recommend(serving),
        "pca": serving_study.principal_components(scene, design),
    }
    results["verdict"] = verdict(results)
    firsts = {name: outcomes[design.repeats(name, design.queries)[0]] for name in design.methods}
    names = [scene.exam.name(row) for row in range(len(scene.exam))]
    tables = [
        pd.DataFrame(
            {"image": names, "method": name, "victim": labels, "substitute": found.predictions, "agrees": found.agrees}
        )
        for name, found in firsts.items()
    ]
    shown = firsts[design.lead or design.methods[-1]]
    return Record(
        results, pd.concat(tables, ignore_index=True), _pictures(scene, shown.maps, labels, shown.predictions)
    )


def _describe(scene: Scene, design: analysis.Design) -> dict[str, Any]:
    terms = scene.terms
    answer = "perturbed scores" if terms.poison_scores else "scores" if terms.scores else "labels"
    explainer = terms.explainer and (terms.explainer.name if scene.model is not None else "the service's")
    maps = f" and {explainer} maps" if explainer else ""
    built = (
        f" and {terms.map_builder} maps of its own, from {terms.queries_per_image} queries each"
        if terms.map_builder
        else ""
    )
    return {
        "served": answer + maps + built,
        "explainer": explainer,
        "explainer_options": terms.explainer and terms.explainer.options,
        "queries": design.queries,
        "query_images": len(scene.pool),
        "evaluation_images": len(scene.exam),
        "methods": design.methods,
        "seeds": len(design.seeds),
    }


def _pictures(scene: Scene, maps: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> dict[str, np.ndarray]:
    images = scene.exam.read(slice(GALLERY_IMAGES))
    pictures = {"images": thumbnails(shrunk(images)), "substitute.maps": thumbnails(torch.from_numpy(maps)[:, None])}
    if scene.terms.explainer and (served := scene.victim.answer(images).maps) is not None:
        pictures["victim.maps"] = thumbnails(shrunk(served[:, None]))
    for name, numbers in (("victim", labels), ("substitute", predictions)):
        shown = numbers[:GALLERY_IMAGES]
        pictures[f"{name}.predictions"] = np.array(scene.classes)[shown] if scene.classes else shown.astype(str)
    return pictures
