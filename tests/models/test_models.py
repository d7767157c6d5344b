"""Modules as users really have them."""

import gc
from collections import namedtuple
from types import SimpleNamespace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import Wrapped, scaled, tiny_cnn
from torch import nn

import heatproof as hp
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.maps import mse
from heatproof.speedups.copies import frozen_copy
from heatproof.systems.surrogate import Surrogate


def test_in_place_relu_after_the_layer_gives_the_same_map(images):
    plain, in_place = tiny_cnn(), tiny_cnn(activation=lambda: nn.ReLU(inplace=True))
    in_place.load_state_dict(plain.state_dict())
    maps = [hp.explain(hp.Classifier(net, layer="3"), images) for net in (plain, in_place)]
    assert maps[0].max() == 1
    assert torch.equal(*maps)


def relu_in_place_ignoring_the_result(x):
    x.relu_()
    return x


@pytest.mark.parametrize("explainer", ["gradcam", "gradient"])
@pytest.mark.slow
def test_every_spelling_of_relu_is_attacked_alike(images, labels, explainer):
    class Net(nn.Module):
        def __init__(self, relu):
            super().__init__()
            torch.manual_seed(1)
            self.a, self.b, self.fc, self.relu = nn.Conv2d(1, 6, 3), nn.Conv2d(6, 8, 3), nn.Linear(8, 10), relu

        def forward(self, x):
            return self.fc(self.relu(self.b(self.relu(self.a(x)))).mean((2, 3)))

    spellings = [nn.ReLU(), nn.ReLU(True), F.relu, torch.relu, lambda x: x.relu(), relu_in_place_ignoring_the_result]
    found = [hp.attack(Net(relu), images, labels, "pp-untargeted", steps=3, explainer=explainer) for relu in spellings]
    assert mse(found[0].maps, found[0].clean_maps).mean() > 1e-3
    assert all(torch.equal(each.images, found[0].images) for each in found)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.slow
def test_the_callers_context_changes_nothing(model, images, labels, context):
    expected = hp.attack(model, images, labels, steps=2)
    with context():
        frozen = hp.load().requires_grad_(False)
        flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        found = hp.attack(frozen, images.clone(), labels.clone(), steps=2)
        assert flags == (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))
    assert torch.equal(found.images, expected.images)
    assert not any(weight.requires_grad for weight in frozen.parameters())


@pytest.mark.slow
def test_a_module_in_training_mode_is_evaluated_and_left_alone(images, labels):
    net = nn.Sequential(*tiny_cnn(10)[:5], nn.Dropout(0.5), *tiny_cnn(10)[5:])
    expected = hp.explain(net.eval(), images)
    net.train()[0].eval()
    modes, state = [part.training for part in net.modules()], {k: v.clone() for k, v in net.state_dict().items()}
    rng = torch.get_rng_state()

    def failing(model, images, classes):
        model(images)
        raise KeyError

    assert torch.equal(hp.explain(net, images), expected)
    hp.audit(net, images, labels, steps=1)
    hp.harden(net, images, labels, epochs=1)
    with pytest.raises(hp.InputError, match="KeyError"):
        hp.explain(net, images, failing)
    with pytest.raises(hp.InputError, match="does not take"):
        hp.explain(net, images.repeat(1, 3, 1, 1))
    assert modes == [part.training for part in net.modules()]
    assert all(torch.equal(state[key], value) for key, value in net.state_dict().items())
    assert all(weight.grad is None for weight in net.parameters())
    assert torch.equal(rng, torch.get_rng_state())


@pytest.mark.parametrize("after", [lambda z: z[:, 0] - z[:, 6], lambda z: z[:, :1] - z[:, 6:7]])
@pytest.mark.slow
def test_class_0_of_one_logit_explains_its_negation(images, after):
    negated = hp.explain(Wrapped(after=lambda z: -after(z)), images, classes=1)
    assert torch.allclose(hp.explain(Wrapped(after=after), images, classes=0), negated, atol=1e-5)
    assert hp.audit(Wrapped(after=after), images, steps=2).to_dict()["settings"]["classes"] == 2


