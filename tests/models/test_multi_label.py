"""Each label of a multi-label model is a yes-or-no decision."""

import pytest
import torch
from helpers import Wrapped, tiny_cnn

import heatproof as hp
from heatproof.explainers.table import EXPLAINERS
from heatproof.speedups.copies import frozen_copy, trainable_copy

FINDINGS = ("Mass", "Edema", "Hernia")


@pytest.mark.parametrize("label", [1, "1", "Edema", "edema"])
def test_a_decision_has_the_labels_own_probability(images, label):
    net = tiny_cnn()
    model = hp.Classifier(net, classes=FINDINGS, multi_label=True)
    edema = model.decision(label)
    assert edema.module is net
    assert (edema.classes, edema.multi_label) == (("not Edema", "Edema"), False)
    assert (model.classes, model.multi_label) == (FINDINGS, True)
    assert torch.allclose(edema(images).softmax(1)[:, 1], net(images)[:, 1].sigmoid())
    assert len({each.fingerprint() for each in (model, edema, model.decision(0))}) == 3


@pytest.mark.parametrize("labels", [2, 3])
def test_copies_of_a_decision_keep_its_logits_and_maps(images, labels):
    model = hp.Classifier(tiny_cnn(labels), multi_label=True)
    one, yes = model.decision(1), torch.ones(len(images), dtype=torch.long)
    expected = hp.explain(model.module, images, classes=1)
    assert expected.any()
    for twin in (one, one.clone(), frozen_copy(one, images, "maps"), trainable_copy(one, images, True)):
        found = EXPLAINERS["gradcam"](twin, images, yes)
        assert torch.allclose(found.logits, one(images), atol=1e-2)
        assert (found.maps - expected).abs().mean() < 1e-2


@pytest.mark.parametrize(
    ("after", "multi_label"),
    [
        (torch.sigmoid, True),
        (lambda z: 1 / (1 + (-z).exp()), True),
        (lambda z: z[:, 0].sigmoid(), False),
        (lambda z: z.softmax(1), False),
        (lambda z: z, False),
    ],
)
def test_sigmoids_over_several_outputs_are_multi_label(images, after, multi_label):
    model = hp.Classifier(Wrapped(after=after))
    model(images)
    assert model.multi_label is multi_label


def test_an_unknown_label_is_refused(images):
    for label in ("Oedema", 3, -1):
        with pytest.raises(hp.InputError, match="Unknown label"):
            hp.Classifier(tiny_cnn(), classes=FINDINGS).decision(label)
    with pytest.raises(hp.InputError, match="no label 3"):
        hp.Classifier(tiny_cnn()).decision(3)(images)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_sigmoid_that_is_out_of_sight_is_undone(images):
    net = tiny_cnn()
    averaged = Wrapped(after=lambda z: (z.div(9).sigmoid() + z.div(9).sigmoid()) / 2 * 0.999999)
    for module, expected in (
        (torch.jit.script(torch.nn.Sequential(net, torch.nn.Sigmoid())), net(images)),
        (averaged, Wrapped()(images) / 9),
    ):
        model = hp.Classifier(module)
        assert torch.allclose(model(images), expected, atol=1e-4)
        assert model.multi_label
