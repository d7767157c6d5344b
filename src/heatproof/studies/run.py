"""`heatproof.study`: run what is missing, then report on all that is there."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock

from heatproof.errors import InputError
from heatproof.report.study import TABLES, latex, summary, summary_table
from heatproof.results.record import Part, Record, Verdict
from heatproof.results.study import Failure, StudyResults
from heatproof.runs.csv import write_csv
from heatproof.runs.folder import write_files
from heatproof.runtime.cluster import require_ray_device
from heatproof.runtime.files import write_text
from heatproof.runtime.progress import Progress, silent
from heatproof.settings.study import Study, StudySettings
from heatproof.studies.executors import LocalExecutor, RayExecutor
from heatproof.studies.jobs import Job
from heatproof.studies.keys import expand
from heatproof.studies.rows import study_record
from heatproof.studies.spec import read_study
from heatproof.studies.store import JobStore


def study(
    source: str | os.PathLike | Study, out: str | os.PathLike, *, progress: Progress = silent, **options: Any
) -> Record[StudyResults]:
    """Run a study file or a preset into `out`, which may hold earlier results. `options` are `StudySettings`."""
    started, settings = time.perf_counter(), StudySettings.of(options)
    if not isinstance(source, str | os.PathLike | Study) or not isinstance(out, str | os.PathLike):
        raise InputError("A study must be a path or a preset's name, and its folder a path.")
    ray, device, threads = settings.ray, settings.device or "auto", settings.threads
    if ray:
        require_ray_device(device)
    spec = source if isinstance(source, Study) else read_study(os.fspath(source), settings.scale)
    jobs = expand(spec)
    store = _claim(Path(out).expanduser().resolve())
    missing = {job.key: job for job in jobs if not store.has(job.key)}
    failures: dict[str, str] = {}
    if missing:
        executor = RayExecutor(ray, device, threads) if ray else LocalExecutor(device, threads, settings.workers)
        with closing(executor):
            failures = dict(_execute(dict(missing), executor, store, progress))
    finished = [job for job in jobs if job.key not in failures]
    record = study_record(finished, store)
    results, jobs_run = record.results, len(missing) - len(failures)
    results.settings = Part(**_without_folders(spec.model_dump(mode="json")) | {"scale": settings.scale})
    results.failures = [Failure(job=str(missing[key]), error=error) for key, error in failures.items()]
    results.verdict = Verdict(headline=f"{spec.name}: {len(finished)} of {len(jobs)} jobs finished.")
    results.run = results.run.model_copy(update={"seconds": time.perf_counter() - started, "jobs_run": jobs_run})
    with FileLock(store.root / "locks" / "report"):
        write_files(record, store.root)
        _write_tables(results, store.root / "tables")
    return record


def _write_tables(results: StudyResults, folder: Path) -> None:
    for name in TABLES:
        if len(frame := summary(results, name)):
            write_csv(frame, folder / f"{name}.csv")
            write_text(folder / f"{name}.tex", latex(summary_table(results, name)))
        else:
            for stale in folder.glob(f"{name}.*"):
                stale.unlink()


def _claim(out: Path) -> JobStore:
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / "locks").is_dir())):
        raise InputError(f"{out} exists and is not a study's folder. Choose another --out.")
    (out / "locks").mkdir(parents=True, exist_ok=True)
    return JobStore(out)


def _execute(
    waiting: dict[str, Job], executor: LocalExecutor | RayExecutor, store: JobStore, progress: Progress
) -> Iterator[tuple[str, str]]:
    """Yield the key and the cause of each job that fails."""
    running: dict[Future, Job] = {}
    failed: set[str] = set()
    total = len(waiting)
    while waiting or running:
        unfinished = waiting.keys() | {each.key for each in running.values()}
        for job in list(waiting.values()):
            needed = {each.key for each in job.needs.values()}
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
