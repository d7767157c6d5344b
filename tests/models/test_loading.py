"""Checkpoints, hub models and heatproof's own model files."""

import os

import numpy as np
import pytest
import timm
import torch
import torchvision

import heatproof as hp


@pytest.mark.parametrize("key", ["state_dict", "model"])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_wrapped_checkpoints_load(model, images, key, prefix):
    torch.save(
        {key: {prefix + name: value for name, value in model.module.state_dict().items()}, "best": np.float64(0.9)},
        "w.pt",
    )
    assert torch.equal(hp.load("small-cnn", "w.pt", mean=model.mean, std=model.std)(images), model(images))


def test_ill_fitting_checkpoints_are_refused_by_key(model):
    state = model.module.state_dict()
    del state["linear.bias"]
    torch.save(state | {"features.1.0.weight": torch.zeros(2, 2, 3, 3)}, "w.pt")
    with pytest.raises(hp.InputError, match=r"missing keys: linear\.bias.*misshapen keys: features\.1\.0\.weight"):
        hp.load("small-cnn", "w.pt")


def test_a_pickle_that_would_run_code_is_refused():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"state_dict": Trap()}, "w.pt")
    with pytest.raises(hp.InputError, match="could run code"):
        hp.load("resnet20", "w.pt")
    assert not os.path.exists("sprung")


def test_a_saved_model_runs_its_factory_only_for_whoever_saved_it(tmp_path, monkeypatch, images):
    (tmp_path / "mine.py").write_text("from helpers import tiny_cnn as build\n")
    model = hp.load("mine.py:build", mean=0.3, std=0.2, classes=["a", "b", "c"])
    hp.save(model, "m.safetensors")
    again = hp.load("m.safetensors")
    assert torch.equal(again(images), model(images))
    assert again.classes == ("a", "b", "c")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "someone-else"))
    with pytest.raises(hp.InputError, match="If you trust that code"):
        hp.load("m.safetensors")
    assert torch.equal(hp.load("mine.py:build", "m.safetensors")(images), model(images))


@pytest.mark.parametrize("name", ["timm:resnet10t", "torchvision:mobilenet_v3_small"])
@pytest.mark.parametrize("file", ["w.pt", "w.safetensors"])
def test_a_fine_tuned_hub_model_keeps_its_own_head(name, file):
    from safetensors.torch import save_file

    source, _, short = name.partition(":")
    net = (timm.create_model if source == "timm" else torchvision.models.get_model)(short, num_classes=3).eval()
    (torch.save if file == "w.pt" else save_file)(net.state_dict(), file)
    model, images = hp.load(name, file), torch.rand(2, 3, 32, 32)
    hp.save(model, "m.safetensors")
    assert model.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert torch.equal(hp.load("m.safetensors")(images), net((images - model.mean) / model.std))


def test_a_hugging_face_model_says_its_own_preprocessing_and_classes():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"})
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    model, images = hp.load("hf:vit"), torch.rand(2, 3, 32, 32)
    assert (model.classes, model.preprocessing.size, float(model.std[0])) == (("cat", "dog"), (32, 32), 0.5)
    assert model.explained_layer(images).name.endswith("1.layernorm_before")
    hp.save(model, "m.safetensors")
    assert torch.equal(hp.explain(hp.load("m.safetensors"), images), hp.explain(model, images))
