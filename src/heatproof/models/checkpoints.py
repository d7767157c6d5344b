"""Reading weights, without running code."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from heatproof.errors import InputError, listing

StateDict = dict[str, Tensor]
NUMPY_NUMBERS: list[Any] = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "fdil")]
"""Training scripts store their best score beside the weights."""


def read_weights(path: Path) -> StateDict:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    stored: Any
    try:
        if path.suffix == ".safetensors":
            stored = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals(NUMPY_NUMBERS):
                stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"Refused {path}: it is not plain weights, and unpickling it could run code. "
            "Save `module.state_dict()` instead."
        ) from error
    except Exception as error:
        raise InputError(f"Could not read {path} as a checkpoint: {error!r}") from error
    for key in ("state_dict", "model_state_dict", "model", "net"):
        if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
            stored = stored[key]
    if not isinstance(stored, Mapping) or not stored or not all(isinstance(v, Tensor) for v in stored.values()):
        raise InputError(f"{path} holds no weights at its top level or under 'state_dict' or 'model'.")
    return dict(stored)


def load_weights(module: nn.Module, weights: StateDict, origin: Path) -> None:
    wanted = module.state_dict()
    if weights.keys() != wanted.keys():
        names = {_bare(name): name for name in wanted}
        weights = {names.get(_bare(name), name): tensor for name, tensor in weights.items()}
    faults = {
        "missing": [name for name in wanted if name not in weights and not name.endswith("num_batches_tracked")],
        "unexpected": [name for name in weights if name not in wanted],
        "misshapen": [
            f"{name} {tuple(tensor.shape)}, not {tuple(wanted[name].shape)}"
            for name, tensor in weights.items()
            if name in wanted and tensor.shape != wanted[name].shape
        ],
    }
    if found := [f"{fault} keys: {listing(names)}" for fault, names in faults.items() if names]:
        raise InputError(f"The weights in {origin} do not fit this architecture. It has {'; '.join(found)}.")
    module.load_state_dict(weights, strict=False)


def _bare(name: str) -> str:
    """Without what DataParallel, torch.compile and Lightning put in front."""
    return re.sub(r"^(module\.|model\.)+", "", name.replace("_orig_mod.", ""))
