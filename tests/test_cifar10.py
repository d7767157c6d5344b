"""On real CIFAR-10 and the ResNet-20 checkpoints."""

import pytest
import torch
import torch.nn.functional as F
from helpers import failed_checks, scaled

import heatproof as hp
from heatproof.attacks.targets import make_target
from heatproof.data.sources import open_data
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.maps import mse
from heatproof.speedups.copies import frozen_copy
from heatproof.training.evaluate import accuracy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def resnet(real_data):
    return hp.load(
        "resnet20", real_data / "resnet20-12fca82f.th", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    )


@pytest.fixture(scope="module")
def cifar(real_data):
    return open_data(real_data / "cifar10-test.npz")


def test_clean_accuracy(resnet, cifar):
    assert accuracy(resnet, cifar, resnet.device) == pytest.approx(0.9173, abs=1e-6)


def test_maps_equal_captums_and_grad_cams(resnet, cifar):
    from captum.attr import LayerGradCam
    from pytorch_grad_cam import GradCAM

    images, layer = cifar.read(slice(64)), resnet.module.layer3
    coarse = LayerGradCam(resnet, layer).attribute(images, resnet(images).argmax(1), relu_attributions=True)
    with GradCAM(resnet, [layer]) as cam:
        peers = scaled(F.interpolate(coarse, 32, mode="bilinear")[:, 0]), scaled(cam(images, None))
    for ours in (
        hp.explain(resnet, images),
        EXPLAINERS["gradcam"](frozen_copy(resnet, images, "maps"), images).maps,
    ):
        assert all((ours - theirs).abs().max() < 1e-4 for theirs in peers)


def test_the_maps_input_gradient_matches_float64_finite_differences(resnet, cifar):
    model, images = resnet.clone().double(), cifar.read(slice(2)).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: EXPLAINERS["gradcam"](model, x, differentiable=True).maps, images, eps=1e-8, fast_mode=True
    )


def test_the_square_is_the_published_one(real_data):
    published = make_target(real_data / "target_square.png", (32, 32)).map
    assert mse(make_target("square", (32, 32)).map, published) < 0.002


def test_auto_forges_the_undefended_model(resnet, cifar):
    found = hp.audit(resnet, cifar, goals=["dual-targeted", "pp-untargeted"], limit=24).to_dict()
    assert not failed_checks(found)
    assert found["verdict"]["answers"]["tied"]["holds"]
    assert (found["worst_case"]["fooling_rate"], found["worst_case"]["robust_accuracy"]) == (1, 0)
    assert found["goals"]["dual-targeted"]["forgeability"] < 0.02
    assert found["goals"]["pp-untargeted"]["vulnerability"] > 0.33


def test_masks_are_not_blank_where_the_model_is_sure(resnet, cifar):
    assert hp.explain(resnet, cifar.read(slice(6)), "mask").amax((1, 2)).min() == 1


def test_forgotten_normalisation_fails_a_check(resnet, cifar):
    assert "accuracy" in failed_checks(hp.audit(resnet.module, cifar, goals="po", limit=128).to_dict())


def test_auto_keeps_its_strength_on_the_defended_model(real_data, resnet, cifar):
    defended = hp.load("resnet20", real_data / "resnet20-pgd-at.safetensors", mean=resnet.mean, std=resnet.std)
    found = hp.audit(defended, cifar, goals=["ep", "pp-targeted", "pp-untargeted"], limit=32).to_dict()
    assert not failed_checks(found)
    assert found["verdict"]["answers"]["tied"]["holds"]
    assert found["worst_case"]["robust_accuracy"] <= 12 / 32
    assert found["worst_case"]["disguised_rate"] >= 15 / 32
    assert found["goals"]["pp-targeted"]["forgeability"] < 0.215
    assert found["goals"]["pp-untargeted"]["vulnerability"] > 0.018
