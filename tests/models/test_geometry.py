"""A map lies where its evidence is, or the model is refused with the cause."""

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import scaled
from torch import nn

import heatproof as hp
from heatproof.explainers.table import EXPLAINERS
from heatproof.speedups.copies import frozen_copy

SPOTS = [(16, 40), (32, 16), (24, 48)]
"""Each image has a bright 8×8 patch with its corner here."""


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleDict(parts)

    def forward(self, x):
        return self.run(x, **self.parts)


def planted(channel=0):
    images = torch.full((len(SPOTS), 3, 64, 80), 0.2)
    for image, (top, left) in zip(images, SPOTS):
        image[channel, top : top + 8, left : left + 8] = 1
    return images


def spotter(channel=0, cell=4, width=2):
    """Its first channel is above zero on a bright cell."""
    conv = nn.Conv2d(3, width, cell, cell)
    nn.init.zeros_(conv.weight)
    nn.init.constant_(conv.bias, -0.5)
    conv.weight.data[0, channel] = 1 / cell**2
    return nn.Sequential(conv, nn.ReLU())


def head(weight=100.0, width=2):
    linear = nn.Linear(width, 2, bias=False)
    nn.init.zeros_(linear.weight)
    linear.weight.data[0, 0] = weight
    return linear


def detector(channel=0, cell=4, weight=100.0):
    return nn.Sequential(spotter(channel, cell), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head(weight))


def assert_on_the_patches(model):
    images, model = planted(), model if isinstance(model, hp.Classifier) else hp.Classifier(model)
    maps = hp.explain(model, images, classes=0)
    expected = torch.tensor(SPOTS) + 3.5
    weights = maps / maps.sum((1, 2), keepdim=True)
    centres = torch.stack([weights.sum(2) @ torch.arange(64.0), weights.sum(1) @ torch.arange(80.0)], 1)
    assert (centres - expected).abs().max() < 1
    assert (maps > 0.5).sum((1, 2)).max() < 3 * 64
    fast = EXPLAINERS["gradcam"](frozen_copy(model, images, "maps"), images, torch.zeros(3, dtype=torch.long))
    assert torch.allclose(fast.maps, maps, atol=1e-4)


def on_a_canvas(x):
    canvas = torch.zeros(len(x), 3, 96, 96)
    canvas[:, :, 24:88, 4:84] = x
    return canvas


