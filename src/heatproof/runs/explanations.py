"""The run folder of `heatproof explain`, written as the maps arrive."""

from pathlib import Path

import numpy as np
import pandas as pd

from heatproof.data.pixels import map_thumbnails, thumbnails
from heatproof.explainers.api import explain_batches
from heatproof.explainers.base import Explainer
from heatproof.explainers.table import get_explainer
from heatproof.metrics.maps import is_blank
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.report.pictures import as_picture, overlay
from heatproof.results.record import Part, Record, Results, Verdict
from heatproof.runtime.progress import Progress
from heatproof.runtime.state import isolated
from heatproof.settings.attack import ExplainSettings
from heatproof.settings.base import InputSettings

SHOWN = 24


def write_explanations(model: Model, data: str, settings: ExplainSettings, folder: Path, progress: Progress) -> Record:
    """Write maps.npy and an overlay per image, and return the record for the rest of the folder."""
    explainer = get_explainer(settings.explainer)
    explainer = get_explainer(explainer, seed=settings.seed) if explainer.random else explainer
    with isolated(settings.seed):
        inputs = prepare(model, data, labelled=False, read_ahead=explainer.is_slow, **settings.given(InputSettings))
        wanted = None if settings.target_class is None else inputs.class_number(settings.target_class)
        return _write(inputs, explainer, wanted, settings.tuned, folder, progress)


def _write(
    inputs: Inputs, explainer: Explainer, wanted: int | None, tuned: bool, folder: Path, progress: Progress
) -> Record:
    count, size = len(inputs.data), inputs.probe.shape[2:]
    (folder / "overlays").mkdir()
    samples, shown = [], []
    with (folder / "maps.npy").open("wb") as arrays:
        np.lib.format.write_array_header_1_0(arrays, {"descr": "<f4", "fortran_order": False, "shape": (count, *size)})
        for rows, images, found in explain_batches(inputs, explainer, wanted, tuned):
            progress(explainer.name, int(rows[0]) / count)
            arrays.write(found.maps.cpu().numpy().astype("<f4").tobytes())
            pictures = thumbnails(images, max(size)), map_thumbnails(found.maps, max(size))
            for row, logits, blank, image, heat in zip(rows.tolist(), found.logits, is_blank(found.maps), *pictures):
                as_picture(overlay(image, heat)).save(folder / "overlays" / f"{row:06d}.png", compress_level=1)
                predicted = inputs.classes[int(logits.argmax())]
                explained = predicted if wanted is None else inputs.classes[wanted]
                samples.append((row, inputs.data.name(row), predicted, explained, bool(blank)))
                if row < SHOWN:
                    shown.append((image, heat, inputs.data.name(row), explained))
    table = pd.DataFrame(samples, columns=["row", "image", "prediction", "explained", "blank"])
    layer = str(inputs.model.explained_layer(inputs.probe)) if explainer.uses_layer else None
    settings = inputs.describe() | {"explainer": explainer.name, "layer": layer} | explainer.options
    headline = f"{explainer.name} maps of {count:,} images, {table['blank'].sum()} of them blank."
    results = Results(kind="explain", settings=Part(**settings), verdict=Verdict(headline=headline))
    return Record(results, table, dict(zip(("images", "maps", "names", "classes"), map(np.array, zip(*shown)))))
