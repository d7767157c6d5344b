import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import heatproof as hp
from heatproof.metrics.maps import pcc
from heatproof.speedups.copies import following_copy, frozen_copy
from heatproof.speedups.kernels import FrozenKernels
from heatproof.speedups.stems import Stem
from heatproof.speedups.winograd import Convolution

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
needs_winograd = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="Winograd's convolution is for x86"
)


def derivatives(output, x):
    (first,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return output, first, torch.autograd.grad(first.square().sum(), x)[0]


def assert_same_with_two_derivatives(net, x, kernel):
    """`kernel` must take the first layer, which an in-place activation follows."""
    with FrozenKernels("search"):
        assert type(net[0](x).grad_fn).__name__ == f"{kernel.__name__}Backward"
        output = net(x)
    for found, expected in zip(derivatives(output, x), derivatives(net(x), x)):
        assert found.shape == expected.shape and (found - expected).norm() < 1e-4 * expected.norm()


def before_a_curve(convolution):
    return nn.Sequential(convolution, nn.ELU(inplace=True), nn.Softplus())


def wide_network(stride=1):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 128, 3, stride, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, padding=1), nn.ReLU(inplace=True)]
    head = [nn.MaxPool2d(2), nn.Conv2d(128, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)]
    return hp.Classifier(nn.Sequential(*layers, *head))


@pytest.mark.parametrize("shape", [(256,), (3, 256), (2, 5, 256)])
@pytest.mark.parametrize("bias", [True, False])
def test_products_keep_their_values_and_two_derivatives(shape, bias):
    net = nn.Sequential(nn.Linear(256, 256, bias), nn.ReLU(inplace=True), nn.Linear(256, 256), nn.Tanh())
    x = torch.randn(shape, requires_grad=True)
    with FrozenKernels("search"):
        output = net(x)
    torch.testing.assert_close(derivatives(output, x), derivatives(net(x), x), atol=1e-4, rtol=1e-4)


@needs_winograd
@pytest.mark.parametrize("shape", [(8, 128, 7, 7), (2, 128, 16, 16), (3, 128, 14, 23), (1, 128, 4, 130)])
@pytest.mark.parametrize("bias", [True, False])
def test_wide_convolutions_keep_their_values_and_two_derivatives(shape, bias):
    net = before_a_curve(nn.Conv2d(128, 160, 3, padding=1, bias=bias))
    assert_same_with_two_derivatives(net, torch.randn(shape, requires_grad=True), Convolution)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"padding": "same"}, {"padding_mode": "reflect"}, {"dilation": 2}, {"groups": 2}],
)
def test_other_wide_convolutions_are_left_alone(options):
    convolution = nn.Conv2d(256, 256, 3, **{"padding": 1} | options)
    x = torch.randn(2, 256, 16, 16, requires_grad=True)
    with FrozenKernels("search"):
        found = convolution(x)
    assert torch.equal(found, convolution(x))


@needs_winograd
@torch.no_grad()
def test_packed_filters_follow_the_weights_and_the_batch():
    convolution = nn.Conv2d(128, 128, 3, padding=1)
    for count, factor in [(2, 1), (2, -2), (5, 1)]:
        convolution.weight.mul_(factor)
        x = torch.randn(count, 128, 16, 16)
        with FrozenKernels("pooled maps"):
            found = convolution(x)
        assert 0 < (found - convolution(x)).norm() < 1e-5 * found.norm()


@needs_winograd
@pytest.mark.parametrize("method", ["gradcam", "gradcam++", "hirescam", "gradient"])
def test_a_large_job_on_a_wide_network_gives_its_own_maps_where_images_are_flat(method):
    model, images = wide_network(stride=4), torch.rand(500, 3, 32, 32)
    model.layer = "3"  # max-pooling follows it
    images[2:, :, 8:] = 0.3
    assert "faster kernels" in frozen_copy(model, images, "pooled maps").speedups
    own = hp.explain(model, images[:4], method, tuned=False)
    assert torch.allclose(hp.explain(model, images, method)[:4], own, atol=1e-3)


@needs_winograd
def test_a_head_may_view_the_output_of_a_layer_that_the_probe_is_too_small_for():
    class Viewing(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    layers = nn.Conv2d(3, 128, 8, 8), nn.Conv2d(128, 128, 3, padding=1), nn.ReLU(), Viewing(), nn.Linear(2048, 4)
    model, images = hp.Classifier(nn.Sequential(*layers)), torch.rand(32, 3, 32, 32)
    fast = frozen_copy(model, images, "pooled maps")
    assert fast.speedups == ["faster kernels"] and torch.allclose(fast(images), model(images), atol=1e-5)


@needs_winograd
def test_lime_on_a_wide_network_gives_nearly_its_own_maps():
    model, images = wide_network(), hp.example_data()[0][:1].repeat(1, 3, 1, 1)
    model.module[-1].weight.data *= 30
    quick, own = (hp.explain(model, images, "lime", samples=700, tuned=tuned) for tuned in (True, False))
    assert pcc(quick, own) > 0.98


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(7, 2, 3), (3, 2, 1), (3, 2, 0), (16, 16, 0), (11, 4, 2), (1, 2, 0), ((3, 5), 2, (0, 2))],
)
@pytest.mark.parametrize("shape", [(2, 3, 32, 32), (2, 1, 37, 50)])
def test_stems_keep_their_values_and_two_derivatives(shape, kernel, stride, padding):
    net = before_a_curve(nn.Conv2d(shape[1], 8, kernel, stride, padding))
    assert_same_with_two_derivatives(net, torch.randn(shape, requires_grad=True), Stem)


def test_looking_for_faster_kernels_does_not_advance_a_spectral_norm():
    layers = nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    module = nn.Sequential(*layers).train()
    for layer in layers[::4]:
        nn.utils.parametrizations.spectral_norm(layer)
        layer.parametrizations.weight.original.data.normal_()  # so that the next iteration would show
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    hp.explain(module, torch.rand(500, 3, 32, 32))
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


def test_a_weight_computed_from_the_image_keeps_its_gradient():
    x = torch.randn(256, 256, requires_grad=True)
    with FrozenKernels("search"):
        output = F.linear(x, x.sin())
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (output, F.linear(x, x.sin()))))


@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(6).bool()}])
def test_attention_keeps_its_options(options):
    parts = torch.randn(3, 2, 2, 6, 16).bfloat16().unbind()
    with FrozenKernels("search"):
        found = F.scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*parts, **options), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("method", ["gradcam", "gradient"])
def test_a_large_job_on_a_transformer_gives_the_maps_of_a_small_one(method):
    model = hp.Classifier(timm.models.VisionTransformer(176, 44, 3, 5, embed_dim=192, depth=2, num_heads=3))
    images = torch.rand(17, 3, 176, 176)
    assert "faster kernels" in frozen_copy(model, images, "maps").speedups
    assert torch.allclose(hp.explain(model, images, method)[:2], hp.explain(model, images[:2], method), atol=1e-3)


def test_a_copy_that_follows_training_leaves_the_original_alone(model, images):
    before, trained = model.fingerprint(), model.clone()
    for weight in trained.parameters():
        weight.data *= 1.1
    follower = following_copy(model, images)
    follower.follow(trained)
    assert model.fingerprint() == before
    assert (follower(images) - trained(images)).norm() < 0.1 * trained(images).norm()
