"""A library's model is fed what that library would feed it."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import heatproof as hp
from heatproof.data.pixels import save_png
from heatproof.data.preprocessing import Preprocessing
from heatproof.models.inputs import prepare

pytestmark = pytest.mark.slow


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def fed(model, picture):
    """What reaches the module when the picture is read from a folder."""
    Path("photos").mkdir(exist_ok=True)
    picture.save("photos/a.png")
    seen = []
    with model.module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        prepare(model, "photos")
    return seen[-1]


def timm_folder(**config):
    from safetensors.torch import save_file

    net = timm.create_model("test_resnet", num_classes=3)
    config = net.pretrained_cfg | {"input_size": (3, 64, 64), "num_classes": 3} | config
    Path("net").mkdir()
    Path("net/config.json").write_text(
        json.dumps({"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": config})
    )
    save_file(net.state_dict(), "net/model.safetensors")
    return timm.data.create_transform(**timm.data.resolve_data_config(config))


def hf_folder(processor_name, channels=3, **settings):
    import transformers

    config = transformers.ResNetConfig(num_channels=channels, embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("net")
    if not hasattr(transformers, f"{processor_name}ImageProcessor"):
        pytest.skip(f"this transformers has no {processor_name}")
    getattr(transformers, f"{processor_name}ImageProcessor")(**settings).save_pretrained("net")
    processor = transformers.AutoImageProcessor.from_pretrained("net")
    return lambda picture: processor(picture, return_tensors="pt").pixel_values[0].float()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in ("MobileViT", "DeiT", "Levit", "PoolFormer", "PPLCNet", "ConvNext", "EfficientNet")),
        ("ViT", {"rescale_factor": 1 / 127.5, "resample": 0}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_a_hugging_face_model_gets_its_processors_input_also_once_saved(name, settings):
    library = hf_folder(name, **settings)
    hp.save(hp.load("hf:net"), "m.safetensors")
    for model in (hp.load("hf:net"), pickle.loads(pickle.dumps(hp.load("m.safetensors")))):
        assert torch.allclose(fed(model, noise(90, 131)), library(noise(90, 131)), atol=1e-3)


def test_a_grey_hugging_face_model_gets_one_channel():
    library = hf_folder("ViT", channels=1, image_mean=[0.4], image_std=[0.2])
    picture = noise(50, 70).convert("L")
    assert torch.allclose(fed(hp.load("hf:net"), picture), library(np.array(picture)[..., None]), atol=1e-4)


@pytest.mark.parametrize("source", ["timm:local-dir:net", "hf:net"])
@pytest.mark.parametrize(("mode", "share"), [("center", 0.875), ("squash", 0.9), ("border", 0.9), ("center", 1.15)])
def test_a_timm_model_gets_timms_input(source, mode, share):
    library = timm_folder(crop_mode=mode, crop_pct=share)
    hp.save(hp.load(source), "m.safetensors")
    Path("net").rename("gone")
    model = hp.load("m.safetensors")
    for picture in (noise(90, 131), noise(64, 64)):  # a file of the model's own size is cropped too
        assert torch.allclose(fed(model, picture), library(picture), atol=1e-5)


def test_a_torchvision_model_gets_its_presets_input():
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "w.pt")
    model, library = hp.load("torchvision:squeezenet1_1", "w.pt"), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    assert torch.allclose(fed(model, noise(224, 224)), library.transforms()(noise(224, 224)), atol=1e-5)
    assert model.preprocessing.describe() == "torchvision's transform: bilinear, centre crop of 0.875"


@pytest.mark.parametrize("source", ["timm:local-dir:net", "hf:net"])
def test_sixteen_bit_pictures_keep_their_precision(source):
    if source.startswith("hf"):
        pytest.importorskip("transformers", "5", reason="earlier processors resize in 8 bits")
    timm_folder(crop_mode="border") if source.startswith("timm") else hf_folder("MobileViT")
    preprocessing = hp.load(source).preprocessing
    fine, coarse = (preprocessing.apply(torch.full((1, 1, 90, 131), level / 255)) for level in (100.4, 100.0))
    assert (fine - coarse).max() * 255 == pytest.approx(0.4, abs=0.01)
    assert (fine - coarse).min() > -1e-5


@pytest.mark.parametrize("size", [48, (40, 56)])
@pytest.mark.parametrize("source", ["timm:local-dir:net", "hf:net"])
def test_another_size_keeps_the_librarys_crop(source, size):
    timm_folder(crop_pct=0.875) if source.startswith("timm") else hf_folder("DeiT")
    framed = torch.ones(1, 3, 200, 200)
    framed[..., 8:-8, 8:-8] = 0
    preprocessing = hp.load(source, size=size).preprocessing
    assert preprocessing.apply(framed).shape[2:] == ((size, size) if size == 48 else size)
    assert preprocessing.apply(framed).max() < 0.1
    assert replace(preprocessing, channels=1).apply(framed).shape[1] == 1


def test_a_processor_that_sets_no_one_size_asks_for_it():
    hf_folder("ViT", do_resize=False)
    with pytest.raises(hp.InputError, match="--size"):
        hp.load("hf:net")
    assert fed(hp.load("hf:net", size=32), noise(50, 70)).shape == (3, 32, 32)


def test_a_processor_that_does_more_than_normalise_is_refused(monkeypatch):
    import transformers

    hf_folder("ViT")
    kind = type(transformers.AutoImageProcessor.from_pretrained("net"))
    plain = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *a, **k: {"pixel_values": plain(*a, **k).pixel_values.mul(4).sin()})
    with pytest.raises(hp.InputError, match="grey levels off"):
        hp.load("hf:net")


def test_an_attacked_image_that_was_saved_is_not_cropped_again():
    timm_folder(crop_pct=0.875)
    image = torch.randint(256, (3, 64, 64)) / 255
    save_png(image, Path("attacked/0.png"))
    assert torch.equal(prepare(hp.load("timm:local-dir:net"), "attacked").probe[0], image)


def test_a_plain_crop_applies_to_a_picture_of_the_final_size():
    framed = torch.ones(1, 1, 32, 32)
    framed[..., 2:-2, 2:-2] = 0
    assert Preprocessing((32, 32), crop=0.5).apply(framed).max() == 0
    assert torch.equal(Preprocessing((32, 32)).apply(framed), framed)