BEFORE = {
    "centre crop": lambda x: x[..., 8:56, 8:72],
    "slight crop": lambda x: x[..., 2:62, 2:78],
    "corner crop": lambda x: x[..., 12:, :60],
    "resize and crop": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")[..., 16:112, 16:144],
    "pad": lambda x: F.pad(x, (16, 0, 4, 24)),
    "mirrored pad": lambda x: F.pad(x, (8, 8, 8, 8), mode="reflect"),
    "canvas": on_a_canvas,
    "flip": lambda x: x.flip(3),
    "indexed flip": lambda x: x[:, :, torch.arange(63, -1, -1)],
    "transpose": lambda x: x.mT,
    "quarter turn": lambda x: x.rot90(1, (2, 3)),
    "roll": lambda x: x.roll(24, 3),
    "unfold and fold": lambda x: F.fold(F.unfold(x, 4, stride=4), (64, 80), 4, stride=4),
    "through NumPy": lambda x: torch.from_numpy(x.detach().numpy().round(1)),
    "through Fourier": lambda x: torch.fft.irfft2(torch.fft.rfft2(x)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BEFORE)
def test_what_the_model_does_to_the_image_is_undone(name):
    assert_on_the_patches(Net(lambda x, net: net(BEFORE[name](x)), net=detector()))


def test_a_crop_is_placed_on_the_coarsest_grid_too():
    net = Net(lambda x, net: net(x[..., 16:48, 16:48]), net=detector(cell=16))
    images = torch.full((1, 3, 64, 64), 0.2)
    images[:, 0, 16:32, 32:48] = 1
    with torch.inference_mode():
        assert (model := hp.Classifier(net)).explained_layer(images).grid == (4, 4)
    assert model.layer_pass(images).activations[0, 0].nonzero().tolist() == [[1, 2]]


def windows(grid):
    return grid.unflatten(2, (4, 4)).unflatten(4, (5, 4)).permute(0, 2, 4, 3, 5, 1).flatten(0, 2).flatten(1, 2)


def with_extras(grid, at, count):
    tokens = grid.flatten(2).mT
    return torch.cat([tokens[:, :at], torch.ones(len(grid), count, grid.shape[1]), tokens[:, at:]], 1)


LAYOUTS = {
    "channels last": (lambda grid: grid.movedim(1, 3), 3),
    "column by column": (lambda grid: grid.mT.flatten(2).mT, 2),
    "channels before tokens": (lambda grid: grid.flatten(2), 1),
    "37 registers first": (lambda grid: with_extras(grid, 0, 37), 2),
    "registers last": (lambda grid: with_extras(grid, 320, 4), 2),
    "class token amid": (lambda grid: with_extras(grid, 160, 1), 2),
    "sequence first": (lambda grid: with_extras(grid, 0, 1).transpose(0, 1), 2),
    "windows": (windows, 2),
    "shifted windows": (lambda grid: windows(grid.roll((-2, -2), (2, 3))), 2),
    "windows, sequence first": (lambda grid: windows(grid).transpose(0, 1), 2),
    "cropped features": (lambda grid: grid[..., 2:, 3:-1], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_is_read_as_the_image(name):
    arrange, channel_axis = LAYOUTS[name]

    def run(x, spot, layer, linear):
        features = layer(arrange(spot(x))).movedim(channel_axis, -1)
        features = features.transpose(0, 1) if "sequence first" in name else features
        return linear(features.reshape(len(x), -1, 16).mean(1))

    net = Net(run, spot=spotter(width=16), layer=nn.ReLU(), linear=head(width=16))
    assert_on_the_patches(hp.Classifier(net, layer="parts.layer"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        lambda x, net: net(x) + net(x.flip(3)),
        lambda x, net: net(torch.cat([x, x.flip(3)])).unflatten(0, (2, -1)).mean(0),
        lambda x, net: net(torch.stack([x, x.flip(2)], 1).flatten(0, 1)).unflatten(0, (-1, 2)).mean(1),
        lambda x, net: net(x) + net(F.interpolate(x, scale_factor=0.5)),
    ],
    ids=["twice", "one batch", "side by side", "two scales"],
)
def test_views_of_one_image_are_combined(run):
    assert_on_the_patches(Net(run, net=detector()))


@pytest.mark.parametrize("explainer", ["gradcam", "hirescam"])
@pytest.mark.parametrize("cell", [4, 8])
def test_an_ensembles_members_show_by_their_share_of_the_logit(cell, explainer):
    net = Net(lambda x, a, b: a(x) + b(x), a=detector(0, 4, 100), b=detector(1, cell, 25))
    images = planted(0).maximum(planted(1).roll(1, 0))
    found = EXPLAINERS[explainer](hp.Classifier(net), images, torch.zeros(3, dtype=torch.long))
    assert torch.allclose(found.attributions.sum((1, 2)), net(images)[:, 0])
    assert found.attributions[0, 4, 10] == pytest.approx(4 * found.attributions[0, 6, 12])


@pytest.mark.parametrize("join", [torch.maximum, lambda a, b: torch.stack([a[:, 0], b[:, 0]], 1)], ids=["max", "each"])
def test_a_member_that_is_silent_on_the_first_image_or_class_still_shows(join):
    net = Net(lambda x, a, b: join(a(x), b(x)), a=detector(0), b=detector(1))
    maps = hp.explain(net, torch.cat([planted(0)[:1], planted(1)[1:]]))
    assert all(heat[top + 4, left + 4] > 0.9 for heat, (top, left) in zip(maps, SPOTS))


def test_an_ensembles_map_has_a_true_derivative():
    def member():
        return nn.Sequential(nn.Conv2d(1, 2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2), nn.Tanh())

    model = hp.Classifier(Net(lambda x, a, b: a(x) * b(x.flip(2)), a=member(), b=member()).double())
    images = torch.rand(1, 1, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: EXPLAINERS["gradcam"](model, x, None, True).attributions, images)


def pooled(grid):
    return grid.mean((2, 3))


def warped(x):
    theta = torch.eye(2, 3) * x.mean((1, 2, 3))[:, None, None] * 4
    return F.grid_sample(x, F.affine_grid(theta, x.shape, align_corners=False), align_corners=False)


REFUSED = {
    "multi-scale": (lambda x, a, b, fc: fc(pooled(early := a(x)) + pooled(b(early))), "branch"),
    "hypercolumn": (
        lambda x, a, b, fc: fc(pooled(torch.cat([early := a(x), b(early)], 1)).view(-1, 2, 2).sum(1)),
        "branch",
    ),
    "frozen member": (lambda x, a, b, fc: fc(pooled(torch.no_grad()(a)(x)) + pooled(b(x[:, :2]))), "branch"),
    "whole and part": (lambda x, a, b, fc: fc(pooled(a(x)) + pooled(a(x[..., :32, :32]))), "branches"),
    "learnt warp": (lambda x, a, b, fc: fc(pooled(a(warped(x)))), "grid_sampler"),
    "steered crop": (lambda x, a, b, fc: fc(pooled(a(x[..., int(x.max() * 16) :]))), "crops"),
    "image by image": (lambda x, a, b, fc: fc(torch.cat([pooled(a(one[None])) for one in x])), "depends on the batch"),
    "overlapping crops": (
        lambda x, a, b, fc: fc(pooled(a(torch.cat([x[..., :48, :48], x[..., 16:, 32:]]))).view(2, -1, 2).mean(0)),
        "rows and columns",
    ),
}


@pytest.mark.filterwarnings("ignore:Every map is blank")
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_placed_is_refused_with_the_cause(name):
    run, cause = REFUSED[name]
    net = Net(run, a=spotter(), b=nn.Conv2d(2, 2, 1), fc=head())
    with pytest.raises(hp.InputError, match=cause):
        hp.explain(net, planted())
    assert hp.explain(net, planted(), "gradient").shape == (3, 64, 80)


def test_a_named_layer_is_explained_though_a_branch_goes_around_it():
    net = Net(REFUSED["multi-scale"][0], a=spotter(), b=nn.Conv2d(2, 2, 1), fc=head())
    assert_on_the_patches(hp.Classifier(net, layer="parts.a"))


def test_a_block_that_runs_on_its_own_output_is_explained_at_its_last_run():
    net = Net(lambda x, a, b, fc: fc(pooled(b(b(a(x))))), a=spotter(), b=nn.Conv2d(2, 2, 1), fc=head())
    assert str(hp.Classifier(net).explained_layer(planted())) == "parts.b (run 2)"


def test_convolutions_without_padding_keep_captums_map():
    from captum.attr import LayerGradCam

    units = [
        nn.Conv2d(1, 4, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Conv2d(4, 8, 5, 2),
        nn.ReLU(),
    ]
    net, images = nn.Sequential(*units, nn.Flatten(), nn.Linear(8 * 25, 3)), torch.rand(3, 1, 28, 28)
    expected = LayerGradCam(net, net[5]).attribute(images, 0, relu_attributions=True)
    expected = scaled(F.interpolate(expected, 28, mode="bilinear")[:, 0])
    assert expected.any()
    assert torch.allclose(hp.explain(net, images, classes=0), expected, atol=1e-4)


def vit_with_registers():
    net = timm.models.VisionTransformer((32, 48), 8, 3, 2, embed_dim=12, depth=2, num_heads=2, reg_tokens=11)
    return net, net.blocks[-1].norm1, lambda tokens: tokens[:, 12:].mT.unflatten(2, (4, 6))


def sequence_first_vit():
    def run(x, embed, blocks, fc):
        return fc(blocks(with_extras(embed(x), 0, 1).transpose(0, 1))[0])

    blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, norm_first=True) for _ in range(2)))
    net = Net(run, embed=nn.Conv2d(3, 8, 8, 8), blocks=blocks, fc=nn.Linear(8, 2))
    return net, blocks[-1].norm1, lambda tokens: tokens[1:].permute(1, 2, 0).unflatten(2, (4, 6))


@pytest.mark.parametrize("build", [vit_with_registers, sequence_first_vit])
def test_a_transformer_is_explained_at_its_last_attention(build):
    (net, norm, as_grid), images, seen = build(), torch.rand(3, 3, 32, 48), []
    with norm.register_forward_hook(lambda *call: seen.append(call[2])):
        gradient = torch.autograd.grad(net.eval()(images)[:, 1].sum(), seen)[0]
    passed = hp.Classifier(net).layer_pass(images)
    assert torch.allclose(passed.activations, as_grid(seen[0]), atol=1e-5)
    assert torch.allclose(passed.gradient(torch.ones(3, dtype=torch.long)), as_grid(gradient), atol=1e-6)
