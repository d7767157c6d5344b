"""The options that name a model and its data."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from heatproof.errors import InputError
from heatproof.settings.base import Count, Number, Settings, Several, option


def _sides(size: Any) -> Any:
    sides = size.lower().split("x") if isinstance(size, str) else [size] if isinstance(size, int) else list(size)
    if len(sides) > 2 or not all(str(side).isdecimal() for side in sides):
        raise InputError(f"Cannot read {size!r}. Write 224, or 224x320 for the height and width.")
    return sides[0], sides[-1]


class LoadSettings(Settings):
    """The keywords of `heatproof.load`."""

    mean: Several[Number] | None = option(None, "Per channel, where the model does not say.")
    std: Several[Number] | None = option(None, "Per channel, where the model does not say.")
    layer: str | None = option(None, "The layer to explain. By default it is found unaided.")
    classes: Several[str] | None = option(None, "Class names in order: a,b,c or a file of lines.")
    size: Annotated[tuple[Count, Count], BeforeValidator(_sides)] | None = option(
        None, "Resize pictures to this, as 224 or HEIGHTxWIDTH."
    )


class Sources(Settings):
    model: str | None = option(
        None,
        "resnet20…, timm:NAME, torchvision:NAME, hf:NAME, file.py:factory, module:factory, heatproof's .safetensors, "
        "or example.",
    )
    weights: str | None = option(None, "A checkpoint for that architecture.")
    data: str | None = option(
        None,
        "An .npz file, a folder of images, a CSV list, example, or cifar10, cifar100, mnist, fashion-mnist "
        "(add :FOLDER if on disk).",
    )
