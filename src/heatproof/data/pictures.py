"""One image file to pixels, as a viewer shows it: by Pillow, tifffile or pydicom, according to its suffix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from heatproof.data.pixels import PREPROCESSED, to_pixels
from heatproof.data.windows import BIT_DEPTH, Window, own_range, usual_window
from heatproof.errors import InputError

MAX_FILE_PIXELS = 64_000_000
TIFF_SUFFIXES = {".tif", ".tiff"}
DICOM_SUFFIXES = {".dcm", ".dicom", ".ima"}
SUFFIXES = {
    *TIFF_SUFFIXES,
    *DICOM_SUFFIXES,
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx", ".webp", ".avif"),
    *(".bmp", ".dib", ".gif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi"),
}
EIGHT_BITS = Window(0, 255, BIT_DEPTH)

Decoded = tuple[np.ndarray, Window]
"""C×H×W values, as bytes or in [0, 1], and the window that they went through."""


@dataclass(frozen=True)
class Picture:
    """An open file, of which only the header has been read."""

    size: tuple[int, int]
    channels: int
    """Without alpha."""
    alpha: bool
    scan: bool
    """Its window is worth stating: it is a TIFF or DICOM file, or has more than 8 bits."""
    decode: Callable[[Window | None], Decoded]
    """Alpha comes as the last channel."""
    preprocessed: bool = False

    def read(self, window: Window | None = None, channels: int | None = None) -> tuple[Tensor, Window]:
        """1×C×H×W pixels on white. Writers call any fourth band alpha, so it is kept where `channels` counts it."""
        values, window = self.decode(window)
        pixels = to_pixels(values)
        if self.alpha and channels != len(pixels):
            pixels = ((pixels[:-1] - 1) * pixels[-1] + 1).clamp(0, 1)
            pixels = (pixels * 255).round() / 255 if window == EIGHT_BITS else pixels
        return pixels[None], window


def decode(path: Path) -> Tensor:
    with opened(path) as picture:
        return picture.read()[0]


@contextmanager
def opened(path: Path) -> Iterator[Picture]:
    suffix = path.suffix.lower()
    reader = _tiff if suffix in TIFF_SUFFIXES else _dicom if suffix in DICOM_SUFFIXES else _pillow
    try:
        with reader(path) as picture:
            height, width = picture.size
            if height * width * max(1, picture.channels / 4) > MAX_FILE_PIXELS:
                raise ValueError(f"{width}×{height}×{picture.channels} is past the limit of 64 megapixels")
            yield picture
    except Exception as error:  # each decoder has its own ways to fail on a broken file
        raise InputError(f"Could not read the image {path}: {error}") from error


def from_pillow(image: Image.Image) -> Picture:
    deep, grey = image.mode[0] in "IF", Image.getmodebase(image.mode) == "L"
    alpha = image.has_transparency_data and not deep

    def read(window: Window | None) -> Decoded:
        upright = ImageOps.exif_transpose(image)
        values = np.asarray(upright if deep else upright.convert(("L" if grey else "RGB") + "A" * alpha))
        if image.mode == "I" and image.format in ("PNG", "PPM"):  # 16-bit files that Pillow widens
            values = values.astype(np.uint16)
        return _windowed(np.atleast_3d(values).transpose(2, 0, 1), 8 * values.itemsize, window, alpha)

    turned = image.width * image.height <= MAX_FILE_PIXELS and image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
    size = image.size if turned else image.size[::-1]
    return Picture(size, 1 if grey else 3, alpha, deep, read, PREPROCESSED in image.info)


@contextmanager
def _pillow(path: Path) -> Iterator[Picture]:
    with Image.open(path) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):  # a camera's further frames are previews
            raise _several_frames(image.n_frames)  # type: ignore[attr-defined]
        yield from_pillow(image)


@contextmanager
def _tiff(path: Path) -> Iterator[Picture]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        series, *others = file.series
        page: Any = series.keyframe
        sizes = dict(zip(series.axes, series.shape))
        depth = series.size // (sizes["Y"] * sizes["X"])
        frames = depth // (sizes.get("S", 1) * sizes.get("C", 1))
        frames += sum(len(other) for other in others if not (other.keyframe.is_reduced or other.keyframe.is_mask))
        if frames > 1:
            raise _several_frames(frames)
        colours = tifffile.PHOTOMETRIC(page.photometric).name
        if colours not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE", "SEPARATED", "YCBCR"):
            raise ValueError(f"its colours are {colours}. Convert it to RGB.")
        premultiplied, straight = (tuple(page.extrasamples) == (kind,) for kind in (1, 2))
        alpha = premultiplied or straight
        orientation = page.tags.valueof("Orientation", 1)

        def read(window: Window | None) -> Decoded:
            values = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], (-2, -1))
            values = _upright(values.reshape(depth, *values.shape[-2:]), orientation)
            if colours == "PALETTE":
                table = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
                return _windowed(np.vstack([table[:, values[0]], values[1:]]).astype(np.uint8), 8, window, alpha)
            if colours == "YCBCR" and page.compression not in (6, 7):  # the JPEG decoder has converted those
                values = np.asarray(Image.merge("YCbCr", [*map(Image.fromarray, values)]).convert("RGB"))
                values = values.transpose(2, 0, 1)
            values, window = _windowed(values, page.bitspersample, window, alpha)
            if colours in ("MINISWHITE", "SEPARATED") or premultiplied:
                colour, opacity = np.split(to_pixels(values).numpy(), [depth - alpha])
                colour = (colour / opacity.clip(1e-6)).clip(0, 1) if premultiplied else colour
                colour = 1 - colour if colours in ("MINISWHITE", "SEPARATED") else colour
                values = np.vstack([colour[:3] * colour[3] if colours == "SEPARATED" else colour, opacity])
            return values, window

        size = (sizes["X"], sizes["Y"]) if orientation in (5, 6, 7, 8) else (sizes["Y"], sizes["X"])
        yield Picture(size, 3 if colours in ("PALETTE", "SEPARATED") else depth - alpha, alpha, True, read)


@contextmanager
def _dicom(path: Path) -> Iterator[Picture]:
    try:
        import pydicom
    except ImportError as error:
        raise ValueError("DICOM needs pydicom. Run: pip install 'heatproof[dicom]'") from error

    file = pydicom.dcmread(path, defer_size="64 KB")
    if "Rows" not in file:
        raise ValueError("this DICOM file holds no image. Move it away.")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise _several_frames(frames)
    colours = file.PhotometricInterpretation

    def read(window: Window | None) -> Decoded:
        values = file.pixel_array
        if colours == "PALETTE COLOR":
            values = pydicom.pixels.apply_color_lut(values, file)[..., :3]
            return _windowed(values.transpose(2, 0, 1), 8 * values.itemsize, window)
        if values.ndim == 3:
            return _windowed(values.transpose(2, 0, 1), file.BitsStored, window)
        values = pydicom.pixels.apply_modality_lut(values, file)[None]
        values, window = (window.apply(values), window) if window else _as_displayed(values, file)
        return 1 - values if colours == "MONOCHROME1" else values, window

    yield Picture((file.Rows, file.Columns), 1 if colours.startswith("MONOCHROME") else 3, False, True, read)


def _as_displayed(values: np.ndarray, file: Any) -> Decoded:
    """Through the first window that a grey DICOM file names, by the standard's formulas (PS3.3, C.11.2)."""
    from pydicom.pixels import apply_voi

    if file.get("WindowCenter") is not None and file.get("WindowWidth"):
        centre, width = (float(np.ravel(file.get(name))[0]) for name in ("WindowCenter", "WindowWidth"))
        function = file.get("VOILUTFunction") or "LINEAR"
        low, high = centre - width / 2, centre + width / 2 - (function == "LINEAR")
        if function == "SIGMOID":
            return (1 + np.tanh(2 * (values - centre) / width)) / 2, Window(low, high, "the DICOM window, sigmoid")
        window = Window(low, high, "the DICOM window")
    elif file.get("VOILUTSequence"):
        entries, first, bits = file.VOILUTSequence[0].LUTDescriptor
        window = Window(first, first + (entries or 2**16) - 1, "the DICOM look-up table")
        return apply_voi(values.round().astype(np.int32), file) / (2**bits - 1), window
    elif file.PixelRepresentation or (file.get("RescaleSlope") or 1, file.get("RescaleIntercept") or 0) != (1, 0):
        window = own_range(values)
    else:
        bits = file.ModalityLUTSequence[0].LUTDescriptor[2] if file.get("ModalityLUTSequence") else file.BitsStored
        window = Window(0, 2**bits - 1, BIT_DEPTH)
    return window.apply(values), window


def _windowed(values: np.ndarray, bits: int, window: Window | None, alpha: bool = False) -> Decoded:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values. Repair or remove it.")
    window = window or usual_window(values, bits)
    if window == EIGHT_BITS and values.dtype == np.uint8:
        return values, window
    pixels = window.apply(values)
    if alpha and values.dtype == np.uint8:
        pixels[-1] = EIGHT_BITS.apply(values[-1])
    return pixels, window


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undo one of TIFF's eight orientations."""
    values = values.swapaxes(1, 2) if orientation in (5, 6, 7, 8) else values
    return values[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _several_frames(count: int) -> ValueError:
    return ValueError(
        f"it has {count} pages or frames. Save each as a file or, if they are one image's bands, use an .npz file."
    )
