"""`heatproof.save`."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from heatproof.errors import InputError, listing
from heatproof.models.classifier import Classifier, as_classifier
from heatproof.models.loading import load
from heatproof.models.model_file import Description, trust_note
from heatproof.models.zoo import runs_user_code
from heatproof.runtime.files import replacing, write_text


def save(model: nn.Module, path: str | os.PathLike) -> None:
    """Write a .safetensors file for `heatproof.load`, or for the module's own `load_state_dict`.

    A model that was loaded by name is opened again from the file, and must give the same logits.
    """
    if Path(path).suffix != ".safetensors" or Path(path).is_dir():
        raise InputError(f"A model is saved to a file that ends in .safetensors, not to {path}.")
    model = as_classifier(model)
    state = model.module.state_dict()
    if others := [name for name, value in state.items() if not isinstance(value, Tensor) or value.is_quantized]:
        raise InputError(f"A model file holds plain tensors, which {listing(others)} are not. Save the float model.")
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    description, fault = Description.of(model), None
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(safetensors.torch.save(weights, description.header()))
        if model.architecture and (fault := _round_trip_fault(model, model.architecture["name"], scratch, description)):
            # The weights may be hours of work, so they are kept, without the name that would build another model.
            scratch.write_bytes(safetensors.torch.save(weights, replace(description, architecture=None).header()))
    if fault:
        raise InputError(
            f"The weights are in {path}, but it opens only with heatproof.load(module, path), because "
            + fault.replace(str(scratch), str(path))
        )
    if model.architecture and runs_user_code(name := model.architecture["name"]):
        with suppress(OSError):  # without the note, loading asks for the factory by name
            write_text(trust_note(name), name)


def _round_trip_fault(model: Classifier, name: str, path: Path, description: Description) -> str | None:
    try:
        again = load(name, path)
    except InputError as error:
        return f"{name} does not build this module again. {error}"
    if description.agrees_with(again) or not description.agrees_with(model):  # a random model differs from itself
        return None
    return f"{name} gives other logits with them: the module was changed."
