"""Job results as a study's rows, with the published figure beside ours."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from heatproof.metrics.intervals import Interval
from heatproof.results.audit import AuditResults
from heatproof.results.leak import LeakResults
from heatproof.results.record import Figures, Part, Record
from heatproof.results.study import ANSWERS, Detail, Row, StudyResults
from heatproof.runs.reading import open_run
from heatproof.settings.study import Options
from heatproof.studies.jobs import Job
from heatproof.studies.store import JobStore

PUBLISHED = Path(__file__).parent / "published.jsonl"
Cells = dict[str, float | str | None]


def study_record(jobs: list[Job], store: JobStore) -> Record[StudyResults]:
    """`jobs` are the finished ones."""
    published = [json.loads(line) for line in PUBLISHED.read_text().splitlines()]
    rows, timings, details = [], [], []
    pictures: dict[str, np.ndarray] = {}
    for job in jobs:
        record = open_run(store.folder(job.key))
        found, place = record.results, {"kind": job.kind, **job.labels, "seed": job.seed, "job": job.key}
        cells: Iterable[Cells] = _leak_rows(found) if isinstance(found, LeakResults) else ()
        if isinstance(found, AuditResults):
            cells, place["target"] = _audit_rows(found), place["target"] or dict(found.settings)["target"]
        comparable = published if "cifar10" in re.findall(r"cifar\d+", job.model.data.lower().replace("-", "")) else []
        rows += [place | row | {"published": _published(job.settings | place | row, comparable)} for row in cells]
        if job.kind == "harden":
            timings.append(place | dict(found.run)["time_spent"])
        elif job.kind.startswith("search") or (job.seed == jobs[0].seed and job.kind != "train"):
            details.append(Detail(**place | found.model_dump(include={"convergence", "pca", "chosen"})))
            pictures |= _gallery(job, record.pictures)
    run = Part.model_validate({"training_seconds": timings})
    results = StudyResults(
        kind="study", rows=list(map(Row.model_validate, rows)), details=details, failures=[], run=run
    )
    return Record(results, pd.DataFrame(rows).drop(columns="published", errors="ignore"), pictures)


def _numbers(figures: Figures) -> Cells:
    given = figures.model_dump(exclude_unset=True)
    return {name: value for name, value in given.items() if value is None or isinstance(value, float)}


def _audit_rows(found: AuditResults) -> Iterator[Cells]:
    failed = ", ".join(check.name for check in found.failed_checks)
    clean = _numbers(found.clean) | {"spread": found.controls.spread, "failed_checks": failed or None}
    worst = {"worst case": found.worst_case} if len(found.goals) > 1 else {}
    answers = {name: ANSWERS[answer.holds] for name, answer in found.verdict.answers.items()}
    for goal, figures in (found.goals | worst).items():
        yield {"goal": goal} | clean | _numbers(figures) | (answers if goal in worst or not worst else {})


def _leak_rows(found: LeakResults) -> Iterator[Cells]:
    def gain(value: float | None, interval: Interval | None) -> Cells:
        return {"gain": value, "gain_low": interval[0], "gain_high": interval[1]} if interval else {}

    most = found.settings.queries
    for method, figures in found.methods.items():
        row: Cells = {"method": method, "queries": most}
        for point in (figures, *figures.curve[:-1]):
            yield (
                row | _numbers(point) | {"queries": point["queries"]} | gain(point["gain"], point.intervals.get("gain"))
            )
        yield from (row | {"pretrain_epochs": p["epochs"], "agreement": p["agreement"]} for p in figures.pretraining)
    for served in found.serving[1:]:
        kept = served.model_dump(include={"method", "queries", "agreement", "closeness", "faithfulness"})
        yield {"served": served.setting} | kept | gain(served.gain, served["interval"])


def _published(context: Options, table: list[Options]) -> dict[str, float]:
    """A line of the table applies if the row has every value that the line names."""
    applies = (line for line in table if all((context.get(key) or "none") == v for key, v in line["where"].items()))
    return next(applies, {"figures": {}})["figures"]


def _gallery(job: Job, pictures: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    wanted = [f"{name}.{part}" for name in ("clean", "dual-targeted") for part in ("images", "maps", "predictions")]
    return {f"{job.key}.{name}": pictures[name][:2] for name in wanted} if wanted[-1] in pictures else {}
