"""Run folders: written whole or not at all, and never over another run by accident."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from heatproof.errors import InputError
from heatproof.files import replacing, write_text
from heatproof.records import FORMAT, Record
from heatproof.report.csv import write_csv
from heatproof.report.page import render

RESUMABLE = "resume"
"""The subfolder of a staged run that outlives a failure: checkpoints and paid-for answers."""


def write_run(record: Record, out: str | os.PathLike, overwrite: bool = False) -> Path:
    """Write a result's run folder, and return the path of its report."""
    with staged(Path(out), overwrite) as folder:
        write_files(record, folder)
    return Path(out, "report.html")


@contextmanager
def staged(out: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield OUT.partial, which becomes OUT on success."""
    out = out.expanduser().resolve()
    _require_free(out, overwrite)
    staging = out.with_name(out.name + ".partial")
    if staging.exists() and not (staging / ".lock").exists() and any(staging.iterdir()):
        raise InputError(f"{staging} is in the way, and is not heatproof's. Move it, or choose another --out.")
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise InputError(f"Another heatproof is writing {out}. Wait for it, or choose another --out.") from error
    folder = staging / "run"
    try:
        with lock:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            yield folder
            _require_free(out, overwrite)
            if out.exists():
                out.rename(staging / f"replaced-{os.getpid()}")
            folder.rename(out)
    except BaseException:
        if any((staging / RESUMABLE).glob("*")) or any(staging.glob("replaced-*")):
            (staging / ".lock").touch()
        else:
            shutil.rmtree(staging)
        raise
    shutil.rmtree(staging)


def workdir(folder: Path) -> Path:
    return folder.parent / RESUMABLE


def write_files(record: Record, folder: Path) -> None:
    write_data(record, folder)
    write_text(folder / "report.html", render(record))


def write_data(record: Record, folder: Path) -> None:
    """All that `heatproof report` needs to make the page."""
    if len(record.samples):
        write_csv(record.samples, folder / "samples.csv")
    if record.pictures:
        with replacing(folder / "pictures.npz") as scratch:
            np.savez_compressed(scratch, allow_pickle=False, **record.pictures)
    write_text(folder / "results.json", record.to_json())


def read_run(folder: Path) -> Record:
    try:
        results = json.loads((folder / "results.json").read_text(encoding="utf-8"))
        version, _ = results.pop("format"), results["kind"]
        pictures = dict(np.load(path)) if (path := folder / "pictures.npz").exists() else {}
    except Exception as error:
        raise InputError(f"{folder} is not a readable run folder: {type(error).__name__}: {error}") from error
    if version > FORMAT:
        raise InputError(f"{folder} was written by a newer heatproof. Upgrade to read it.")
    return Record(results, pictures=pictures)


def _require_free(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir()) and out != Path.cwd()):
        return
    if not (out / "results.json").is_file() or not (out / "report.html").is_file():
        raise InputError(f"{out} exists and is not a run folder. Choose another --out.")
    if not overwrite:
        raise InputError(f"{out} already holds a run. Choose another --out, or pass --overwrite.")
