"""Reading weights from what training scripts write, without running code."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from heatproof.errors import InputError, listing

StateDict = dict[str, Tensor]
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net")
AVERAGED = re.compile(r"(^|[._])ema($|[._])", re.IGNORECASE)
"""Matches the names under which an exponential moving average of the weights is kept."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    weights: StateDict
    timm_options: Mapping[str, object] = field(default_factory=dict)
    """The command line of timm's training script, if that wrote the file."""
    portable_names: Mapping[str, str] = field(default_factory=dict)
    """For weights whose names depend on the version of transformers, the names that every version reads."""

    def find(self, name: str) -> Tensor | None:
        """A tensor by its name, whatever a wrapper put in front of that."""
        return next((tensor for key, tensor in self.weights.items() if f".{key}".endswith(f".{name}")), None)


class _Ignored:
    """Unpickled in place of an object that is not weights. None of that object's code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _Record:
    """The same for an object that is filled by key or by attribute."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


_STAND_INS: list[Any] = [
    *(
        (_Ignored, f"numpy.{core}.multiarray.{name}")
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *((_Ignored, f"{module}.{name}Path") for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *((_Ignored, f"builtins.{name}") for name in ("dict", "list", "int", "float", "str")),
    *((_Ignored, name) for name in ("numpy.dtype", "numpy.ndarray", "datetime.datetime", "typing.Any")),
    *((_Ignored, f"omegaconf.{name}") for name in ("dictconfig.DictConfig", "listconfig.ListConfig", "nodes.AnyNode")),
    *((_Ignored, f"omegaconf.base.{name}") for name in ("Metadata", "ContainerMetadata")),
    *((_Record, name) for name in ("argparse.Namespace", "types.SimpleNamespace", "collections.defaultdict")),
    *((_Record, name) for name in ("easydict.EasyDict", "yacs.config.CfgNode")),
    *((_Record, f"{name}.utilities.data.AttributeDict") for name in ("lightning.fabric", "lightning_fabric")),
    *((_Record, f"{name}.utilities.parsing.AttributeDict") for name in ("lightning.pytorch", "pytorch_lightning")),
]
"""Training scripts store scores and settings beside the weights."""


def read_checkpoint(path: Path) -> Checkpoint:
    stored = _read(path)
    by_timm = isinstance(stored, Mapping) and {"arch", "version", "args"} <= stored.keys()
    return Checkpoint(path, dict(_weights_in(stored, path)), getattr(stored["args"], "__dict__", {}) if by_timm else {})


def note_averaged(path: Path, name: str) -> None:
    warnings.warn(
        f"{path} also holds a moving average of the weights, and that is what was loaded ({name!r}). "
        "For the last step's weights, save those to a file of their own.",
        stacklevel=2,
    )


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if not _is_program(path):
            with torch.serialization.safe_globals(_STAND_INS):
                return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"Refused {path}: it is not plain weights{f' (it names {culprit[1]})' if culprit else ''}, and "
            "unpickling it could run code. Save `module.state_dict()` instead."
        ) from error
    except Exception as error:
        raise InputError(f"Could not read {path} as a checkpoint: {error!r}") from error
    raise InputError(
        f"Refused {path}: it is a TorchScript or exported program, which runs code and has no layers to explain. "
        "Save its `state_dict()`, and use --model ARCHITECTURE --weights FILE."
    )


def _is_program(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(("/constants.pkl", "/archive_format")) for name in archive.namelist())


def _weights_in(stored: Any, path: Path) -> Mapping[str, Tensor]:
    """A moving average comes first, as in timm: a run that keeps one validates and ships it."""
    if _is_weights(stored):
        return stored
    tables = {str(k): v for k, v in stored.items() if isinstance(v, Mapping)} if isinstance(stored, Mapping) else {}
    averages = [key for key in tables if AVERAGED.search(key)]
    candidates = [key for key in WEIGHT_KEYS if key in tables][:1] or [
        key for key in tables if _is_weights(tables[key]) and key not in averages and not key.startswith("optim")
    ]
    if len(candidates := candidates or averages) != 1:
        found = f"several sets of weights ({listing(candidates)})" if candidates else "no weights"
        raise InputError(f"{path} holds {found}. Save `module.state_dict()` by itself, or under 'state_dict'.")
    weights = _weights_in(tables[candidates[0]], path)
    averages = [key for key in averages if key not in candidates]
    whole = [key for key in averages if _is_weights(tables[key]) and len(tables[key]) >= len(weights)]
    if len(whole) == 1:
        note_averaged(path, whole[0])
        return tables[whole[0]]
    if averages:
        warnings.warn(f"{listing(averages)} in {path} is not one whole model, and was not loaded.", stacklevel=2)
    return weights


def _is_weights(stored: Any) -> bool:
    return isinstance(stored, Mapping) and bool(stored) and all(isinstance(v, Tensor) for v in stored.values())
