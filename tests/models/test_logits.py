"""Only logits are audited as classes, and only true gradients are followed."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import tiny_cnn
from torch import nn
from torch.utils.checkpoint import checkpoint

import heatproof as hp


class Heads(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.body, self.neck, self.head, self.project = (
            tiny_cnn()[:7],
            nn.BatchNorm1d(8),
            nn.Linear(8, 3),
            nn.Linear(8, 5),
        )
        self.returns = returns

    def forward(self, x):
        features = self.body(x)
        return self.returns(features, self.head(self.neck(features)), self.project(features))


@pytest.mark.parametrize(
    "returns",
    [
        lambda features, logits, _: (features, logits),
        lambda features, logits, _: (logits, features),
        lambda features, logits, _: (features[:, :3] * 2, logits),
        lambda features, logits, _: (F.normalize(features), logits, logits.softmax(1)),
        lambda _, logits, projected: (F.normalize(projected), logits),
        lambda _, logits, projected: {"embedding": projected, "prediction": logits},
    ],
)
def test_logits_are_told_from_an_embedding_beside_them(images, returns):
    net = Heads(returns).eval()
    expected, model = net.head(net.neck(net.body(images))), hp.Classifier(net)
    assert torch.equal(model(images), expected)
    assert torch.equal(model.layer_pass(images).logits, expected)


def test_two_heads_are_refused_until_the_classes_say_which(images):
    net = Heads(lambda _, logits, projected: (projected, logits))
    with pytest.raises(hp.InputError, match="widths 5, 3"):
        hp.explain(net, images)
    assert hp.Classifier(net, classes="abc")(images).shape == (6, 3)
    assert hp.Classifier(net, classes="abc").decision("c")(images).shape == (6, 2)


def headless_resnet():
    net = torchvision.models.resnet18()
    net.fc = nn.Identity()
    return net


def clip(**settings):
    return timm.create_model("vit_base_patch32_clip_224.openai", img_size=64, depth=1, embed_dim=24, **settings)


def transformers_clip():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(image_size=64, **sizes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_resnet", num_classes=0),
        lambda: nn.Sequential(nn.Identity(), timm.create_model("test_efficientnet", num_classes=0)),
        clip,
        transformers_clip,
        headless_resnet,
    ],
)
def test_an_embedding_is_not_audited_as_classes(build):
    with pytest.raises(hp.InputError, match="embedding, not logits"):
        hp.audit(build(), torch.rand(2, 3, 64, 64), steps=1)


def test_a_backbone_with_a_head_is_a_classifier():
    backbone = timm.create_model("test_resnet", num_classes=0)
    for net in (
        nn.Sequential(backbone, nn.Linear(96, 96)),
        clip(num_classes=96),
        nn.Sequential(clip(), nn.Linear(512, 96)),
    ):
        assert hp.Classifier(net)(torch.rand(2, 3, 64, 64)).shape == (2, 96)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


def by_a_switch():
    net = timm.models.VisionTransformer(28, 7, 1, 3, embed_dim=12, depth=2, num_heads=2, proj_drop_rate=0.5)
    twin = hp.Classifier(net).clone().module
    twin.set_grad_checkpointing()
    return net, twin


def by_hand():
    net = tiny_cnn().train()
    return net, nn.Sequential(Checkpointed(*net[:5]), *net[5:])


@pytest.mark.slow
@pytest.mark.parametrize("explainer", ["gradcam", "gradient"])
@pytest.mark.parametrize("build", [by_a_switch, by_hand])
def test_gradient_checkpointing_changes_no_attack(images, build, explainer):
    nets = build()
    plain, found = (hp.attack(net, images, None, "pp-untargeted", steps=2, explainer=explainer) for net in nets)
    assert not torch.equal(plain.images, images)
    assert torch.allclose(found.maps, plain.maps, atol=1e-3)
    assert getattr(nets[1], "grad_checkpointing", True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpointing_is_refused_by_name(images):
    net = by_hand()[1]
    net[0].reentrant = True
    with pytest.raises(hp.InputError, match="use_reentrant=False"):
        hp.explain(net, images, "gradient")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_refused_wherever_a_gradient_is_needed(images):
    net, other = (torch.ao.quantization.quantize_dynamic(tiny_cnn(), {nn.Linear}) for _ in range(2))
    for call in (hp.explain, hp.audit, lambda *given: hp.explain(*given, "gradient")):
        with pytest.raises(hp.InputError, match="quantised"):
            call(net, images)
    assert hp.explain(net, images[:1], "rise", samples=20).any()
    other[:5].load_state_dict(net[:5].state_dict())
    assert hp.Classifier(net).fingerprint() != hp.Classifier(other).fingerprint()
