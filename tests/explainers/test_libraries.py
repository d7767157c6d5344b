"""Other libraries' objects are used as they are, and signed maps keep their sign."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import weak
from captum import attr
from helpers import failed_checks, results, scaled

import heatproof as hp
from heatproof.metrics.maps import mse

pytestmark = pytest.mark.slow


def signed(attributions):
    maps = F.interpolate(attributions.detach().sum(1, keepdim=True), 28, mode="bilinear")[:, 0]
    return maps / maps.abs().amax((1, 2), keepdim=True)


def grad_cam(net, layer):
    from pytorch_grad_cam import GradCAM

    return GradCAM(net, [layer])


def torch_cam(net, layer):
    from torchcam.methods import GradCAM

    return GradCAM(net, layer)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("build", [grad_cam, torch_cam])
def test_a_cam_object_gives_the_built_in_maps_and_is_attacked_as_strongly(model, images, build, bare):
    expected = hp.attack(model, images, goal="pp-untargeted", steps=8)
    cam = build(model.module if bare else model, model.module.features)
    assert torch.allclose(hp.explain(model, images, cam), expected.clean_maps, atol=1e-4)
    found = hp.audit(model, images, goals="pp-untargeted", explainer=cam, steps=8).results
    assert "built-in gradcam" in found.settings.search
    assert not {"gradients", "determinism"} & {check.name for check in found.failed_checks}
    assert found.worst_case["vulnerability"] == pytest.approx(
        mse(expected.maps, expected.clean_maps).mean().item(), rel=0.05
    )
    assert all(weight.grad is None for weight in model.parameters())


def test_the_twin_explains_the_objects_own_layer(model, images):
    found = hp.audit(model, images, goals="po", explainer=grad_cam(model, model.module.features[3]), steps=1).to_dict()
    assert found["settings"]["layer"] == "features.3"
    assert model.layer is None or model.layer == hp.load().layer


@pytest.mark.parametrize("bare", [False, True])
def test_captums_objects_give_their_own_signed_output(model, images, bare):
    net, inputs = (model.module, (images - model.mean) / model.std) if bare else (model, images)
    for method in (attr.IntegratedGradients(net), attr.LayerGradCam(net, model.module.features)):
        expected = signed(method.attribute(inputs, target=model(images).argmax(1)))
        assert expected.min() < -0.1
        assert torch.allclose(hp.explain(model, images, method), expected, atol=1e-4)


def test_an_object_may_come_with_its_arguments(model, images):
    method = partial(attr.Occlusion(model).attribute, sliding_window_shapes=(1, 8, 8), strides=(1, 4, 4))
    expected = signed(method(images, target=model(images).argmax(1)))
    assert torch.allclose(hp.explain(model, images, method), expected, atol=1e-4)


def test_zennits_attributor_is_called_as_it_is(model, images):
    from zennit.attribution import Gradient
    from zennit.composites import EpsilonPlus

    attributor = Gradient(model.module, EpsilonPlus())
    expected = attributor((images - model.mean) / model.std, torch.eye(10)[model(images).argmax(1)])[1]
    assert mse(hp.explain(model, images, attributor), signed(expected)).max() < 1e-3


def test_an_object_without_a_twin_is_differentiated_and_its_sign_is_attacked(model, images):
    found = hp.audit(model, images[:3], goals="pp-untargeted", explainer=attr.InputXGradient(model), steps=12).to_dict()
    assert (found["settings"]["search"], found["settings"]["transfer"]) == (
        "through the explainer's own gradient",
        False,
    )
    assert "gradients" not in failed_checks(found)
    assert found["goals"]["pp-untargeted"]["vulnerability_pcc"] < 0 < found["controls"]["noise"]["vulnerability_pcc"]


def test_an_object_built_on_other_weights_is_refused(model, images):
    other = hp.load()
    other.module.linear.weight.data *= 0.9
    with pytest.raises(hp.InputError, match="other outputs"):
        hp.explain(model, images, attr.Saliency(other))


def test_an_object_in_a_file_opens_a_gate_on_a_robust_model(cli, example):
    rows = torch.isin(example[1], torch.tensor([1, 8, 9])).nonzero()[:24, 0]
    np.savez("d.npz", images=example[0][rows], labels=example[1][rows])
    Path("mine.py").write_text(
        "import heatproof, pytorch_grad_cam\n"
        "net = heatproof.load().module\n"
        "cam = pytorch_grad_cam.GradCAM(net, [net.features])\n"
    )
    arguments = "--model", "example", "--data", "d.npz", "--explainer", "mine.py:cam", "--eps", "1/255", "--out", "a"
    status, printed = cli("audit", *arguments, "--goals", "pp-untargeted", "--fail-if", "pp-untargeted.moved_rate>0.2")
    assert status == 0, printed
    assert results("a")["clean"]["randomised_pcc"] < 0.5


def test_a_function_with_negative_values_is_signed_and_differs_from_its_negation(model, images):
    maps = hp.explain(model, images, weak.own_cam)
    assert torch.allclose(maps, signed(weak.own_cam(model, images, model(images).argmax(1))[:, None]), atol=1e-5)
    assert torch.allclose(hp.explain(model, images, lambda *given: -weak.own_cam(*given)), -maps)
    positive = hp.explain(model, images, lambda *given: weak.own_cam(*given).relu())
    assert torch.allclose(positive, scaled(hp.explain(model, images)), atol=1e-5)


def test_a_signed_map_is_drawn_on_a_diverging_scale(model, images):
    from heatproof.report.pictures import coloured

    record = hp.audit(model, images, goals="pp-untargeted", explainer=weak.own_cam, steps=4)
    blue, white, red = coloured(np.array([[[-128], [0], [127]]], np.int8))[0].astype(int)
    assert record.pictures["clean.maps"].dtype == np.int8
    assert blue[2] > blue[0] and red[0] > red[2] and white.min() > 240
    assert "blue against it" in hp.write_run(record, "a").read_text()
