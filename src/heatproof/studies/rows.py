"""Job results as a study's rows, with the published figure beside ours."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from heatproof.results.record import Record
from heatproof.runs.folder import read_run
from heatproof.studies.jobs import Job
from heatproof.studies.store import JobStore

PUBLISHED = Path(__file__).parent / "published.jsonl"
Row = dict[str, Any]


def study_record(jobs: list[Job], store: JobStore, results: dict[str, Any]) -> Record:
    """`jobs` are the finished ones."""
    published = [json.loads(line) for line in PUBLISHED.read_text().splitlines()]
    rows, timings, extras = [], [], []
    pictures: dict[str, np.ndarray] = {}
    for job in jobs:
        found = store.results(job.key)
        comparable = published if "cifar10" in re.findall(r"cifar\d+", job.model.data.lower().replace("-", "")) else []
        place = job.labels | {"seed": job.seed, "job": job.key}
        for row in {"audit": _audit_rows, "leak": _leak_rows}.get(job.kind, lambda _: ())(found):
            row = {"kind": job.kind} | place | row
            rows.append(row | {"published": _published(job.settings | row, comparable)})
        if job.kind == "harden":
            timings.append(place | found["run"]["time_spent"])
        elif job.kind.startswith("search"):
            extras.append(place | {"kind": job.kind, "chosen": found["chosen"]})
        elif job.seed == jobs[0].seed and job.kind in ("audit", "leak"):
            extras.append(
                place | {"kind": job.kind} | {key: found[key] for key in ("convergence", "pca") if key in found}
            )
            pictures |= _gallery(job, store)
    results["run"]["training_seconds"] = timings
    samples = pd.DataFrame(rows).drop(columns="published", errors="ignore")
    return Record(results | {"rows": rows, "details": extras}, samples, pictures)


def _numbers(figures: dict[str, Any]) -> Row:
    return {name: value for name, value in figures.items() if value is None or isinstance(value, float)}


def _audit_rows(found: dict[str, Any]) -> Iterator[Row]:
    failed = ", ".join(check["name"] for check in found["checks"] if not check["passed"])
    clean = _numbers(found["clean"]) | {"spread": found["controls"]["spread"], "failed_checks": failed or None}
    worst = {"worst case": found["worst_case"]} if len(found["goals"]) > 1 else {}
    for goal, figures in (found["goals"] | worst).items():
        yield {"goal": goal} | clean | _numbers(figures)


def _leak_rows(found: dict[str, Any]) -> Iterator[Row]:
    leak, most = found["leak"], found["settings"]["queries"]

    def gain(figures: dict[str, Any]) -> Row:
        return {"gain": figures["gain"], "gain_low": figures["interval"][0], "gain_high": figures["interval"][1]}

    for method, figures in found["methods"].items():
        yield {"method": method, "queries": most} | _numbers(figures) | (gain(leak) if method == leak["method"] else {})
        yield from ({"method": method} | point for point in figures["curve"] if point["queries"] != most)
        for point in figures["pretraining"]:
            yield {
                "method": method,
                "queries": most,
                "pretrain_epochs": point["epochs"],
                "agreement": point["agreement"],
            }
    for served in found["serving"][1:]:
        kept = {name: served[name] for name in ("method", "queries", "agreement", "closeness", "faithfulness")}
        yield {"served": served["setting"]} | kept | gain(served)


def _published(context: Row, table: list[Any]) -> dict[str, float]:
    """A line of the table applies if the row has every value that the line names."""
    applies = (line for line in table if all((context.get(key) or "none") == v for key, v in line["where"].items()))
    return next(applies, {"figures": {}})["figures"]


def _gallery(job: Job, store: JobStore) -> dict[str, np.ndarray]:
    pictures = read_run(store.folder(job.key)).pictures
    wanted = [f"{name}.{part}" for name in ("clean", "dual-targeted") for part in ("images", "maps", "predictions")]
    return {f"{job.key}.{name}": pictures[name][:2] for name in wanted} if wanted[-1] in pictures else {}
