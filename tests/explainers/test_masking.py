"""Occlusion and Kernel SHAP against their references, and the direct attack on all four masking explainers."""

import math

import pytest
import torch
from captum import attr
from helpers import scaled

import heatproof as hp
from heatproof.attacks.targets import make_target
from heatproof.explainers import masking
from heatproof.explainers.table import get_explainer
from heatproof.metrics.maps import mse, pcc

pytestmark = pytest.mark.slow


def test_occlusion_equals_captums(model, images):
    peer = attr.Occlusion(lambda x: model(x).softmax(1))
    expected = peer.attribute(images, (1, 8, 8), (1, 4, 4), target=model(images).argmax(1))
    assert torch.allclose(hp.explain(model, images, "occlusion"), scaled(expected[:, 0].relu()), atol=1e-3)


def test_kernel_shap_gives_the_shapley_values(model, images, monkeypatch):
    segments = torch.arange(9).view(3, 3).repeat_interleave(10, 0).repeat_interleave(10, 1)[:28, :28]
    monkeypatch.setattr(masking, "superpixels", lambda _: segments)
    image, label = images[4:5], model(images[4:5]).argmax(1)
    fill = masking.kernel_shap(image[0], 2, 0).fill(image[0])[None]
    kept = (torch.arange(512)[:, None] >> torch.arange(9)) % 2 == 1
    worth = model(torch.where(kept[:, None, segments], image, fill)).softmax(1)[:, label].detach()
    sizes = kept.sum(1).tolist()
    weights = [
        [1 / (9 * math.comb(8, size - 1)) if has else -1 / (9 * math.comb(8, size)) for has in row]
        for size, row in zip(sizes, kept.tolist())
    ]
    exact = (torch.tensor(weights) * worth).sum(0)
    found = get_explainer("kernel-shap", samples=4000)(model, image).attributions[0, ::10, ::10].flatten()
    assert torch.allclose(found, exact, atol=0.1 * exact.abs().max())
    assert found.sum().item() == pytest.approx(exact.sum().item(), abs=1e-3)


def test_rise_equals_its_formula(model, images):
    design, label = masking.rise(images[0], 50, 7, 0), model(images[:1]).argmax(1)
    masks = design.masks(torch.arange(50))
    scores = model(images[0] * masks[:, None]).softmax(1)[:, label, None]
    assert masks.mean().item() == pytest.approx(0.5, abs=0.03)
    expected = scaled(((scores - scores.mean()) * masks).sum(0)[None])
    assert torch.allclose(hp.explain(model, images[:1], "rise", samples=50), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["rise", "lime", "occlusion", "kernel-shap"])
def test_the_direct_attack_moves_the_map_under_draws_that_it_never_saw(model, images, name):
    explainer = get_explainer(name, **({} if name == "occlusion" else {"samples": 300}))
    found = hp.attack(model, images[:3], goal="pp-targeted", explainer=explainer, target="left-half", eps=0.15, steps=6)
    left = make_target("left-half", (28, 28)).map
    assert found.prediction_as_wanted.all()
    assert pcc(found.maps, left).mean() > pcc(found.clean_maps, left).mean() + 0.25


def test_noise_that_moves_the_maps_is_said_first(model, example):
    found = hp.audit(model, example[0][:12], goals="po", explainer=get_explainer("lime", samples=20), eps=0.1, steps=1)
    assert found.results.verdict.headline.startswith("Random noise alone moves")
    assert mse(*(hp.explain(model, example[0][:2], "lime", samples=20) for _ in range(2))).max() == 0
