"""Checkpoints, hub models and heatproof's own model files."""

import argparse
import json
import os
import shutil
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import heatproof as hp
from heatproof.models import zoo


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def logits_of(net, model, images):
    output = net.eval()((images - model.mean) / model.std)
    return getattr(output, "logits", output)


def header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["heatproof"])


def rewrite(path, description, weights=None):
    save_file(
        weights or {k: v.clone() for k, v in load_file(path).items()}, path, {"heatproof": json.dumps(description)}
    )


def vit_folder(folder="vit", dtype=torch.float32, **settings):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    net = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, image_size=32, patch_size=8, **settings)
    )
    net.to(dtype).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return net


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm:resnet10t", "torchvision:mobilenet_v3_small"])
@pytest.mark.parametrize("file", ["w.pt", "w.safetensors"])
def test_a_fine_tuned_hub_model_keeps_its_own_head(name, file):
    source, _, short = name.partition(":")
    net = (timm.create_model if source == "timm" else torchvision.models.get_model)(short, num_classes=3).eval()
    (torch.save if file == "w.pt" else save_file)(net.state_dict(), file)
    model, images = hp.load(name, file), torch.rand(2, 3, 32, 32)
    hp.save(model, "m.safetensors")
    assert model.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert torch.equal(hp.load("m.safetensors")(images), net((images - model.mean) / model.std))


@pytest.mark.slow
def test_a_hugging_face_model_says_its_own_preprocessing_and_classes():
    vit_folder(id2label={0: "cat", 1: "dog"})
    model, images = hp.load("hf:vit"), torch.rand(2, 3, 32, 32)
    assert (model.classes, model.preprocessing.size, float(model.std[0])) == (("cat", "dog"), (32, 32), 0.5)
    assert model.explained_layer(images).name.endswith("1.layernorm_before")
    hp.save(model, "m.safetensors")
    assert torch.equal(hp.explain(hp.load("m.safetensors"), images), hp.explain(model, images))


@pytest.mark.parametrize("size", [128, np.int64(128), (128, 128), [128, 128]])
def test_a_size_is_one_number_or_two(size):
    assert hp.load(size=size).preprocessing.size == (128, 128)


@pytest.mark.parametrize("size", [0, 1.5, "128", (1, 2, 3), (8, None)])
def test_any_other_size_is_refused(size):
    with pytest.raises(hp.InputError, match=r"[Ss]ize must be"):
        hp.load(size=size)


@pytest.mark.parametrize("prefix", ["net.", "backbone.", "model.model.", "learner.encoder._orig_mod."])
def test_lightning_checkpoints_load(model, images, prefix):
    state = prefixed(prefix, model.module.state_dict()) | {
        "criterion.weight": torch.ones(10),
        "val_acc.tp": torch.ones(1),
    }
    settings = {"folder": Path("runs"), "scores": np.arange(3.0), "seen": defaultdict(list, a=[1])}
    torch.save({"state_dict": state, "hyper_parameters": settings}, "w.ckpt")
    assert torch.equal(hp.load("small-cnn", "w.ckpt", mean=model.mean, std=model.std)(images), model(images))


@pytest.mark.parametrize("extra", ["head.weight", "normalise.mean", "teacher.linear.weight"])
def test_a_wrapper_that_computes_more_than_the_network_is_refused(model, extra):
    torch.save(prefixed("backbone.", model.module.state_dict()) | {extra: torch.ones(2, 10)}, "w.pt")
    with pytest.raises(hp.InputError, match=f"unexpected keys: {extra}"):
        hp.load("small-cnn", "w.pt")


