"""Images and heat maps as PNGs."""

import base64
import io

import numpy as np
from matplotlib import colormaps
from PIL import Image


def coloured(heat: np.ndarray) -> np.ndarray:
    """H×W×1 bytes to RGB bytes. Signed bytes get a diverging scale, from blue through white to red."""
    if heat.dtype == np.int8:
        values = heat[..., 0] / 127  # the root shows more than the few largest, which set the scale
        return colormaps["RdBu_r"](0.5 + np.sign(values) * np.abs(values) ** 0.5 / 2, bytes=True)[..., :3]
    return colormaps["inferno"](heat[..., 0], bytes=True)[..., :3]


def overlay(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    return (0.25 * image.mean(-1, keepdims=True) + 0.75 * coloured(heat)).astype(np.uint8)


def as_picture(array: np.ndarray) -> Image.Image:
    return Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)


def data_url(array: np.ndarray) -> str:
    buffer = io.BytesIO()
    kind = "png" if array[..., 0].size <= 96**2 else "jpeg"
    as_picture(array).save(buffer, kind, quality=88)
    return f"data:image/{kind};base64," + base64.b64encode(buffer.getvalue()).decode()
