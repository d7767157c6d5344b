"""Each loss against a value worked out in NumPy from the logits and maps of a tiny batch."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from helpers import tiny_cnn
from scipy.special import softmax

import heatproof as hp
from heatproof.attacks.criterion import Attacker
from heatproof.attacks.targets import Target
from heatproof.defenses.base import LossWeights, Setup, TrainingBatch
from heatproof.defenses.table import DEFENSES
from heatproof.explainers.table import EXPLAINERS
from heatproof.metrics.maps import mse
from heatproof.models.loading import load_like
from heatproof.models.smoothing import SmoothReLUs
from heatproof.settings.harden import HardenSettings
from heatproof.speedups.copies import frozen_copy

WEIGHTS = LossWeights(prediction=2, fidelity=3, stability=5)
MAP_TERMS = {"fidelity", "stability", "activations", "evidence", "length", "direction"}


def make_batch(name, explainer="gradcam", goal="dual-targeted", **options):
    def without_batch_norm():  # so that training and evaluation passes agree
        return hp.Classifier(torch.nn.Sequential(tiny_cnn()[0], *tiny_cnn()[2:]), 0.5, 0.25)

    model, defense = without_batch_norm(), DEFENSES[name]
    images, labels = torch.rand(4, 1, 10, 10), torch.tensor([0, 1, 2, 1])
    setup = Setup(
        defense,
        defense.default,
        model,
        model,
        without_batch_norm(),
        EXPLAINERS[explainer],
        Attacker(0.1, Target("custom", images[0, 0], None)),
        HardenSettings(goal=goal, **options),
    )
    return TrainingBatch(setup, images, labels)


def layer_and_evidence(model, images):
    activations = model.module[:4]((images - 0.5) / 0.25).detach().numpy()
    rows = model.module[-1].weight.detach().numpy()
    return activations, np.einsum("kc,nchw->nkhw", rows - rows.mean(0), activations)


def expected_loss(name, batch):
    model, original, y, rows = batch.setup.model, batch.setup.original, batch.labels.numpy(), np.arange(4)

    def probabilities(net, images, temperature=1):
        return softmax(net(images).detach().double().numpy() / temperature, axis=1)

    def kl(p, q):
        return (p * np.log(p / q)).sum(1)

    def distance(a, b):
        return ((a - b) ** 2).mean((1, 2))

    if name == "atex":
        anchors, around = batch.attacked_images
        return kl(probabilities(original, anchors, 4), probabilities(model, around)).mean() / 3
    clean, attacked = batch.images, batch.attacked_images
    p, q = probabilities(model, clean), probabilities(model, attacked)
    ce_clean = -np.log(p[rows, y])
    if name == "crc":
        standardised = [((images - 0.5) / 0.25).requires_grad_() for images in (clean, attacked)]
        g, h = (torch.autograd.grad(model.module(x)[rows, y].sum(), x)[0].flatten(1).numpy() for x in standardised)
        cosine = (g * h).sum(1) / np.linalg.norm(g, axis=1) / np.linalg.norm(h, axis=1)
        return (ce_clean + 3 * ((g - h) ** 2).sum(1) + 5 * (1 - cosine) / 2).mean()
    if name == "anchor":
        (now, evidence), (then, wanted) = layer_and_evidence(model, attacked), layer_and_evidence(original, clean)
        strength = (wanted**2).mean((1, 2, 3))
        drift = ((evidence - wanted) ** 2).mean((1, 2, 3)) / (strength / 2 + strength.mean() / 2)
        activations = ((now - then) ** 2).mean() / then.var(ddof=1)
        return 2 * kl(probabilities(original, clean), q).mean() + 3 * activations + 5 * drift.mean()
    h, h_attacked = (hp.explain(model.centred(), x).numpy() for x in (clean, attacked))
    h_original = hp.explain(original.centred(), clean).numpy()
    ce_attacked = -np.log(q[rows, y])
    trades = ce_clean + 2 * kl(p, q)
    mart = ce_attacked - np.log(1.0001 - np.where(np.eye(3)[y], 0, q).max(1)) + 2 * kl(p, q) * (1 - p[rows, y])
    return {
        "pgd-at": ce_attacked,
        "trades": trades,
        "mart": mart,
        "x-pgd-at": ce_attacked + 3 * distance(h_attacked, h_original),
        "x-trades": trades + 3 * distance(h, h_original) + 5 * distance(h, h_attacked),
        "x-mart": mart
        + 3 * distance(h_attacked, h_original)
        + 5 * distance(h, h_attacked) * (1 - distance(h, h_original)),
        "rar": ce_attacked + 5 * distance(h, h_attacked),
    }[DEFENSES[name].name].mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFENSES)
def test_the_loss_equals_its_formula(name):
    batch = make_batch(name)
    terms = DEFENSES[name].loss(batch, WEIGHTS)
    assert sum(terms.values()).item() == pytest.approx(expected_loss(name, batch), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("explainer", ["gradcam", "gradient"])
@pytest.mark.parametrize("name", ["x-pgd-at", "x-trades", "x-mart", "rar", "crc", "anchor"])
def test_map_terms_send_gradient_to_the_weights(name, explainer):
    batch = make_batch(name, explainer)
    terms = {key: term for key, term in DEFENSES[name].loss(batch, WEIGHTS).items() if key in MAP_TERMS and term > 0}
    assert terms
    for term in terms.values():
        weights = [batch.setup.model.module[index].weight for index in (0, 2 if name == "anchor" else -1)]
        assert all(gradient.abs().sum() > 0 for gradient in torch.autograd.grad(term, weights, retain_graph=True))


def test_crc_gains_nothing_from_smaller_filters():
    def length(scale):
        torch.manual_seed(0)
        batch, model = make_batch("crc"), hp.Classifier(tiny_cnn(), 0.5, 0.25).eval()
        model.module[0].weight.data *= scale
        model.module[0].bias.data *= scale
        return DEFENSES["crc"].loss(replace(batch, setup=replace(batch.setup, model=model)), WEIGHTS)["length"].item()

    assert length(0.5) == pytest.approx(length(1), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"), [("anchor", "auto"), *product(["x-pgd-at", "x-trades", "x-mart", "rar"], ["auto", "paper"])]
)
def test_only_the_published_losses_see_what_all_classes_share(name, recipe):
    def loss(paint):
        torch.manual_seed(0)
        batch = make_batch(name)
        if recipe == "paper":
            batch = replace(batch, setup=replace(batch.setup, recipe=DEFENSES[name].paper("po")))
        batch.attacked_images = batch.ball.around(torch.randn_like(batch.images).sign())
        batch.setup.model.module[-1].weight.data += paint * torch.randn(8)
        return sum(DEFENSES[name].loss(batch, WEIGHTS).values()).item()

    assert (loss(3) == pytest.approx(loss(0), rel=1e-4)) == (recipe == "auto")


def test_anchor_reads_no_labels():
    def loss(labels):
        torch.manual_seed(0)
        return DEFENSES["anchor"].loss(replace(make_batch("anchor"), labels=labels), WEIGHTS)

    assert loss(None) == loss(torch.zeros(4).long())


def attacked_for(goal, **options):
    torch.manual_seed(0)
    batch = make_batch("x-trades", goal=goal, **options)
    recipe = replace(batch.setup.recipe, attack_steps=8)
    return replace(batch, setup=replace(batch.setup, recipe=recipe))


def test_the_goal_decides_what_the_training_attack_achieves():
    def achieved(goal):
        batch = attacked_for(goal)
        maps = batch.attacked.maps
        loss = torch.nn.functional.cross_entropy(batch.attacked.logits, batch.labels)
        return loss, mse(maps, batch.clean.maps).mean(), mse(maps, batch.setup.attacker.target.map[None]).mean()

    loss, moved, from_target = zip(*map(achieved, ["po", "eo-untargeted", "eo-targeted", "ep"]))
    assert loss[0] == max(loss)
    assert moved[1] == max(moved) and moved[3] == min(moved)
    assert from_target[2] == min(from_target)


def test_a_gamma_of_zero_attacks_the_prediction_alone():
    drawing, moving = (attacked_for(goal, gamma=0).attacked_images for goal in ("dual-targeted", "dual-untargeted"))
    assert torch.equal(drawing, moving)
    assert not torch.equal(drawing, attacked_for("dual-targeted").attacked_images)


def test_atex_perturbs_across_the_gradient():
    batch = make_batch("atex")
    batch = replace(batch, setup=replace(batch.setup, recipe=DEFENSES["atex"].paper("po")))
    anchors, *around = batch.attacked_images
    along = anchors - batch.images
    assert len(around) == 8
    assert along.abs().max().item() == pytest.approx(0.4)
    assert max((along * (points - anchors)).sum((2, 3)).abs().max() for points in around) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("defense", "beta"), [("pgd-at", 8), ("crc", 3), ("atex", 3)])
def test_the_paper_recipe_hands_over_the_softplus_network_that_it_trained(model, images, defense, beta):
    before = model(images)
    hp.save(hp.harden(model, images, defense=defense, recipe="paper", epochs=1), "paper.safetensors")
    loaded = hp.load("paper.safetensors")
    as_relu = hp.Classifier(loaded.module, loaded.mean, loaded.std)
    with SmoothReLUs(beta, exact=False):
        trained = as_relu(images)
    assert torch.allclose(loaded(images), trained) and not torch.allclose(as_relu(images), trained, atol=0.01)
    assert loaded.fingerprint() != as_relu.fingerprint() and torch.equal(model(images), before)
    assert torch.allclose(frozen_copy(loaded, images, "maps")(images), trained, atol=1e-3)
    assert torch.equal(hp.attack(loaded, images, goal="po", steps=1).clean_predictions, trained.argmax(1))
    assert hp.harden(loaded, images, eps=0.01, epochs=1).softplus == beta
    torch.save(model.module.state_dict(), "original.pt")
    assert torch.equal(load_like(loaded, "original.pt")(images), before)


def test_the_paper_recipe_has_the_published_settings():
    recipe = DEFENSES["x-trades"].paper("dual-targeted")
    assert (recipe.schedule.lr, recipe.weights) == (0.01, LossWeights(2, 8, 1))
    assert (recipe.schedule.batch_size, recipe.attack_steps, recipe.softplus) == (1000, 200, 8)
