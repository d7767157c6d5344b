"""A service's maps keep their sign, channels and scale, and the thief uses them."""

from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import heatproof as hp
from heatproof.explainers.gradients import input_gradient
from heatproof.extraction.adversary import TransferSet, as_heat
from heatproof.extraction.experiment import set_up
from heatproof.extraction.joint import joint
from heatproof.extraction.linear import linear
from heatproof.extraction.trainer import Trainer
from heatproof.metrics.maps import pcc
from heatproof.serving import protect
from heatproof.settings.leak import LeakSettings
from heatproof.systems.answers import PROBES, Store
from heatproof.systems.service import Service


def trainer(classes, epochs=None):
    return Trainer(classes, torch.device("cpu"), 0, epochs, 1, "")


def signed_service(images):
    return (images.mean((1, 2, 3)) > 0.5).long(), 1e-9 * (images - 0.5)


def test_sign_channels_and_scale_reach_the_adversary():
    experiment = set_up(signed_service, torch.rand(20, 3, 6, 6), None, LeakSettings(), None)
    bought = experiment.adversary(4, None).buy(torch.arange(4))
    assert torch.allclose(1e9 * bought.attributions, bought.images - 0.5, atol=1e-3)
    assert bought.maps.min() == 0
    treated = experiment.adversary(4, "quantised:2").buy(torch.arange(4))
    assert (treated.attributions.shape, treated.attributions.unique().tolist()) == ((4, 3, 6, 6), [-1, 0, 1])


def test_a_signed_map_loses_nothing_that_a_heat_map_can_hold():
    ramp, rough = torch.linspace(-1, -0.5, 16).expand(1, 16, 16), torch.randn(1, 16, 16)
    assert pcc(as_heat(ramp), ramp) > 0.999 < pcc(as_heat(rough), rough.abs())
    assert torch.equal(as_heat(ramp + 1.2), ramp + 1.2)


def test_stored_maps_that_lost_their_sign_are_bought_again():
    def paid(whole):
        with closing(Store(Path("answers.sqlite"))) as store:
            service = Service(signed_service, store, whole=whole)
            service.answer(images)
        return service.paid

    images = torch.rand(30, 1, 6, 6)
    assert paid(False) <= paid(True) > 2 * PROBES >= paid(True)


def test_protect_keeps_the_sign_and_channels_and_hides_the_scale():
    maps = torch.randn(3, 3, 12, 12)
    strongest = protect(maps, "top:0.25")
    assert strongest.abs().sum((2, 3)).unique().tolist() == [36]
    assert (strongest * maps >= 0).all()
    for setting in ("coarse:4", "quantised:3", "top:0.25", "noise:0.3"):
        served = protect(maps, setting)
        assert -1 <= served.min() < 0 < served.max() <= 1
        assert torch.equal(served[:1], protect(64 * maps[:1], setting))
    assert protect(maps[:, 0].abs(), "noise:0.8").min() == 0


@pytest.mark.slow
def test_a_linear_victim_is_copied_from_200_queries_and_that_is_a_leak(example):
    images, weights = example[0], torch.randn(10, 28 * 28)
    weights -= weights @ (mean := F.normalize(images.mean(0).flatten(), dim=0))[:, None] * mean  # so classes vary

    def service(images):
        labels = (images.flatten(1) @ weights.T).argmax(1)
        return labels, weights[labels].view(-1, 28, 28)

    found = hp.leak(service, images[:200], 200, evaluation=images[200:700], epochs=1, seeds=2, serve=[], budgets=[])
    joint = found.to_dict()["methods"]["joint"]
    assert (joint["copy_name"], found.results.verdict.level) == ("linear", "leak")
    assert joint["agreement"] >= 0.99 > 0.8 > joint["no_map_agreement"]


@pytest.mark.parametrize(("scores", "scaled", "least"), [(True, False, 0.99), (True, True, 0.99), (False, False, 0.95)])
@pytest.mark.slow
def test_the_answers_give_what_a_linear_victims_gradient_does_not(scores, scaled, least):
    images, victim = torch.rand(1200, 3, 8, 8), nn.Linear(192, 4).requires_grad_(False)
    logits = victim(images.flatten(1) - 0.5)
    labels, gradients = logits.argmax(1), F.normalize(victim.weight, torch.inf) if scaled else victim.weight
    bought = TransferSet(images, labels, logits.softmax(1) if scores else None, None, gradients[labels].view_as(images))
    copy = linear(images[200:], bought.each(lambda part: part[:200]), trainer(4))
    assert (copy.predictions == labels[200:]).float().mean() >= least


@pytest.mark.slow
def test_the_copy_from_nothing_learns_a_signed_gradient():
    images = torch.rand(96, 1, 12, 12)
    labels = torch.arange(96) % 2
    served = (images - 0.5) * (2 * labels - 1).view(-1, 1, 1, 1)  # one logit rises with contrast, and the other falls
    transfer = TransferSet(images, labels, None, served[:, 0].abs(), served)

    def likeness(transfer):
        slope = input_gradient(joint(transfer, trainer(2, epochs=15)), images, transfer.labels, False)[1]
        return pcc(slope[:, 0], served[:, 0]).mean()

    assert likeness(transfer) > likeness(transfer.with_maps(transfer.maps)) + 0.1


@pytest.mark.slow
def test_a_local_explainers_signed_maps_stay_signed(model, example):
    def slope(model, images, classes):
        return input_gradient(model, images, classes, False)[1]

    found = hp.leak(
        model, example[0][:30], methods="milli,joint", explainer=slope, epochs=1, seeds=1, serve=["top:0.2"]
    )
    assert found.pictures["victim.maps"].min() < 0
    assert found.results.copies.keys() == {"from nothing", "linear"}
