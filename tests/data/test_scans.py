"""TIFF and DICOM files, and the window that they are read through."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from helpers import QUICK, tiny_cnn
from PIL import Image, ImageOps

import heatproof as hp
from heatproof.data.pictures import decode
from heatproof.data.sources import open_data
from heatproof.models.inputs import prepare

RGB = np.random.default_rng(0).integers(256, size=(8, 6, 3), dtype=np.uint8)
GREY = RGB[..., 0]


@pytest.fixture(autouse=True)
def folder(scratch_surroundings):
    Path("d").mkdir()


def assert_reads(expected, stated=None, **options):
    data = open_data("d", **options)
    np.testing.assert_allclose(data.read()[0].permute(1, 2, 0).squeeze(), np.squeeze(expected), atol=1e-5)
    assert stated is None or data.describe()["window"].startswith(stated)


def write_dicom(values, name="d/0.dcm", colours="MONOCHROME2", bits=16, **tags):
    pydicom = pytest.importorskip("pydicom")
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, colours, bits)
    file.update(tags)
    file.save_as(name, enforce_file_format=True)


@pytest.mark.parametrize(
    ("values", "options", "expected", "window"),
    [
        (GREY * np.uint16(257), {}, GREY / 255, "0 to 65535"),
        (GREY * np.uint16(257), {"photometric": "miniswhite"}, 1 - GREY / 255, "0 to 65535"),
        (GREY * np.uint16(257), {"byteorder": ">", "compression": "lzw"}, GREY / 255, "0 to 65535"),
        (RGB * np.uint16(200), {}, RGB * 200.0 / 65535, "0 to 65535"),
        (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB / 255, "0 to 255"),
        (RGB.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}, RGB / 255, "0 to 255"),
        (GREY.astype(np.int32) // 2, {}, GREY // 2 / 255, "0 to 255"),
        (GREY.astype(np.float32), {}, GREY / 255, "0 to 255"),
        (GREY / 255, {}, GREY / 255, "0 to 1 "),
        (GREY > 99, {"photometric": "minisblack"}, GREY > 99, "0 to 1 "),
        (np.int16([[-1000, 0], [500, 1000]]), {}, [[0, 0.5], [0.75, 1]], "-1000 to 1000 (each image's"),
    ],
)
def test_tiff_values_go_through_a_stated_window(values, options, expected, window):
    tifffile.imwrite("d/0.tif", values, **options)
    assert_reads(expected, window)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr"])
def test_tiff_colours_are_those_that_pillow_shows(mode):
    picture = Image.fromarray(np.dstack([RGB, GREY[::-1]])).convert("RGB" if mode == "P" else "RGBA").convert(mode)
    picture.save("0.tif")
    picture.convert("RGB" if mode in ("CMYK", "YCbCr") else mode).save("0.png")
    assert torch.allclose(decode(Path("0.tif")), decode(Path("0.png")), atol=1 / 255)


def test_transparent_pictures_lie_on_white_as_pillow_lays_them():
    picture = Image.fromarray(np.dstack([RGB, GREY[::-1]]))
    picture.save("d/0.png")
    assert_reads(np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture))[..., :3] / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_tiff_is_upright_and_not_stretched(orientation):
    tifffile.imwrite("d/0.tif", RGB, extratags=[(274, "H", 1, orientation)])
    picture = Image.fromarray(RGB)
    picture.getexif()[274] = orientation
    assert_reads(np.asarray(ImageOps.exif_transpose(picture)) / 255)


def test_further_pages_are_refused_but_a_thumbnail_is_not():
    tifffile.imwrite("d/0.tif", GREY)
    tifffile.imwrite("d/0.tif", GREY[::2, ::2], subfiletype=1, append=True)
    assert_reads(GREY / 255)
    tifffile.imwrite("stack.tif", np.stack([GREY] * 5))
    for name in ("pages.tif", "frames.gif"):
        Image.fromarray(GREY).save(name, save_all=True, append_images=[Image.fromarray(~GREY)])
    for name, count in (("stack.tif", 5), ("pages.tif", 2), ("frames.gif", 2)):
        with pytest.raises(hp.InputError, match=f"{name}: it has {count} pages"):
            decode(Path(name))


@pytest.mark.parametrize(("count", "extra"), [(4, "unspecified"), (4, "unassalpha"), (6, "unspecified")])
def test_all_bands_reach_a_model_that_takes_them(count, extra):
    bands = np.dstack([RGB, ~RGB])[..., :count]
    tifffile.imwrite("d/0.tif", bands, photometric="rgb", planarconfig="contig", extrasamples=[extra] * (count - 3))
    found = prepare(tiny_cnn(channels=count), "d").data.read()
    assert torch.equal(found[0], torch.from_numpy(bands).permute(2, 0, 1) / 255)
    if extra == "unspecified":
        with pytest.raises(hp.InputError, match=rf"{count} channels.*\.npz"):
            prepare(hp.Classifier(tiny_cnn(channels=3), mean=[0.5] * 3), "d")


def test_values_without_a_clear_range_need_a_window():
    tifffile.imwrite("d/0.tif", np.float32([[-0.5, 1.5]]))
    with pytest.raises(hp.InputError, match=r"-0\.5 to 1\.5.*--window"):
        open_data("d").read()
    assert_reads([0.25, 1], "-1 to 1 (as given)", window=(-1, 1))
    tifffile.imwrite("d/0.tif", np.int32([[0, 200]]))
    tifffile.imwrite("d/1.tif", np.int32([[0, 2000]]))
    with pytest.raises(hp.InputError, match=r"0 to 65535.*--window"):
        open_data("d").read()
    for source, window in (("d", (1, 1)), ("d", "wide"), ("example", (0, 1))):
        with pytest.raises(hp.InputError, match="window"):
            open_data(source, window=window)


@pytest.mark.parametrize(
    ("tags", "expected", "window"),
    [
        ({"bits": 12}, np.array([0, 1000, 1100, 4095]) / 4095, "0 to 4095"),
        ({"bits": 12, "colours": "MONOCHROME1"}, 1 - np.array([0, 1000, 1100, 4095]) / 4095, "0 to 4095"),
        ({"RescaleSlope": 2, "RescaleIntercept": -1000}, np.array([0, 1000, 1100, 4095]) / 4095, "-1000 to 7190"),
        (
            {"RescaleSlope": 1, "RescaleIntercept": -1000, "WindowCenter": [40, 0], "WindowWidth": [400, 9]},
            [0, 160 / 399, 260 / 399, 1],
            "-160 to 239 (the DICOM window)",
        ),
    ],
)
def test_dicom_is_rescaled_and_windowed(tags, expected, window):
    write_dicom(np.uint16([[0, 1000, 1100, 4095]]), **tags)
    assert_reads(expected, window)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID", "table"])
def test_dicom_windows_are_those_of_pydicom(function):
    pydicom = pytest.importorskip("pydicom")
    tags = {"WindowCenter": 100, "WindowWidth": 90, "VOILUTFunction": function}
    if function == "table":
        table = pydicom.Dataset()
        table.add_new("LUTDescriptor", "US", [100, 50, 16])
        table.add_new("LUTData", "US", [6 * step**2 for step in range(100)])
        tags = {"VOILUTSequence": [table]}
    write_dicom(GREY.astype(np.uint16), **tags)
    file = pydicom.dcmread("d/0.dcm")
    assert_reads(pydicom.pixels.apply_voi_lut(file.pixel_array, file) / 65535)


def test_dicom_in_colour_with_a_given_window_and_with_frames():
    write_dicom(RGB, colours="RGB", bits=8)
    assert_reads(RGB / 255)
    write_dicom(np.uint16([[0, 1000, 1100]]), RescaleSlope=1, RescaleIntercept=-1000, WindowCenter=0, WindowWidth=9)
    assert_reads([0, 0.5, 0.75], "-200 to 200", window=(-200, 200))
    write_dicom(np.stack([GREY] * 2), bits=8)
    with pytest.raises(hp.InputError, match="2 pages or frames"):
        open_data("d")


@pytest.mark.parametrize("name", ["0.tif", "0.dcm"])
def test_a_broken_scan_is_named(name):
    tifffile.imwrite("d/0.tif", GREY) if name == "0.tif" else write_dicom(GREY, bits=8)
    Path("d", name).write_bytes(Path("d", name).read_bytes()[:-20])
    with pytest.raises(hp.InputError, match=name):
        open_data("d").read()


@pytest.mark.slow
def test_the_report_states_the_window(cli):
    for centre in (100, 200):
        write_dicom(GREY.astype(np.uint16), f"d/{centre}.dcm", WindowCenter=centre, WindowWidth=100)
    assert cli("audit", "--model", "example", "--data", "d", *QUICK, "--out", "a")[0] == 0
    assert "differs by image, within 50 to 249 (the DICOM window)" in Path("a/report.html").read_text()
