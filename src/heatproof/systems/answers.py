"""Paid-for answers and trained substitutes' results, kept so that nothing is bought or trained twice."""

import io
import sqlite3
from collections.abc import Iterable
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]


class Store:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._database = sqlite3.connect(path, timeout=600)
        self._database.execute(
            "create table if not exists kept (owner text, key blob, arrays blob, unique (owner, key))"
        )

    def get(self, owner: str, key: bytes) -> Arrays | None:
        row = self._database.execute("select arrays from kept where owner = ? and key = ?", (owner, key)).fetchone()
        if row is None:
            return None
        buffer = io.BytesIO(row[0])
        return {name: np.load(buffer) for name in buffer.readline().decode().split()}

    def put(self, owner: str, entries: Iterable[tuple[bytes, Arrays]]) -> None:
        with self._database:
            rows = ((owner, key, _packed(arrays)) for key, arrays in entries)
            self._database.executemany("insert or replace into kept values (?, ?, ?)", rows)

    def absorb(self, other: Path) -> None:
        self._database.execute("attach ? as other", (str(other),))
        with self._database:
            self._database.execute("insert or ignore into kept select * from other.kept")
        self._database.execute("detach other")

    def close(self) -> None:
        """A store that holds nothing leaves no file."""
        empty = self._database.execute("select 1 from kept limit 1").fetchone() is None
        self._database.close()
        if empty:
            self.path.unlink(missing_ok=True)


def _packed(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    buffer.write(" ".join(arrays).encode() + b"\n")
    for array in arrays.values():
        np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
