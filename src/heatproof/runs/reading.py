"""`heatproof.open_run`."""

import json
import os
from pathlib import Path

import numpy as np

from heatproof import FORMAT
from heatproof.errors import InputError
from heatproof.results.audit import AuditResults
from heatproof.results.harden import FineTuneResults, HardenResults
from heatproof.results.leak import LeakResults
from heatproof.results.record import Record, Results
from heatproof.results.study import StudyResults
from heatproof.results.train import TrainResults
from heatproof.runs.csv import read_csv

RESULT_TYPES: dict[str, type[Results]] = {
    "audit": AuditResults,
    "harden": HardenResults,
    "train": TrainResults,
    "fine-tune": FineTuneResults,
    "leak": LeakResults,
    "study": StudyResults,
}
"""By kind. Other kinds have only the parts that all share."""


def open_run(folder: str | os.PathLike) -> Record:
    """The record of a stored run: its results, samples and pictures."""
    folder = Path(folder).expanduser()
    try:
        stored = json.loads((folder / "results.json").read_text(encoding="utf-8"))
        if stored["format"] <= FORMAT:
            results = RESULT_TYPES.get(stored["kind"], Results).model_validate(stored)
            pictures = dict(np.load(path)) if (path := folder / "pictures.npz").exists() else {}
            return Record(results, read_csv(folder / "samples.csv"), pictures)
    except Exception as error:
        raise InputError(f"{folder} is not a readable run folder: {type(error).__name__}: {error}") from error
    raise InputError(f"{folder} was written by a newer heatproof. Upgrade to read it.")
