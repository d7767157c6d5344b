"""Run folders: written whole or not at all, and never over another run by accident."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from heatproof.errors import InputError, listing
from heatproof.report.markdown import markdown
from heatproof.report.page import render
from heatproof.results.record import Record
from heatproof.runs.csv import write_csv
from heatproof.runtime.files import replacing, write_text

COMMON_FILES = {"report.html", "results.json", "samples.csv", "pictures.npz", "summary.md", ".DS_Store"}
OWN_FILES = {
    "audit": {"images"},
    "explain": {"maps.npy", "overlays"},
    "train": {"model.safetensors"},
    "harden": {"model.safetensors"},
    "leak": {"answers.sqlite"},
}
RESUMABLE = "resume"
"""The subfolder of a staged run that outlives a failure: checkpoints and paid-for answers."""


def write_run(record: Record, out: str | os.PathLike, overwrite: bool = False) -> Path:
    """Write a result's run folder, and return the path of its report."""
    with staged(Path(out), record.results.kind, overwrite) as folder:
        write_files(record, folder)
    return Path(out, "report.html")


@contextmanager
def staged(out: Path, kind: str, overwrite: bool = False, inputs: Iterable[object] = ()) -> Iterator[Path]:
    """Yield a folder in OUT.partial, which becomes OUT on success. `inputs` are names that may be paths to keep."""
    out = out.expanduser().resolve()
    _require_free(out, kind, overwrite)
    for given in inputs:
        if given and out.exists() and Path(str(given)).expanduser().resolve().is_relative_to(out):
            raise InputError(f"Replacing {out} would delete {given}, which this run reads. Choose another --out.")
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
            _require_free(out, kind, overwrite)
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


def is_resumable(out: Path) -> bool:
    return any(Path(f"{out.expanduser()}.partial", RESUMABLE).glob("*"))


def workdir(folder: Path) -> Path:
    return folder.parent / RESUMABLE


def write_files(record: Record, folder: Path) -> None:
    write_data(record, folder)
    write_text(folder / "report.html", render(record))
    write_text(folder / "summary.md", markdown(record.results))


def write_data(record: Record, folder: Path) -> None:
    """All that `heatproof report` needs to make the page."""
    if len(record.samples):
        write_csv(record.samples, folder / "samples.csv")
    if record.pictures:
        with replacing(folder / "pictures.npz") as scratch:
            np.savez_compressed(scratch, allow_pickle=False, **record.pictures)
    write_text(folder / "results.json", record.to_json())


def _require_free(out: Path, kind: str, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir()) and out != Path.cwd()):
        return
    if not (out / "results.json").is_file() or not (out / "report.html").is_file():
        raise InputError(f"{out} exists and is not a run folder. Choose another --out.")
    if not overwrite:
        raise InputError(f"{out} already holds a run. Choose another --out, or pass --overwrite.")
    if others := {path.name for path in out.iterdir()} - COMMON_FILES - OWN_FILES.get(kind, set()):
        raise InputError(f"{out} holds {listing(sorted(others))}, which --overwrite would lose. Choose another --out.")
