"""Job results on disk: each whole or absent, and checked before it is believed."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from heatproof.runtime.files import write_text

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class JobStore:
    root: Path

    def folder(self, key: str) -> Path:
        return self.root / "jobs" / key

    def has(self, key: str) -> bool:
        try:
            listed = json.loads((self.folder(key) / MANIFEST).read_bytes())
            return all(file_digest(self.folder(key) / name) == digest for name, digest in listed.items())
        except (OSError, ValueError):
            return False

    def ensure(self, key: str, compute: Callable[[Path, Path], None]) -> None:
        """Call `compute(folder for its files, folder for checkpoints)`, unless another process has, or is about to."""
        work, locks = self.root / "work" / key, self.root / "locks"
        locks.mkdir(parents=True, exist_ok=True)
        with FileLock(locks / key):
            if self.has(key):
                return
            staging = work / "result"
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            try:
                compute(staging, work)
                write_text(staging / MANIFEST, json.dumps({path.name: file_digest(path) for path in staging.iterdir()}))
                shutil.rmtree(self.folder(key), ignore_errors=True)
                self.folder(key).parent.mkdir(exist_ok=True)
                staging.rename(self.folder(key))
            finally:
                shutil.rmtree(staging, ignore_errors=True)  # a full disk gets its space back
            shutil.rmtree(work)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