@pytest.mark.parametrize("classes", [1, 2, 3, 1000])
@pytest.mark.slow
def test_any_number_of_classes_gets_a_full_audit(images, classes):
    net, count = tiny_cnn(classes), max(classes, 2)
    scores = net(images)
    labels = (scores[:, 0] > 0).long() if classes == 1 else scores.argmax(1)
    labels[:2] = (labels[:2] + 1) % count
    found = hp.audit(net, images, labels, steps=2).to_dict()
    assert len(found["goals"]) == 8
    assert found["settings"]["classes"] == count
    assert found["clean"]["accuracy"] == pytest.approx(4 / 6)


@pytest.mark.parametrize(
    "after",
    [
        lambda z: (z, z.sum()),
        lambda z: {"other": z * 0, "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: (z.argmax(1), z),
    ],
    ids=["tuple", "dict", "object", "label-first"],
)
def test_wrapped_logits_are_found(model, images, after):
    assert torch.allclose(hp.explain(Wrapped(after=after), images), hp.explain(model, images), atol=1e-5)


class OddHead(Wrapped):
    def __init__(self, head):
        super().__init__()
        *self.body, (self.conv, self.norm, _) = self.net.features
        self.gate, self.head = nn.Conv2d(64, 1, 1), head

    def forward(self, x):
        x = (x - self.mean) / self.std
        for unit in self.body:
            x = unit(x)
        return self.head(self, self.norm(self.conv(x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "head",
    [
        lambda net, x: net.net.linear(F.relu(x).mean((2, 3))),
        lambda net, x: net.net.linear(x.relu_().mean((2, 3))),
        lambda net, x: ((embedding := x.relu().mean((2, 3))), net.net.linear(embedding)),
        lambda net, x: net.net.linear(((x := x.relu()) * (1 + 1e-6 * net.gate(x))).mean((2, 3))),
    ],
    ids=["functional-relu", "in-place", "embedding-first", "gate"],
)
def test_how_the_head_is_written_does_not_change_the_map(model, images, head):
    odd, expected = hp.Classifier(OddHead(head)), hp.explain(model, images)
    assert torch.allclose(hp.explain(odd, images), expected, atol=1e-4)
    assert torch.allclose(EXPLAINERS["gradcam"](frozen_copy(odd, images, "maps"), images).maps, expected, atol=1e-4)


def test_class_names_may_be_a_table_in_either_direction():
    for table in ({"dog": 1, "cat": 0}, {"1": "dog", "0": "cat"}):
        assert hp.Classifier(tiny_cnn(2), classes=table).classes == ("cat", "dog")


@pytest.mark.parametrize("pack", [tuple, list, namedtuple("Pair", "features extra")._make])
def test_a_layer_may_return_a_tuple(images, pack):
    class Pair(nn.Sequential):
        def forward(self, x):
            return pack([super().forward(x), None])

    class First(nn.Module):
        def forward(self, pair):
            return pair[0]

    net = tiny_cnn()
    packed = hp.Classifier(nn.Sequential(Pair(*net[:5]), First(), *net[5:]), layer="0")
    assert torch.equal(hp.explain(packed, images), hp.explain(net, images))


@pytest.mark.slow
def test_a_vgg_head_gets_the_right_map_and_derivative():
    from captum.attr import LayerGradCam

    head = [nn.Flatten(), nn.Linear(8 * 16, 12), nn.Tanh(), nn.Linear(12, 3)]
    net = nn.Sequential(*tiny_cnn(activation=nn.Tanh)[:5], *head).double().eval()
    images, classes = torch.rand(2, 1, 8, 8, dtype=torch.float64), torch.tensor([0, 1])
    expected = LayerGradCam(net, net[4]).attribute(images, classes, relu_attributions=True)
    expected = scaled(F.interpolate(expected, 8, mode="bilinear")[:, 0])
    model = hp.Classifier(net)
    assert torch.allclose(hp.explain(model, images, classes=classes).float(), expected, atol=1e-4)
    assert torch.autograd.gradcheck(
        lambda x: EXPLAINERS["gradcam"](model, x, classes, True).maps, images.requires_grad_()
    )
    assert "closed-form map" not in frozen_copy(model.float(), images.detach().float(), "maps").speedups


TRANSFORMERS = {
    "vit": (
        lambda: timm.models.VisionTransformer(32, 4, 1, 2, embed_dim=24, depth=1, num_heads=2),
        "blocks.0.norm1",
    ),
    "swin": (
        lambda: timm.models.SwinTransformer(32, 4, 1, 2, embed_dim=24, depths=(1,), num_heads=(2,), window_size=2),
        "norm",
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.slow
def test_transformers_localise_a_planted_patch(name):
    build, layer = TRANSFORMERS[name]
    net = build()
    optimiser = torch.optim.Adam(net.parameters(), 0.003)
    for _ in range(80):
        images, labels = torch.rand(16, 1, 32, 32) * 0.3, torch.arange(16) % 2
        for image, (top, left) in zip(images[1::2], torch.randint(7, (8, 2)) * 4):
            image[:, top : top + 8, left : left + 8] = 1
        optimiser.zero_grad()
        F.cross_entropy(net(images), labels).backward()
        optimiser.step()
    images = torch.rand(4, 1, 32, 32) * 0.3
    images[..., 4:12, 20:28] = 1
    model = hp.Classifier(net)
    maps = hp.explain(model, images, classes=1)
    assert model.explained_layer(images).name == layer
    assert maps[:, 4:12, 20:28].mean() > 3 * maps.mean()


def narrow_vgg():
    with torch.device("meta"):
        net = torchvision.models.vgg19()
    net.features = torchvision.models.vgg.make_layers([8, "M", 8, "M"])
    net.classifier = nn.Sequential(nn.Linear(8 * 49, 16), nn.ReLU(True), nn.Linear(16, 5))
    return net


ARCHITECTURES = {
    "resnet50": (lambda: torchvision.models.resnet50(), "layer4", True),
    "vgg19": (
        narrow_vgg,
        "features",
        False,
    ),
    "densenet": (lambda: torchvision.models.DenseNet(8, (2, 2), 16), "features", True),
    "mobilenet": (lambda: torchvision.models.mobilenet_v3_small(), "features", False),
    "efficientnet": (lambda: timm.create_model("efficientnet_b0"), "bn2", True),
    "convnext": (lambda: timm.create_model("convnext_atto"), "stages", False),
    "vit": (
        lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 16, 32),
        "encoder.layers.encoder_layer_1.ln_1",
        False,
    ),
    "swin": (lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [4, 4]), "permute", True),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_common_architectures_need_no_help(name):
    build, layer, closed_form = ARCHITECTURES[name]
    net, images = build(), torch.rand(2, 3, 64, 64)
    for part in net.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 1.0
    for weight in net.parameters():  # some heads start at zero
        weight.data += 0.01 * torch.randn_like(weight)
    net(torch.rand(4, 3, 64, 64))
    model = hp.Classifier(net)
    assert model.explained_layer(images).name == layer
    fast = frozen_copy(model, images, "maps")
    assert ("closed-form map" in fast.speedups) == closed_form
    assert torch.allclose(EXPLAINERS["gradcam"](fast, images).maps, hp.explain(model, images), atol=5e-3)
    for explainer in ("hirescam", "gradient"):
        watched = images.clone().requires_grad_()
        attributions = Surrogate(frozen_copy(model, images), EXPLAINERS[explainer])(watched, None, 0).attributions
        assert torch.autograd.grad(attributions.square().sum(), watched)[0].abs().sum() > 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_precision_give_the_float32_maps(model, images, dtype):
    half = hp.Classifier(hp.load().module.to(dtype), model.mean, model.std)
    assert mse(hp.explain(half, images), hp.explain(model, images)).max() < 1e-3
    assert next(half.parameters()).dtype == dtype


@pytest.mark.slow
def test_control_flow_changes_no_result(images, labels):
    branching = Wrapped(before=lambda x: x if x.sum().item() > 0 else -x)
    found = [hp.attack(net, images, labels, steps=3).images for net in (Wrapped(), branching)]
    assert torch.equal(*found)


def test_a_speed_up_that_changes_the_model_is_left_out(images):
    class Reuses(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.rest = nn.Conv2d(1, 1, 3), nn.BatchNorm2d(1), tiny_cnn()
            self.norm.running_mean += 1

        def forward(self, x):
            x = self.conv(x)
            return self.rest(self.norm(x) * x)

    model = hp.Classifier(Reuses())
    fast = frozen_copy(model, images, "maps")
    assert "BatchNorm folded" not in fast.speedups
    assert torch.allclose(fast(images), model(images), atol=1e-5)


@pytest.mark.slow
def test_200_calls_leave_no_hooks_or_tensors(model, images):
    def live_tensors():
        gc.collect()
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    hp.explain(model, images)
    before = live_tensors()
    for _ in range(200):
        hp.explain(model, images)
    assert live_tensors() <= before
    assert not any(part._forward_hooks or part._backward_hooks for part in model.modules())
