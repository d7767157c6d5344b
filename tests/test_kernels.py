import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import heatproof as hp
from heatproof.models.fast import following_copy, frozen_copy
from heatproof.models.kernels import FrozenKernels

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.mark.parametrize("shape", [(256,), (3, 256), (2, 5, 256)])
@pytest.mark.parametrize("bias", [True, False])
def test_products_keep_their_values_and_two_derivatives(shape, bias):
    net = nn.Sequential(nn.Linear(256, 256, bias), nn.ReLU(inplace=True), nn.Linear(256, 256), nn.Tanh())
    x = torch.randn(shape, requires_grad=True)

    def derivatives(output):
        (first,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(first.square().sum(), x)[0]

    with FrozenKernels():
        output = net(x)
    torch.testing.assert_close(derivatives(output), derivatives(net(x)), atol=1e-4, rtol=1e-4)


def test_a_weight_computed_from_the_image_keeps_its_gradient():
    x = torch.randn(256, 256, requires_grad=True)
    with FrozenKernels():
        output = F.linear(x, x.sin())
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (output, F.linear(x, x.sin()))))


@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(6).bool()}])
def test_attention_keeps_its_options(options):
    parts = torch.randn(3, 2, 2, 6, 16).bfloat16().unbind()
    with FrozenKernels():
        found = F.scaled_dot_product_attention(*parts, **options)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(*parts, **options), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("method", ["gradcam", "gradient"])
def test_a_large_job_on_a_transformer_gives_the_maps_of_a_small_one(method):
    model = hp.Classifier(timm.models.VisionTransformer(176, 44, 3, 5, embed_dim=192, depth=2, num_heads=3))
    images = torch.rand(17, 3, 176, 176)
    assert "oneDNN products" in frozen_copy(model, images, exact=True).speedups
    assert torch.allclose(hp.explain(model, images, method)[:2], hp.explain(model, images[:2], method), atol=1e-3)


def test_a_copy_that_follows_training_leaves_the_original_alone(model, images):
    before, trained = model.fingerprint(), model.clone()
    for weight in trained.parameters():
        weight.data *= 1.1
    follower = following_copy(model, images)
    follower.follow(trained)
    assert model.fingerprint() == before
    assert (follower(images) - trained(images)).norm() < 0.1 * trained(images).norm()
