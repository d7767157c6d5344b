import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captum import attr
from helpers import scaled, tiny_cnn
from torch import nn

import heatproof as hp
from heatproof.explainers.base import with_sharper_gradient
from heatproof.explainers.masking import superpixels
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.maps import mse, pcc
from heatproof.speedups.copies import frozen_copy


def few_samples(name):
    return {"samples": 12} if "samples" in EXPLAINERS[name].options else {}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPLAINERS)
def test_maps_are_scaled_and_do_not_depend_on_the_batch(model, images, name):
    images = images[..., :24]
    maps = hp.explain(model, images, name, **few_samples(name))
    assert maps.shape == (6, 28, 24)
    assert not maps.requires_grad
    assert (maps.min(), maps.max()) == (0, 1)
    for size in (1, 3):
        parts = torch.cat([hp.explain(model, part, name, **few_samples(name)) for part in images.split(size)])
        assert mse(parts, maps).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "peer"), [("gradcam", "GradCAM"), ("gradcam++", "GradCAMPlusPlus"), ("hirescam", "HiResCAM")]
)
def test_cams_equal_grad_cams(model, images, name, peer):
    import pytorch_grad_cam

    flat_head = nn.Sequential(*tiny_cnn()[:5], nn.Flatten(), nn.Linear(8 * 14 * 14, 3)).eval()
    for net, layer in ((model, model.module.features), (flat_head, flat_head[4])):
        with getattr(pytorch_grad_cam, peer)(net, [layer]) as cam:
            expected = scaled(cam(images, None))
        assert torch.allclose(hp.explain(net, images, name), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "peer", "options"),
    [
        ("gradient", attr.Saliency, {}),
        ("gradient-x-input", attr.InputXGradient, {}),
        ("integrated-gradients", attr.IntegratedGradients, {"n_steps": 16}),
    ],
)
def test_gradient_maps_equal_captums(name, peer, options):
    net, images = tiny_cnn(channels=3), torch.rand(4, 3, 12, 12).requires_grad_()
    expected = peer(net).attribute(images, target=net(images).argmax(1), **options)
    assert torch.allclose(hp.explain(net, images, name), scaled(expected.abs().sum(1)), atol=1e-4)


@pytest.mark.slow
def test_smoothgrad_correlates_with_captums(model, images):
    tunnel = attr.NoiseTunnel(attr.Saliency(model))
    expected = tunnel.attribute(images, nt_samples=128, stdevs=0.1, target=model(images).argmax(1))
    assert pcc(hp.explain(model, images, "smoothgrad", samples=128), expected[:, 0]).min() > 0.95


@pytest.mark.slow
def test_lime_correlates_with_limes(model, images):
    from lime.lime_image import LimeImageExplainer

    def scores(pictures):
        return model(torch.from_numpy(pictures[..., :1]).permute(0, 3, 1, 2).float()).softmax(1).detach().numpy()

    for image in images[[0, 4]]:
        segments = superpixels(image).numpy()
        found = LimeImageExplainer(random_state=0).explain_instance(
            image[0].numpy(), scores, top_labels=1, batch_size=250, segmentation_fn=lambda _, s=segments: s
        )
        weights = dict(found.local_exp[found.top_labels[0]])
        expected = torch.from_numpy(np.vectorize(weights.get)(segments)).relu().float()
        assert pcc(hp.explain(model, image[None], "lime")[0], expected) > 0.9


@pytest.mark.parametrize("name", ["mask", "rise", "lime"])
def test_a_planted_patch_is_recovered(name):
    class SeesOnePatch(nn.Module):
        def forward(self, x):
            return 12 * x[:, 0, 4:12, 18:26].diff(dim=2).abs().mean((1, 2)) - 6

    images = torch.full((1, 1, 32, 32), 0.5)
    images[..., 4:12, 18:26] = torch.arange(8) % 2 * 0.7 + 0.15
    maps = hp.explain(SeesOnePatch(), images, name, classes=1)
    assert maps[:, 4:12, 18:26].mean() > 3 * maps.mean()


@pytest.mark.parametrize("closed_form", [False, True])
def test_the_maps_input_gradient_matches_finite_differences(model, images, closed_form):
    model = (frozen_copy(model, images, "maps") if closed_form else model).double()
    images = images[:2].double() + 0.01 * torch.rand(2, 1, 28, 28)
    weights, direction = torch.rand(2, 28, 28), torch.randn_like(images)

    def summary(x):
        return (EXPLAINERS["gradcam"](model, x, differentiable=True).maps * weights).sum()

    (gradient,) = torch.autograd.grad(summary(images.requires_grad_()), images)
    difference = (summary(images + 1e-8 * direction) - summary(images - 1e-8 * direction)) / 2e-8
    assert (gradient * direction).sum().item() == pytest.approx(difference.item(), rel=1e-4)


def own_saliency(model, images, classes):
    score = model(images).gather(1, classes[:, None]).sum()
    return torch.autograd.grad(score, images, create_graph=True)[0].abs()


def own_numpy_map(model, images, classes):
    return F.avg_pool2d(own_saliency(model, images, classes).abs(), 4)[:, 0].detach().numpy()


@pytest.mark.slow
def test_a_users_explainer_works_wherever_a_built_in_does(model, images, labels, example):
    assert torch.allclose(hp.explain(model, images, own_saliency), hp.explain(model, images, "gradient"), atol=1e-6)
    for function, by_transfer in ((own_saliency, False), (own_numpy_map, True)):
        found = hp.audit(model, images, labels, "pp-untargeted", explainer=function, steps=4).to_dict()
        assert found["settings"]["transfer"] == by_transfer
        assert found["goals"]["pp-untargeted"]["vulnerability"] > found["controls"]["noise"]["vulnerability"]
    assert hp.harden(model, images, labels, explainer=own_saliency, epochs=1).fingerprint() != model.fingerprint()
    leak = hp.leak(model, example[0][:40], explainer=own_numpy_map, epochs=1, seeds=1, serve=[], budgets=[])
    assert leak.to_dict()["settings"]["explainer"] == "own_numpy_map"


def test_explain_writes_arrays_and_overlays(cli, model, images, tmp_path):
    np.savez("d.npz", images=images.numpy())
    assert cli("explain", "--model", "example", "--data", "d.npz", "--target-class", "Bag", "--out", "e")[0] == 0
    assert np.allclose(np.load("e/maps.npy"), hp.explain(model, images, classes=8))
    assert len(list(tmp_path.glob("e/overlays/*.png"))) == 6


def test_a_sharper_gradient_changes_no_value_and_favours_fine_detail():
    attributions = torch.randn(1, 8, 8, requires_grad=True)
    sharper = with_sharper_gradient(attributions, (32, 32))
    checks = (-1.0) ** (torch.arange(8)[:, None] + torch.arange(8))
    fine, flat = (
        torch.autograd.grad((sharper * each).sum(), attributions, retain_graph=True)[0] for each in (checks, 1)
    )
    assert torch.equal(sharper, attributions)
    assert torch.allclose(flat, torch.ones_like(flat), atol=1e-4)
    assert (fine * checks).mean() > 3
