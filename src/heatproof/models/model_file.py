"""heatproof's model file: the module's own state dict, with a description in the safetensors header."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Self

import safetensors
import torch

from heatproof import FORMAT
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError
from heatproof.models.architectures import Architecture
from heatproof.models.classifier import Classifier
from heatproof.models.from_torchvision import AUXILIARY_HEADS
from heatproof.models.from_transformers import portable_names
from heatproof.models.zoo import runs_user_code
from heatproof.runtime.files import cache_folder
from heatproof.runtime.state import isolated

LIBRARIES = {"timm": "timm", "torchvision": "torchvision", "hf": "transformers"}


@dataclass(frozen=True)
class Description:
    architecture: Architecture | None
    mean: list[float]
    std: list[float]
    layer: str | None
    classes: tuple[str, ...] | None
    framing: Preprocessing
    multi_label: bool | None = None
    label: int | None = None
    softplus: float | None = None
    portable_names: dict[str, str] = field(default_factory=dict)
    library: str | None = None
    """The name and version of the library that built the module."""
    logits: list[float] | None = None
    """What `probe_logits` gave when the file was written."""
    format: int = FORMAT

    @classmethod
    def of(cls, model: Classifier) -> Self:
        return cls(
            model.architecture,
            model.mean.flatten().tolist(),
            model.std.flatten().tolist(),
            model.layer,
            model.classes,
            model.preprocessing,
            logits=probe_logits(model) if model.architecture else None,  # first, as a pass can set `multi_label`
            multi_label=model.multi_label,
            label=model.label,
            softplus=model.softplus,
            portable_names=portable_names(model.module),
            library=installed_library(model.architecture),
        )

    def header(self) -> dict[str, str]:
        return {"heatproof": json.dumps(asdict(self))}

    def agrees_with(self, model: Classifier) -> bool:
        """Up to the rounding that another processor or other kernels bring."""
        if self.logits is None:
            return True
        then, now = torch.tensor(self.logits), torch.tensor(probe_logits(model) or [])
        slack = 1e-3 * float(then.nan_to_num(0, 0, 0).abs().max())
        return then.shape == now.shape and torch.allclose(then, now, rtol=0, atol=slack, equal_nan=True)


def read_description(path: Path) -> Description | None:
    if path.suffix != ".safetensors":
        return None
    with safetensors.safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("heatproof")
    if not text:
        return None
    try:
        stored = json.loads(text)
        if not (newer := stored["format"] > FORMAT):
            known = {each.name: stored[each.name] for each in fields(Description) if each.name in stored}
            known["framing"] = Preprocessing.from_stored(stored["framing"])
            description = _with_arguments(Description(**known))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The description in {path} is damaged ({error!r}). Save the model again.") from error
    if newer:
        raise InputError(f"{path} was written by a newer heatproof. Upgrade to read it.")
    return description


def stored_architecture(description: Description | None, path: Path) -> Architecture:
    """A model file may name code to run only if this user has saved a model built by that code."""
    if not description or not description.architecture:
        raise InputError(
            f"{path} does not name its architecture. Use --model ARCHITECTURE --weights {path}, "
            "or heatproof.load(module, path)."
        )
    name = description.architecture["name"]
    if runs_user_code(name) and not trust_note(name).exists():
        raise InputError(
            f"Loading {path} would run {name}. If you trust that code, use --model {name} --weights {path}."
        )
    return description.architecture


def trust_note(name: str) -> Path:
    return cache_folder() / "factories" / hashlib.sha256(name.encode()).hexdigest()


def installed_library(architecture: Architecture | None) -> str | None:
    library = LIBRARIES.get(architecture["name"].partition(":")[0]) if architecture else None
    return library and f"{library} {version(library)}"


def probe_logits(model: Classifier) -> list[float] | None:
    """Some logits for a fixed picture. None if the model does not say what it takes, and does not take this."""
    height, width = model.preprocessing.size or (32, 32)
    model = model.on(torch.device("cpu"))
    for channels in (model.preprocessing.channels,) if model.preprocessing.channels else (3, 1):
        ramp = torch.arange(channels * height * width, dtype=torch.float64).view(1, channels, height, width)
        with isolated(), torch.no_grad():
            try:
                return model(((ramp**1.5 / 999).sin() / 2 + 0.5).float())[0, :32].tolist()
            except Exception:  # a user's module may fail in any way on an input that it was not made for
                continue
    return None


def _with_arguments(description: Description) -> Description:
    """Release 0.3.1 stored no arguments. It set `transform_input` only for downloads, which have no `classes`."""
    architecture = description.architecture
    if not architecture or "arguments" in architecture:
        return description
    if architecture["name"].lower() in (f"torchvision:{name}" for name in AUXILIARY_HEADS):
        architecture = architecture | {"arguments": {"transform_input": "classes" not in architecture}}
    return replace(description, architecture=architecture)
