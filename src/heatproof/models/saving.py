"""heatproof's model file: the module's own state dict, with a description in the safetensors header."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from heatproof import FORMAT
from heatproof.errors import InputError
from heatproof.models.classifier import as_classifier
from heatproof.models.zoo import runs_user_code
from heatproof.runtime.files import cache_folder, replacing, write_text


def save(model: nn.Module, path: str | os.PathLike) -> None:
    """Write a .safetensors file for `heatproof.load`, or for the module's own `load_state_dict`."""
    if Path(path).suffix != ".safetensors" or Path(path).is_dir():
        raise InputError(f"A model is saved to a file that ends in .safetensors, not to {path}.")
    model = as_classifier(model)
    description = {
        "format": FORMAT,
        "architecture": model.architecture,
        "mean": model.mean.flatten().tolist(),
        "std": model.std.flatten().tolist(),
        "layer": model.layer,
        "classes": model.classes,
        "framing": asdict(model.preprocessing),
    }
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.module.state_dict().items()}
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights, {"heatproof": json.dumps(description)}))
    if model.architecture and runs_user_code(name := model.architecture["name"]):
        with suppress(OSError):  # without the note, loading asks for the factory by name
            write_text(_trust_note(name), name)


def read_description(path: Path) -> dict[str, Any] | None:
    if path.suffix != ".safetensors":
        return None
    with safetensors.safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("heatproof")
    description = json.loads(text) if text else None
    if description and description["format"] > FORMAT:
        raise InputError(f"{path} was written by a newer heatproof. Upgrade to read it.")
    return description


def stored_architecture(description: dict[str, Any] | None, path: Path) -> dict[str, Any]:
    """A model file may name code to run only if this user has saved a model built by that code."""
    architecture = description and description["architecture"]
    if not architecture:
        raise InputError(
            f"{path} does not name its architecture. Use --model ARCHITECTURE --weights {path}, "
            "or heatproof.load(module, path)."
        )
    name = architecture["name"]
    if runs_user_code(name) and not _trust_note(name).exists():
        raise InputError(
            f"Loading {path} would run {name}. If you trust that code, use --model {name} --weights {path}."
        )
    return architecture


def _trust_note(name: str) -> Path:
    return cache_folder() / "factories" / hashlib.sha256(name.encode()).hexdigest()
