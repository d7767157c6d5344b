"""The evaluation transforms of timm, torchvision and transformers, without their normalisation.

Each is built from settings that a model file can hold, and then run as its library wrote it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from heatproof.errors import InputError

Size = tuple[int, int]
Resizer = Callable[[Image.Image | Tensor], Tensor]
"""An 8-bit picture, or C×H×W floats in [0, 1], to C×h×w floats in [0, 1]."""


@dataclass(frozen=True)
class LibraryTransform:
    library: str
    settings: str
    """The library's own arguments, as JSON."""
    channels: int = 3

    def resizer(self, size: Size) -> Resizer:
        """With the library's lengths scaled to give `size`, if that is not what they give already."""
        return _resizer(self, size)

    def describe(self) -> str:
        settings = json.loads(self.settings)
        if self.library == "transformers":
            return f"transformers' {settings['image_processor_type']}"
        if self.library == "timm":
            share, mode = settings["crop_pct"], settings["crop_mode"].replace("center", "centre")
        else:
            share, mode = settings["crop_size"] / settings["resize_size"], "centre"
        return f"{self.library}'s transform: {settings['interpolation']}, {mode} crop of {share:.3g}"


class Normalisation(NamedTuple):
    """The per-pixel part of a transform, for RGB in [0, 1]. With `bgr` the channels are then reversed."""

    mean: list[float]
    std: list[float]
    bgr: bool = False

    def apply(self, pixels: Tensor) -> Tensor:
        inputs = (pixels - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.std)[:, None, None]
        return inputs.flip(0) if self.bgr else inputs

    def undo(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flip(0) if self.bgr else inputs
        return inputs * torch.tensor(self.std)[:, None, None] + torch.tensor(self.mean)[:, None, None]


def as_picture(pixels: Tensor) -> Image.Image:
    levels = (pixels * 255).round_().byte().numpy()
    return Image.merge("L" if len(levels) == 1 else "RGB", [Image.fromarray(band) for band in levels])


def run_processor(processor: Any, picture: Image.Image | Tensor, **options: Any) -> Tensor:
    if isinstance(picture, Image.Image) and picture.mode == "L":  # transformers 4 wants an axis for the channel
        picture, options = torch.tensor(np.asarray(picture))[None], options | {"input_data_format": "channels_first"}
    inputs = processor(picture, return_tensors="pt", **options).get("pixel_values")
    if inputs is None or inputs.ndim != 4 or len(inputs) != 1:
        raise InputError(f"its {type(processor).__name__} turns a picture into tokens or tiles, not into one image")
    return inputs[0].float()


def processor_normalisation(processor: Any, channels: int) -> Normalisation:
    """Measured on flat colours, since processors rescale, offset and reverse channels in ways of their own."""

    def response(*colour: float) -> Tensor:
        inputs = run_processor(processor, as_picture(torch.tensor(colour[:channels])[:, None, None].repeat(1, 64, 64)))
        return inputs[:, inputs.shape[1] // 2, inputs.shape[2] // 2].double()

    black, white, red = response(0, 0, 0), response(1, 1, 1), response(1, 0, 0)
    bgr = int((red - black).abs().argmax()) == 2
    black, white = (black.flip(0), white.flip(0)) if bgr else (black, white)
    std = 1 / (white - black)
    measured = Normalisation((0 - black * std).tolist(), std.tolist(), bgr)
    # Where the stated values are the whole story, they spare the measurement's rounding error.
    stated = [getattr(processor, name, None) for name in ("image_mean", "image_std")]
    complete = all(isinstance(values, list | tuple) and len(values) == channels for values in stated)
    if complete and torch.allclose(torch.tensor(stated).float(), torch.tensor(measured[:2]), atol=1e-6):
        return Normalisation(list(processor.image_mean), list(processor.image_std), bgr)
    return measured


@lru_cache(maxsize=16)
def _resizer(transform: LibraryTransform, size: Size) -> Resizer:
    build = {"timm": _timm, "torchvision": _torchvision, "transformers": _transformers}[transform.library]
    return build(json.loads(transform.settings), size, transform.channels)


def _timm(settings: Any, size: Size, channels: int) -> Resizer:
    from timm.data import create_transform

    settings |= {"input_size": (channels, *size), "normalize": False}
    transform = create_transform(**settings)
    # timm pads only PIL pictures with a colour, and those hold floats only one band at a time.
    by_band = [create_transform(**settings | {"mean": [mean]}) for mean in settings["mean"]]

    def resize(picture: Image.Image | Tensor) -> Tensor:
        if isinstance(picture, Tensor):
            return torch.cat([each(Image.fromarray(band)) for each, band in zip(by_band, picture.numpy() * 255)]) / 255
        return transform(picture) / 255

    return resize


def _torchvision(settings: Any, size: Size, channels: int) -> Resizer:
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms._presets import ImageClassification

    preset = ImageClassification(
        crop_size=size[0],
        resize_size=round(settings["resize_size"] * max(size) / settings["crop_size"]),
        interpolation=InterpolationMode(settings["interpolation"]),
        mean=(0.0,),
        std=(1.0,),
    )
    preset.crop_size = list(size)
    return preset


def _transformers(settings: Any, size: Size, channels: int) -> Resizer:
    processor = _processor(settings)
    own = run_processor(processor, as_picture(torch.zeros(channels, 64, 64))).shape[1:]
    if own != size:
        processor = _processor(_scaled(settings, size[0] / own[0], size[1] / own[1]))
    normalisation = processor_normalisation(processor, channels)
    factor = processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    for_floats = {"do_rescale": True, "rescale_factor": factor * 255, "input_data_format": "channels_first"}
    return lambda picture: normalisation.undo(
        run_processor(processor, picture, **(for_floats if isinstance(picture, Tensor) else {}))
    )


def _processor(settings: Any) -> Any:
    import transformers

    # The suffix names a backend, and transformers 4 and 5 spell those differently.
    name = settings["image_processor_type"]
    kind: Any = getattr(transformers, name.removesuffix("Fast").removesuffix("Pil"), None)
    kind = getattr(transformers, name, kind)
    if transformers.BaseImageProcessor not in getattr(kind, "__mro__", ()):
        raise InputError(f"transformers {transformers.__version__} has no image processor {name}. Upgrade it.")
    return kind.from_dict(dict(settings))


def _scaled(settings: Any, down: float, across: float) -> Any:
    """A processor's settings, with every length in them multiplied."""
    factors = {"height": down, "max_height": down, "width": across, "max_width": across}
    factors |= dict.fromkeys(("shortest_edge", "longest_edge", "resize_short"), max(down, across))
    return {
        key: _scaled(value, down, across)
        if isinstance(value, dict)
        else max(1, round(value * factors[key]))
        if value and key in factors
        else value
        for key, value in settings.items()
    }
