"""Models whose figures cannot be trusted fail a check."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Wrapped, failed_checks
from weak import blur

import heatproof as hp

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z.softmax(1),
        lambda z: F.log_softmax(z, 1),
        lambda z: z.exp() / z.exp().sum(1, True),
        lambda z: z * 1000,
    ],
    ids=["softmax", "log-softmax", "by-hand", "times-1000"],
)
def test_squashed_or_scaled_outputs_look_no_more_robust(images, labels, after):
    goals = ["po", "pp-untargeted"]
    plain, odd = (hp.audit(net, images, labels, goals, steps=12).to_dict() for net in (Wrapped(), Wrapped(after=after)))
    assert odd["goals"]["po"]["robust_accuracy"] <= plain["goals"]["po"]["robust_accuracy"]
    assert odd["goals"]["pp-untargeted"]["vulnerability"] > 0.8 * plain["goals"]["pp-untargeted"]["vulnerability"]


class ZeroBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * 0)


class RandomBackward(ZeroBackward):
    backward = staticmethod(lambda ctx, gradient: torch.randn_like(gradient))


@pytest.mark.parametrize(
    ("before", "check"),
    [
        (lambda x: (x * 255).round() / 255, "gradients"),
        (ZeroBackward.apply, "gradients"),
        (RandomBackward.apply, "gradients"),
        (lambda x: x.detach(), "gradients"),
        (lambda x: (smooth := blur(x)) + (x - smooth).detach(), "gradients"),
        (lambda x: x - x.mean() + 0.3, "determinism"),
        (lambda x: x + 0.02 * torch.randn_like(x), "determinism"),
    ],
)
def test_masked_gradients_and_randomness_fail_a_check(example, before, check):
    found = hp.audit(Wrapped(before), example[0][:16], example[1][:16], ["po", "eo-untargeted"], steps=2).to_dict()
    assert check in failed_checks(found)
    assert not found["verdict"]["answers"]["stable"]["holds"]


def test_accuracy_near_chance_names_both_likely_causes(model, example):
    found = hp.audit(model, example[0][:16], (example[1][:16] + 1) % 10, "po", steps=1).to_dict()
    assert "normalisation" in failed_checks(found)["accuracy"]
    assert "class order" in failed_checks(found)["accuracy"]
    assert found["verdict"]["level"] == "inconclusive"


@pytest.mark.parametrize("labels", [[0] * 9 + [1], [0] * 10, None])
def test_a_model_that_always_names_the_commonest_class_fails(example, labels):
    constant = Wrapped(after=lambda z: z[:, :2] / 1000 + torch.tensor([9.0, -9.0]))
    found = hp.audit(constant, example[0][:10], labels, "po", steps=2).to_dict()
    assert "commonest class" in failed_checks(found)["accuracy"]


def test_a_working_model_passes_on_images_of_one_class(model, example):
    coats = example[0][example[1] == 4][:6]
    assert not failed_checks(hp.audit(model, coats, [4] * 6, "po").to_dict())


def test_repeated_images_do_not_narrow_an_interval_unnoticed(model, images):
    assert "repeats" in failed_checks(hp.audit(model, images.repeat(4, 1, 1, 1), goals="po", steps=1).to_dict())


def test_a_forgotten_normalisation_fails_a_check_and_one_inside_the_module_does_not(model, images):
    faint = Wrapped(lambda x: model.mean + 0.22 * (x - model.mean))
    forgotten, inside = (hp.audit(net, images, goals="po", steps=1).to_dict() for net in (faint, Wrapped()))
    assert "normalisation" in failed_checks(forgotten)
    assert "normalisation" in {check["name"] for check in inside["checks"]} - failed_checks(inside).keys()
