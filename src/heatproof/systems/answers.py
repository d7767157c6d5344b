"""Paid-for answers and trained substitutes' results, kept so that nothing is bought or trained twice."""

import io
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from uuid import uuid4

import numpy as np
from torch import Tensor

from heatproof.data.imageset import image_digests
from heatproof.errors import InputError

Arrays = dict[str, np.ndarray]
Probe = tuple[Arrays, Arrays, Arrays]
"""A stored answer, and two new ones for the same image."""

PROBES, BARE_LABEL_PROBES = 8, 24
"""How many stored answers are asked for again. Different models often agree on a label, so those need more."""
ROUNDING = 1e-3
UNIT_RANGE = np.array([0, 1], np.float32)
"""For maps that were stored without the range that they were served in."""


class Store:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._database = path, sqlite3.connect(path, timeout=600)
        with self._writing() as database:
            database.execute("create table if not exists kept (owner text, key blob, arrays blob, unique (owner, key))")

    def get(self, owner: str, key: bytes) -> Arrays | None:
        row = self._database.execute("select arrays from kept where owner = ? and key = ?", (owner, key)).fetchone()
        if row is None:
            return None
        buffer = io.BytesIO(row[0])
        return {name: np.load(buffer) for name in buffer.readline().decode().split()}

    def put(self, owner: str, entries: Iterable[tuple[bytes, Arrays]]) -> None:
        with self._writing() as database:
            rows = ((owner, key, _packed(arrays)) for key, arrays in entries)
            database.executemany("insert or replace into kept values (?, ?, ?)", rows)

    def owners(self) -> list[str]:
        """The newest first."""
        return [row[0] for row in self._database.execute("select owner from kept group by 1 order by min(rowid) desc")]

    def absorb(self, other: Path) -> None:
        with self._writing() as database:
            database.execute("attach ? as other", (str(other),))
            database.execute("insert or ignore into kept select * from other.kept")
        self._database.execute("detach other")

    def close(self) -> None:
        """A store that holds nothing leaves no file."""
        empty = self._database.execute("select 1 from kept limit 1").fetchone() is None
        self._database.close()
        if empty:
            self.path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.DatabaseError as error:
            raise InputError(f"Could not write to {self.path}: {error}.") from error


class StoredAnswers:
    """One service's answers. Each run files its own apart, so that a changed service overwrites nothing.

    An earlier run's answers are used only after a few of them have been asked for again, and agree.
    """

    def __init__(self, store: Store, name: str, batch_size: int) -> None:
        self._store, self._own, self._batch_size = store, f"{name} #{uuid4().hex}", batch_size
        self._trusted = [self._own]
        self._probes: dict[str, dict[bytes, Probe]] = {
            owner: {} for owner in store.owners() if name in (owner, owner.rpartition(" #")[0])
        }
        """So far, for each run that is still in doubt."""

    def answers(
        self, images: Tensor, ask: Callable[[Tensor], Arrays], ask_twice: Callable[[Tensor], Arrays | None]
    ) -> Arrays:
        """`ask` gets an image once at most. `ask_twice` measures the service's noise, and may decline."""
        digests = image_digests(images)
        rows = {digest: row for row, digest in enumerate(digests)}
        known = {digest: entry for owner in self._trusted for digest, entry in self._find(owner, rows).items()}

        def buy(wanted: Iterable[bytes]) -> None:
            new = [digest for digest in wanted if digest not in known]
            for start in range(0, len(new), self._batch_size):
                batch = new[start : start + self._batch_size]
                known.update(zip(batch, _entries(ask(images[[rows[digest] for digest in batch]]))))
                self._store.put(self._own, ((digest, known[digest]) for digest in batch if _is_finite(known[digest])))

        for owner, probes in list(self._probes.items()):
            if not (old := self._find(owner, rows)):
                continue
            needed = BARE_LABEL_PROBES if next(iter(old.values())).keys() == {"label"} else PROBES
            buy(chosen := [digest for digest in old if digest not in probes][: needed - len(probes)])
            differing = [digest for digest in chosen if not _agree([(old[digest], known[digest], known[digest])])]
            reply = ask_twice(images[[rows[digest] for digest in differing]]) if differing else None
            again = known | dict(zip(differing, _entries(reply or {})))
            probes |= {digest: (old[digest], known[digest], again[digest]) for digest in chosen}
            if len(probes) == needed and _agree(list(self._probes.pop(owner).values())):
                # The older answers win, so that a noisy service's resumed run equals the unbroken one.
                self._trusted.append(owner)
                known |= old
        buy(rows)
        entries = [
            {"range": UNIT_RANGE} | known[digest] if "map" in known[digest] else known[digest] for digest in digests
        ]
        return {name: np.stack([entry[name] for entry in entries]) for name in entries[0]}

    def _find(self, owner: str, digests: Iterable[bytes]) -> dict[bytes, Arrays]:
        return {digest: entry for digest in digests if (entry := self._store.get(owner, digest))}


def _agree(probes: list[Probe]) -> bool:
    """Whether the stored answers lie about as near to the new ones as those do to each other."""
    if not all(_same_form(old, new) for old, new, _ in probes):
        return False
    gap = {name: fmean(_distance(name, old, new) for old, new, _ in probes) for name in probes[0][0]}
    noise = {name: fmean(_distance(name, again, new) for _, new, again in probes) for name in gap}
    if "label" in noise and max(noise.values()) > ROUNDING:  # noise flips the odd label, though perhaps not twice
        noise["label"] = max(noise["label"], 0.5 / len(probes))
    return all(gap[name] <= 2 * noise[name] + ROUNDING for name in gap)


def _same_form(old: Arrays, new: Arrays) -> bool:
    """A map that was stored without its range still serves, unless it had a sign to lose."""
    spared = {"range"} - old.keys() if new.get("range", UNIT_RANGE)[0] >= 0 else set()
    return {n: a.shape for n, a in old.items()} == {n: a.shape for n, a in new.items() if n not in spared}


def _distance(name: str, first: Arrays, second: Arrays) -> float:
    apart = np.abs(first[name].astype(float) - second[name])
    if name == "range":
        apart /= max(float(np.abs(second[name]).max()), 1e-30)
    return float(apart.mean() if name == "map" else apart.max().clip(0, 1))


def _entries(parts: Arrays) -> list[Arrays]:
    """One for each image, with its map in half precision."""
    columns = (part.astype(np.float16) if name == "map" else part for name, part in parts.items())
    return [dict(zip(parts, row)) for row in zip(*columns)]


def _is_finite(entry: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in entry.values())


def _packed(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    buffer.write(" ".join(arrays).encode() + b"\n")
    for array in arrays.values():
        np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
