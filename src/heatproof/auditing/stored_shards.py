"""Finished shards on disk, each named by a hash of all that it depends on, so that a killed audit goes on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from heatproof import __version__
from heatproof.auditing.shard import Plan, Shard
from heatproof.runtime.files import replacing
from heatproof.systems.module import ModuleSystem

SPREADS = ("spread", "reference_spread")


@dataclass(frozen=True)
class StoredShards:
    folder: Path
    key: str

    @classmethod
    def of(cls, folder: Path, plan: Plan, probe: Tensor) -> "StoredShards":
        """The user's code counts by what it does on the probe images."""
        attacker, systems = plan.attacker, [each for each in (plan.system, plan.reference) if each]
        settings = attacker.settings.model_copy(update={"time": None, "until_decided": False})
        parts = [__version__, settings.key(), attacker.eps, attacker.steps, attacker.hasty]
        parts += [plan.goals, bool(plan.save_images)]
        for system in systems:
            assert isinstance(system, ModuleSystem)
            found = system(probe)
            parts += [system.model.fingerprint(), system.explainer.options, _digest(found.logits, found.maps)]
        return cls(folder, repr(parts))

    def path(self, *chunk: Tensor | None) -> Path:
        return self.folder / f"shard-{hashlib.sha256((self.key + _digest(*chunk)).encode()).hexdigest()[:24]}.npz"


def write_shard(shard: Shard, path: Path) -> None:
    arrays = {f"tables/{name}": shard.table(name).to_records(index=False) for name in shard.tables}
    arrays |= {f"{part}/{name}": each for part in ("curves", "pictures") for name, each in getattr(shard, part).items()}
    arrays |= {
        f"{part}/{name}": np.asarray(each) for part in SPREADS for name, each in vars(getattr(shard, part)).items()
    }
    with replacing(path) as scratch:
        np.savez(scratch, allow_pickle=False, **arrays)


def read_shard(path: Path) -> Shard | None:
    """None if it is missing or damaged, and has to be computed."""
    try:
        arrays, shard = dict(np.load(path)), Shard()
    except (OSError, ValueError, EOFError, BadZipFile):
        return None
    for key, array in arrays.items():
        part, _, name = key.partition("/")
        if part in SPREADS:
            setattr(getattr(shard, part), name, int(array) if name == "count" else torch.from_numpy(array))
        else:
            getattr(shard, part)[name] = [pd.DataFrame(array)] if part == "tables" else array
    return shard


def _digest(*tensors: Tensor | None) -> str:
    return hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in tensors if each is not None)).hexdigest()
