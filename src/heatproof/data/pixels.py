"""Arrays of any usual type to checked pixels in [0, 1], and back to files."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from heatproof.errors import InputError

MAX_INPUT_PIXELS = 2048 * 2048
ROUNDING_SLACK = 1e-3
PREPROCESSED = "heatproof-preprocessed"
"""The text key of a PNG file that holds a model's input, which must not be cropped a second time."""


def plain(tensor: Tensor) -> Tensor:
    """Subclasses, such as MONAI's and torchvision's, would pass their own behaviour on to every result."""
    return tensor.as_subclass(Tensor).detach()


def as_tensor(array: Any) -> Tensor:
    """A private copy, which is usable with autograd even if the original came from inference mode."""
    if isinstance(array, Tensor):
        return plain(array).cpu().clone()
    array = np.asarray(array)
    if array.dtype.kind not in "biuf":
        raise InputError(f"Expected numbers, but found values of type {array.dtype}.")
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def to_pixels(array: Any) -> Tensor:
    """A private copy. A tensor stays on its device."""
    images = plain(array) if isinstance(array, Tensor) else as_tensor(array)
    if images.dtype in (torch.uint8, torch.uint16):
        return images.to(torch.float32, memory_format=torch.contiguous_format).div_(torch.iinfo(images.dtype).max)
    images = images.float()
    low, high = torch.stack(images.aminmax()).tolist()
    if not math.isfinite(low + high):
        raise InputError("The images hold NaN or infinite pixels. Remove or repair those images.")
    if low < -ROUNDING_SLACK or high > 1 + ROUNDING_SLACK:
        mend = (
            "Divide them by 255, or store them as uint8."
            if low >= 0 and high > 16
            else "They look standardised: pass plain pixels, and give the model `mean` and `std` (--mean, --std)."
        )
        raise InputError(f"Pixels must lie in [0, 1], but these run from {low:.3g} to {high:.3g}. {mend}")
    return images.clamp(0, 1).contiguous()


def on_8_bit_grid(images: Tensor) -> Tensor:
    """Per image: could it have come from an 8-bit file? The slack admits pixels that were held in float16."""
    levels = images * 255
    return (levels - levels.round()).abs().flatten(1).amax(1) < 0.07


def to_bytes(pixels: Tensor) -> np.ndarray:
    return (pixels.detach() * 255).round().byte().cpu().numpy()


def thumbnails(images: Tensor, side: int = 256) -> np.ndarray:
    """N×H×W×C bytes, grey or RGB, and small enough for a report."""
    images = images if images.shape[1] in (1, 3) else images.mean(1, keepdim=True)
    if max(images.shape[2:]) > side:
        images = torch.nn.functional.interpolate(images, scale_factor=side / max(images.shape[2:]), mode="area")
    return to_bytes(images.permute(0, 2, 3, 1))


def map_thumbnails(maps: Tensor, side: int = 256) -> np.ndarray:
    """N×H×W×1 bytes, which are signed ones if the maps are."""
    if maps.min() >= 0:
        return thumbnails(maps[:, None], side)
    return (thumbnails((maps[:, None] + 1) / 2, side).astype(np.int16) - 128).astype(np.int8)


def save_png(image: Tensor, path: Path) -> None:
    """Write one C×H×W image. Grey images off the 8-bit grid get 16 bits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if len(image) == 1 and not on_8_bit_grid(image[None]):
        array = (image[0] * 65535).round().cpu().numpy().astype(np.uint16)
    else:
        array = to_bytes(image.permute(1, 2, 0).squeeze(2))
    notes = PngInfo()
    notes.add_text(PREPROCESSED, "yes")
    Image.fromarray(array).save(path, compress_level=1, pnginfo=notes)


def blur(images: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of the last two axes, renormalised at the edges."""
    kernels = []
    for side in images.shape[-2:]:
        at = torch.arange(side, device=images.device, dtype=images.dtype)
        kernels.append((-((at[:, None] - at) ** 2) / (2 * sigma**2)).softmax(1))
    return kernels[0] @ images @ kernels[1].T
