import pytest
import torch
from helpers import tiny_cnn
from torch import nn

import heatproof as hp
from heatproof.explainers import api
from heatproof.explainers.table import EXPLAINERS
from heatproof.speedups import copies
from heatproof.speedups.copies import following_copy, frozen_copy, trainable_copy


class Skewed(torch.autograd.Function):
    """The identity, but for a factor on its derivative of one order."""

    @staticmethod
    def forward(ctx, x, order, factor):
        ctx.order, ctx.factor = order, factor
        return x * (factor if order == 0 else 1)

    @staticmethod
    def backward(ctx, gradient):
        return Skewed.apply(gradient, ctx.order - 1, ctx.factor), None, None


class FaultyKernel(nn.Module):
    def __init__(self, order, is_hit=lambda x: not x.is_contiguous()):
        super().__init__()
        self.order, self.is_hit = order, is_hit

    def forward(self, x):
        return Skewed.apply(x, self.order, -1 if self.is_hit(x) else 1)


def with_fault(fault):
    net = tiny_cnn(channels=3)
    return hp.Classifier(nn.Sequential(*net[:3], fault, *net[3:]).eval())


@pytest.fixture
def colour():
    return torch.rand(2, 3, 12, 12)


@pytest.fixture
def fast_bfloat16(monkeypatch):
    monkeypatch.setattr(copies, "has_fast_bfloat16", lambda device: True)


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [0, 1, 2])
@pytest.mark.parametrize("used", [0, 1, 2])
def test_a_speed_up_is_dropped_if_it_spoils_a_derivative_that_is_used(colour, faulty, used):
    speedups = frozen_copy(with_fault(FaultyKernel(faulty)), colour, "maps", used).speedups
    assert speedups == ["BatchNorm folded", "closed-form map"] + ["channels-last"] * (faulty > used)


def test_every_derivative_is_checked_by_default(colour):
    model = with_fault(FaultyKernel(2))
    for copy in (frozen_copy(model, colour), trainable_copy(model, colour, True), following_copy(model, colour)):
        assert "channels-last" not in copy.speedups


def test_a_fault_that_only_the_maps_gradient_meets_is_found(colour):
    head = nn.Flatten(), nn.Linear(6 * 100, 8), nn.Tanh(), nn.Linear(8, 3)
    model = hp.Classifier(nn.Sequential(nn.Conv2d(3, 6, 3), FaultyKernel(2), *head), layer="0")
    assert "channels-last" in frozen_copy(model, colour, "maps", 0).speedups
    assert "channels-last" not in frozen_copy(model, colour, "maps", 1).speedups


def test_bfloat16_is_dropped_if_it_spoils_the_gradient(colour, fast_bfloat16):
    assert "bfloat16" in frozen_copy(with_fault(nn.Identity()), colour).speedups
    fast = frozen_copy(with_fault(FaultyKernel(1, lambda x: x.dtype == torch.bfloat16)), colour)
    assert fast.speedups == ["BatchNorm folded", "closed-form map", "channels-last"]


def test_a_model_without_a_second_derivative_is_still_sped_up(colour):
    class Once(nn.Module):
        def forward(self, x):
            return x + 0.1 * torch.cdist(x, torch.eye(12), p=1)

    assert "BatchNorm folded" in frozen_copy(with_fault(Once()), colour).speedups


def test_a_trainable_copy_has_the_originals_state_and_can_learn(model, images):
    learner = trainable_copy(model, images, closed_form=True)
    assert learner.state_dict().keys() == model.state_dict().keys()
    before = learner.fingerprint()
    learner(images)
    assert learner.fingerprint() == before
    with learner.learning():
        learner(images)
    assert learner.fingerprint() != before


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rise", "lime"])
def test_a_large_job_gives_the_sampled_maps_of_a_small_one(model, images, method, fast_bfloat16, monkeypatch):
    made = []
    monkeypatch.setattr(api, "frozen_copy", lambda *given: made.append(frozen_copy(*given)) or made[-1])
    monkeypatch.setattr(api, "FEWEST_PIXELS", 2 * 60 * 28**2)
    small = hp.explain(model, images[:1], method, samples=60)
    assert not made
    large = hp.explain(model, images[:3], method, samples=60)
    assert made[0].speedups and torch.allclose(large[:1], small, atol=1e-4)


def test_making_a_copy_does_not_advance_a_spectral_norm():
    layers = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    module = nn.Sequential(*layers).train()
    for layer in layers[::4]:
        nn.utils.parametrizations.spectral_norm(layer)
        layer.parametrizations.weight.original.data.normal_()  # so that the next iteration would show
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    frozen_copy(hp.Classifier(module), torch.rand(2, 3, 32, 32))
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_a_copy_that_follows_training_leaves_the_original_alone(model, images):
    before, trained = model.fingerprint(), model.clone()
    for weight in trained.parameters():
        weight.data *= 1.1
    follower = following_copy(model, images)
    follower.follow(trained)
    assert model.fingerprint() == before
    assert (follower(images) - trained(images)).norm() < 0.1 * trained(images).norm()


def test_centring_before_or_after_copying_gives_the_centred_maps(model, images):
    expected = EXPLAINERS["gradcam"](model.centred(), images)
    for fast in (frozen_copy(model.centred(), images, "maps"), frozen_copy(model, images, "maps").centred()):
        found = EXPLAINERS["gradcam"](fast, images)
        assert fast.head is not None
        torch.testing.assert_close((found.logits, found.maps), (expected.logits, expected.maps), atol=1e-4, rtol=0)