def test_a_score_from_numpy_1_is_no_obstacle(model):
    torch.save({"model": model.module.state_dict(), "best": np.float32(0.9)}, "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("old.pt", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    assert b"numpy.core.multiarray" in Path("old.pt").read_bytes()
    assert torch.equal(hp.load("small-cnn", "old.pt").module.linear.weight, model.module.linear.weight)


@pytest.mark.parametrize("layout", ["timm", "torchvision", "lightning"])
def test_a_moving_average_is_loaded_and_announced(model, layout):
    last = model.module.state_dict()
    average = last | {"linear.bias": torch.ones(10)}
    stored = {
        "timm": {"state_dict": last, "state_dict_ema": average},
        "torchvision": {"model": last, "model_ema": prefixed("module.", average) | {"n_averaged": torch.tensor(3)}},
        "lightning": {"state_dict": prefixed("net.", last) | prefixed("net_ema.module.", average)},
    }
    torch.save(stored[layout], "w.pt")
    with pytest.warns(UserWarning, match="moving average"):
        assert torch.equal(hp.load("small-cnn", "w.pt").module.linear.bias, torch.ones(10))


@pytest.mark.slow
def test_timms_training_checkpoint_brings_the_settings_of_its_run():
    net = timm.create_model("test_resnet", num_classes=4, global_pool="max")
    options = argparse.Namespace(model="test_resnet", gp="max", img_size=48, mean=[0.2], std=None, crop_pct=1.0)
    timm.utils.CheckpointSaver(net, torch.optim.SGD(net.parameters()), options, checkpoint_dir=".").save_checkpoint(
        0, 1
    )
    hp.save(hp.load("timm:test_resnet", "model_best.pth.tar"), "m.safetensors")
    model, images = hp.load("m.safetensors"), torch.rand(2, 3, 48, 48)
    assert model.preprocessing.size == (48, 48)
    assert model.mean.flatten().tolist() == pytest.approx([0.2] * 3)
    assert torch.equal(model(images), logits_of(net, model, images))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_file_is_refused_with_safe_advice():
    torch.jit.script(nn.Linear(2, 2)).save("m.pt")
    with pytest.raises(hp.InputError, match=r"TorchScript.*state_dict") as refusal:
        hp.load("m.pt")
    assert "weights_only" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pit_ti_distilled_224", "levit_128s", "efficientvit_b0"])
def test_the_head_is_found_whatever_its_name(name):
    net = timm.create_model(name, num_classes=5)
    save_file(net.state_dict(), "w.safetensors")
    assert hp.load(f"timm:{name}", "w.safetensors").module.num_classes == 5


@pytest.mark.slow
def test_a_transformer_fine_tuned_at_another_size_loads_with_that_size():
    net, images = timm.create_model("test_vit", num_classes=3, img_size=64), torch.rand(2, 3, 64, 64)
    torch.save(net.state_dict(), "w.pt")
    hp.save(hp.load("timm:test_vit", "w.pt", size=64), "m.safetensors")
    model = hp.load("m.safetensors")
    assert torch.equal(model(images), logits_of(net, model, images))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "auxiliary"), [("inception_v3", True), ("googlenet", False), ("mnasnet0_5", None)])
def test_a_torchvision_model_is_built_as_its_pretrained_builder_builds_it(name, auxiliary):
    options = {} if auxiliary is None else {"transform_input": True, "init_weights": False, "aux_logits": auxiliary}
    net, images = torchvision.models.get_model(name, **options), torch.rand(2, 3, 80, 80)
    if auxiliary is not None:
        net.fc = nn.Linear(net.fc.in_features, 4)  # an auxiliary head keeps its 1,000 classes
    torch.save(net.state_dict(), "w.pt")
    hp.save(hp.load(f"torchvision:{name}", "w.pt", size=80), "m.safetensors")
    model = hp.load("m.safetensors")
    assert getattr(model.module, "transform_input", True)
    assert torch.equal(model(images), logits_of(net, model, images))
    assert load_file("m.safetensors").keys() == net.state_dict().keys()


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "transformed"), [({}, True), ({"classes": 1000}, False)])
def test_a_googlenet_saved_by_0_3_1_is_the_model_that_was_saved(stored, transformed):
    net = torchvision.models.googlenet(init_weights=False, aux_logits=not transformed)
    framing = {"size": [224, 224], "crop": 0.875, "interpolation": "bilinear", "channels": 3}
    description = {"format": 1, "mean": [0.5], "std": [0.2], "layer": None, "classes": None, "framing": framing}
    rewrite(
        "m.safetensors", description | {"architecture": {"name": "torchvision:googlenet"} | stored}, net.state_dict()
    )
    assert hp.load("m.safetensors").module.transform_input is transformed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["torchvision", "timm", "hf"])
def test_a_pretrained_body_can_get_a_fresh_head(source, monkeypatch):
    if source == "hf":
        net, name = vit_folder(num_labels=7), "hf:vit"
    elif source == "timm":
        net, name = timm.create_model("test_resnet"), "timm:local-dir:net"
        timm.models._hub.save_for_hf(net, "net", safe_serialization=True)
    else:
        net, name = torchvision.models.squeezenet1_1(), "torchvision:squeezenet1_1"
        monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: net.state_dict())
    model = zoo.build({"name": name, "classes": 3, "channels": 1}, pretrained=True)
    assert torch.equal(next(model.parameters()), next(net.parameters()))
    assert (model(torch.rand(2, 3, 32, 32)).shape, model.classes) == ((2, 3), None)
    hp.save(model, "m.safetensors")


@pytest.mark.slow
def test_a_hugging_face_models_own_weights_file_loads_with_its_head():
    vit_folder()
    net, images = vit_folder("tuned", num_labels=5), torch.rand(2, 3, 32, 32)
    model = hp.load("hf:vit", "tuned/model.safetensors")
    assert torch.equal(model(images), logits_of(net, model, images))
    save_file(
        {k: v for k, v in load_file("tuned/model.safetensors").items() if "cls_token" not in k}, "part.safetensors"
    )
    with pytest.raises(hp.InputError, match=r"missing keys: vit\.embeddings\.cls_token"):
        hp.load("hf:vit", "part.safetensors")


@pytest.mark.slow
def test_a_vit_that_0_3_1_saved_under_transformers_4_50_gives_the_same_logits():
    folder = Path(__file__).with_name("format-1")
    model = hp.load(folder / "vit.safetensors")
    images = torch.linspace(0, 1, 3 * 16 * 16).view(1, 3, 16, 16)
    assert model(images)[0].tolist() == pytest.approx(json.loads((folder / "vit.json").read_text()), abs=1e-5)
    assert model.layer.endswith("1.layernorm_before")
    assert (model.classes, model.preprocessing.size) == (("cat", "dog"), (16, 16))


