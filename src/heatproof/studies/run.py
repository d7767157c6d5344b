"""`heatproof.study`: run what is missing, then report on all that is there."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from heatproof.arguments import checked
from heatproof.errors import InputError, require_counts
from heatproof.models.inputs import Device
from heatproof.report.study import write_tables
from heatproof.results.record import Record
from heatproof.runs.folder import write_files
from heatproof.runtime.progress import Progress, silent
from heatproof.studies.cluster import RayExecutor
from heatproof.studies.jobs import Job, expand
from heatproof.studies.local import Executor, LocalExecutor
from heatproof.studies.rows import study_record
from heatproof.studies.spec import Study, read_study
from heatproof.studies.store import JobStore


@checked
def study(
    source: str | os.PathLike | Study,
    out: str | os.PathLike,
    *,
    scale: str | None = None,
    ray: str | None = None,
    device: Device = "auto",
    threads: int = 1,
    workers: int | None = None,
    progress: Progress = silent,
) -> Record:
    """Run a study file or a preset into the folder `out`, which may hold results from earlier runs."""
    started = time.perf_counter()
    require_counts(threads=threads, workers=workers)
    device = str(device or "auto")
    spec = source if isinstance(source, Study) else read_study(os.fspath(source), scale)
    jobs = expand(spec)
    store = _claim(Path(out).expanduser().resolve())
    missing = {job.key: job for job in jobs if not store.has(job.key)}
    failures: dict[str, str] = {}
    if missing:
        with closing(RayExecutor(ray, device, threads) if ray else LocalExecutor(device, threads, workers)) as executor:
            failures = dict(_execute(dict(missing), executor, store, progress))
    finished = [job for job in jobs if job.key not in failures]
    results: dict[str, Any] = {
        "kind": "study",
        "settings": _without_folders(spec.model_dump()) | {"scale": scale},
        "failures": [{"job": str(missing[key]), "error": error} for key, error in failures.items()],
        "verdict": {"headline": f"{spec.name}: {len(finished)} of {len(jobs)} jobs finished."},
        "run": {"seconds": time.perf_counter() - started, "jobs_run": len(missing) - len(failures)},
    }
    record = study_record(finished, store, results)
    with FileLock(store.root / "locks" / "report"):
        write_files(record, store.root)
        write_tables(record.to_dict(), store.root / "tables")
    return record


def _claim(out: Path) -> JobStore:
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / "locks").is_dir())):
        raise InputError(f"{out} exists and is not a study's folder. Choose another --out.")
    (out / "locks").mkdir(parents=True, exist_ok=True)
    return JobStore(out)


def _execute(
    waiting: dict[str, Job], executor: Executor, store: JobStore, progress: Progress
) -> Iterator[tuple[str, str]]:
    """Yield the key and the cause of each job that fails."""
    running: dict[Future, Job] = {}
    failed: set[str] = set()
    total = len(waiting)
    while waiting or running:
        for job in list(waiting.values()):
            needed = {each.key for each in job.needs.values()}
            unfinished = waiting.keys() | {each.key for each in running.values()}
            if needed & failed:
                failed.add(waiting.pop(job.key).key)
                yield job.key, "Skipped, because a job that it needs failed."
            elif len(running) < executor.slots and not needed & unfinished:
                running[executor.submit(job, store)] = waiting.pop(job.key)
        progress(str(next(iter(running.values()), "")), 1 - (len(waiting) + len(running)) / total)
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            job = running.pop(future)
            if error := future.exception():
                failed.add(job.key)
                cause = getattr(error, "cause", error)  # Ray wraps what a job raised
                yield job.key, str(cause) if isinstance(cause, InputError) else f"{type(cause).__name__}: {cause}"


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