@pytest.mark.slow
def test_a_saved_file_holds_the_names_that_any_transformers_reads():
    vit_folder()
    hp.save(hp.load("hf:vit"), "m.safetensors")
    names = header("m.safetensors")["portable_names"]
    assert {names.get(key, key) for key in load_file("m.safetensors")} == set(load_file("vit/model.safetensors"))


@pytest.mark.slow
def test_a_library_version_that_changes_the_logits_is_refused():
    vit_folder()
    hp.save(hp.load("hf:vit"), "m.safetensors")
    description = header("m.safetensors") | {"library": "transformers 4.0"}
    rewrite("m.safetensors", description)
    hp.load("m.safetensors")
    description["architecture"]["config"]["layer_norm_eps"] = 1.0
    rewrite("m.safetensors", description)
    with pytest.raises(hp.InputError, match=r"Install transformers 4\.0"):
        hp.load("m.safetensors")


@pytest.mark.slow
def test_training_a_bfloat16_model_is_not_rounded_away():
    vit_folder(dtype=torch.bfloat16)
    model = hp.load("hf:vit").clone()
    model.module.classifier.weight.data += 1e-5
    hp.save(model, "m.safetensors")
    description = header("m.safetensors")
    description["architecture"]["config"] |= {"dtype": "bfloat16", "torch_dtype": "bfloat16"}  # as 0.3.1 wrote it
    rewrite("m.safetensors", description)
    assert torch.equal(hp.load("m.safetensors").module.classifier.weight, model.module.classifier.weight)


@pytest.mark.slow
def test_a_lora_adapter_with_its_own_head_loads_and_saves():
    import peft
    import transformers

    vit_folder(num_labels=7)
    auto = transformers.AutoModelForImageClassification
    base = auto.from_pretrained("vit", num_labels=3, ignore_mismatched_sizes=True)
    targets = [name for name, _ in base.named_modules() if name.endswith(("query", "q_proj"))]
    settings = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["classifier"], init_lora_weights=False)
    net, images = peft.get_peft_model(base, settings), torch.rand(2, 3, 32, 32)
    net.save_pretrained("lora")
    hp.save(hp.load("hf:lora"), "m.safetensors")
    shutil.rmtree("vit")
    model = hp.load("m.safetensors")
    assert torch.allclose(model(images), logits_of(net, model, images), atol=1e-6)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.slow
def test_a_lora_adapter_from_transformers_4_is_merged_into_the_right_layer():
    import peft

    vit_folder()
    peft.LoraConfig(r=2, lora_alpha=4, target_modules=["query"], base_model_name_or_path="vit").save_pretrained("lora")
    layers = [f"vit.encoder.layer.{number}.attention.attention.query" for number in (0, 1)]
    factors = {layer: (torch.randn(2, 16), torch.randn(16, 2)) for layer in layers}
    adapter = {f"{layer}.lora_{side}.weight": t for layer in layers for side, t in zip("AB", factors[layer])}
    save_file(prefixed("base_model.model.", adapter), "lora/adapter_model.safetensors")
    merged = load_file("vit/model.safetensors")
    merged |= {f"{layer}.weight": merged[f"{layer}.weight"] + 2 * b @ a for layer, (a, b) in factors.items()}
    save_file(merged, "merged.safetensors")
    found, wanted = (
        model.module.state_dict() for model in (hp.load("hf:lora"), hp.load("hf:vit", "merged.safetensors"))
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
def test_a_multi_label_config_is_heeded():
    vit_folder(num_labels=3, problem_type="multi_label_classification")
    assert hp.load("hf:vit").multi_label
    hp.save(hp.load("hf:vit", multi_label=False), "m.safetensors")
    assert not hp.load("m.safetensors").multi_label


def test_multi_label_models_and_their_decisions_are_saved_as_such(images):
    model = hp.load(multi_label=True)
    hp.save(model, "all.safetensors")
    hp.save(model.decision(3), "one.safetensors")
    assert hp.load("all.safetensors").multi_label
    assert torch.equal(hp.load("one.safetensors")(images), model.decision(3)(images))


def test_a_head_replaced_after_loading_is_saved(model, images):
    model.module.linear = nn.Linear(64, 4)
    hp.save(model, "m.safetensors")
    assert torch.equal(hp.load("m.safetensors")(images), model(images))


def test_a_module_that_its_name_no_longer_builds_is_caught_on_saving(model, images):
    model.module.features[0][2] = nn.Tanh()
    with pytest.raises(hp.InputError, match="other logits"):
        hp.save(model, "m.safetensors")
    with pytest.raises(hp.InputError, match="does not name its architecture"):
        hp.load("m.safetensors")
    assert torch.equal(hp.load(model.module, "m.safetensors")(images), model(images))


def test_a_damaged_description_is_named(model):
    hp.save(model, "m.safetensors")
    rewrite("m.safetensors", header("m.safetensors") | {"framing": 3})
    with pytest.raises(hp.InputError, match="damaged"):
        hp.load("m.safetensors")
