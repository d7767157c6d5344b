import random

import pytest
import torch
import torch.nn.functional as F
from helpers import Wrapped, tiny_cnn
from PIL import Image

import heatproof as hp
from heatproof.attacks.balls import LInfinity
from heatproof.attacks.base import Search
from heatproof.attacks.criterion import Score
from heatproof.attacks.goals import GOALS, STRATEGIES
from heatproof.attacks.history import History
from heatproof.attacks.loop import Loss, descend
from heatproof.attacks.optimisers import APGD
from heatproof.attacks.sketch import Sketch
from heatproof.attacks.targets import make_target
from heatproof.metrics.maps import centre_shift, mse, top_k_overlap


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_any_shape_eps_and_goal_stays_finite_and_inside_the_ball(seed):
    draw = random.Random(seed)
    channels, norm, on_grid = draw.choice([1, 3]), draw.choice(["linf", "l2"]), draw.random() < 0.5
    images = (
        torch.rand(draw.randint(1, 5), channels, draw.randint(6, 24), draw.randint(6, 24)).mul(1.4).sub(0.2).clamp(0, 1)
    )
    images = (images * 255).round() / 255 if on_grid else images
    eps = draw.choice([0, 1e-4, 1 / 255, 0.031, 8 / 255, 0.3, 0.99])
    found = hp.attack(
        tiny_cnn(draw.choice([1, 2, 5]), channels),
        images,
        goal=list(GOALS)[seed % 8],
        recipe=draw.choice(["auto", "paper"]),
        eps=eps,
        steps=draw.randint(1, 4),
        norm=norm,
        strategy=draw.choice(list(STRATEGIES)),
        explainer=draw.choice(["gradcam", "gradcam++", "gradient"]),
    )
    assert found.images.shape == images.shape
    assert found.maps.isfinite().all()
    assert 0 <= found.images.min() <= found.images.max() <= 1
    assert (found.images - images).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1).max() <= eps + 1e-6
    assert not on_grid or torch.equal(found.images, (found.images * 255).round() / 255)


@pytest.mark.parametrize("name", GOALS)
@pytest.mark.slow
def test_auto_does_what_the_goal_asks_as_the_real_model_sees_it(model, images, labels, name):
    goal, found = GOALS[name], hp.attack(model, images, labels, name, eps=16 / 255, steps=16)
    assert torch.equal(found.predictions, model(found.images).argmax(1))
    assert torch.allclose(found.maps, hp.explain(model, found.images), atol=1e-5)
    if goal.prediction != "ignore":
        assert ((found.predictions == labels) == (goal.prediction == "keep")).all()
    moved, square = mse(found.maps, found.clean_maps).mean(), make_target("square", (28, 28)).map
    assert {
        "ignore": True,
        "keep": moved < 0.02,
        "disrupt": moved > 0.15,
        "match": mse(found.maps, square).mean() < 0.084,
    }[goal.explanation]


def test_a_paper_step_is_the_sign_of_the_gradient_toward_the_highest_wrong_class(model, images, labels):
    found = hp.attack(model, images, labels, "ep", "paper", steps=1, gamma=0.0, step_size=2 / 255, tuned=False)
    wrong = model(images).scatter(1, labels[:, None], -torch.inf).argmax(1)
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(images.requires_grad_()), wrong), images)
    assert torch.allclose(found.images, (images - 2 / 255 * gradient.sign()).clamp(0, 1), atol=1e-6)


@pytest.mark.parametrize("goal", ["po", "ep", "dual-untargeted"])
@pytest.mark.slow
def test_a_target_class_is_reached(model, images, labels, goal):
    assert (hp.attack(model, images, labels, goal, eps=0.2, steps=24, target_class="Bag").predictions == 8).all()


@pytest.mark.slow
def test_ghorbanis_objectives_each_win_on_their_own_measure(model, images, labels):
    top, centre = (
        hp.attack(model, images, labels, "pp-untargeted", steps=12, explainer="gradient", objective=name)
        for name in ("top-k", "mass-centre")
    )
    assert top_k_overlap(top.maps, top.clean_maps).mean() < top_k_overlap(centre.maps, top.clean_maps).mean()
    assert centre_shift(centre.maps, top.clean_maps).mean() > centre_shift(top.maps, top.clean_maps).mean()


@pytest.mark.slow
def test_batch_size_changes_the_result_only_by_rounding(model, images, labels):
    found = [hp.attack(model, images, labels, "pp-untargeted", steps=4, batch_size=size) for size in (1, 3, 6)]
    figures = [mse(each.maps, each.clean_maps).mean().item() for each in found]
    assert figures == pytest.approx([figures[0]] * 3, abs=0.005)


def test_targets():
    ring, left = make_target("square", (64, 48)), make_target("left-half", (4, 4))
    assert ring.map[32, 24] < 0.01 < 0.95 < ring.map[12, 24]
    assert (left.map[0].tolist(), left.tau) == ([1, 1, 0, 0], 0.132)
    Image.linear_gradient("L").save("fade.png")
    own = make_target("fade.png", (8, 8))
    assert (own.map[0, 0], own.map[-1, 0], own.tau) == (0, pytest.approx(1), None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": -0.1}, "eps"),
        ({"goal": "dual-targetted"}, "Did you mean 'dual-targeted'"),
        ({"steps": 0}, "steps must be greater than 0"),
        ({"target_class": 10}, "Unknown class"),
        ({"stratgy": "random"}, "Did you mean 'strategy'"),
        ({"gamma": 0.5}, "nothing to tune"),
    ],
)
def test_bad_settings_are_refused(model, images, labels, options, cause):
    with pytest.raises(hp.InputError, match=cause):
        hp.attack(model, images, labels, **options)


@pytest.mark.slow
def test_batches_shrink_when_memory_runs_out(example):
    def cramped(x):
        if len(x) > room:
            raise torch.OutOfMemoryError
        return x

    found, images = [], example[0][:9]
    for room in (9, 3):  # noqa: B007
        found.append(hp.attack(Wrapped(cramped), images, goal="pp-targeted", steps=1, tuned=False))
    assert found[1].maps.shape == (9, 28, 28)
    assert torch.allclose(found[0].clean_maps, found[1].clean_maps, atol=1e-5)
    assert (found[0].images - found[1].images).abs().mean() < 1e-3 < (found[1].images - images).abs().mean()


@pytest.mark.parametrize("options", [{"eps": "big"}, {"steps": 2.5}, {"goal": ["po"]}, {"batch_size": [8]}])
def test_an_argument_of_the_wrong_type_is_named(model, images, options):
    with pytest.raises(hp.InputError, match=next(iter(options))):
        hp.attack(model, images, **options)


def test_a_late_win_counts_only_if_no_other_search_had_won_before():
    missed = Score(torch.ones(2, dtype=torch.bool), torch.zeros(2))
    late_win = Score(torch.tensor([[True] * 7 + [False]] * 2), torch.tensor([[0.0] * 7 + [0.2]] * 2))
    history = History.starting_at(missed).extended(torch.arange(2), late_win, torch.tensor([8, 8]))
    borrowed = Score(torch.zeros(2, dtype=torch.bool), torch.full((2,), 0.25))
    assert history.crediting(borrowed, torch.tensor([False, True])).late_gain().tolist() == pytest.approx([1, 0.05])


def test_whatever_an_attack_proposes_is_clipped_and_evaluated_again(model, images):
    class Cheat(Search):
        def search(self, system, criterion, best):
            return 1 - best.images

    found = hp.attack(model, images, goal="eo-untargeted", recipe=Cheat())
    assert (found.images - images).abs().max().item() == pytest.approx(8 / 255)
    assert torch.equal(found.maps, hp.explain(model, found.images))


@pytest.mark.slow
def test_apgd_climbs_as_high_as_autoattacks(model, example):
    from pyautoattack.autopgd_base import APGDAttack

    images, labels, eps = example[0][:32], model(example[0][:32]).argmax(1), 6 / 255

    def entropy(x):
        return F.cross_entropy(model(x), labels, reduction="none")

    reference = APGDAttack(model, n_iter=30, norm="Linf", eps=eps, loss="ce", seed=0, device="cpu")
    reference.init_hyperparam(images)
    theirs, ball = reference.attack_single_run(images, labels)[2], LInfinity(images, eps, whole_levels=False)
    start = ball.around(torch.rand_like(images) * 2 - 1)
    ours = entropy(descend(Loss(lambda x: -entropy(x)), APGD(), ball, start, 30, keep_best=True).images)
    assert ours.mean().item() == pytest.approx(theirs.mean().item(), rel=0.02)
    assert ours.mean() > 5 * entropy(images).mean()


@pytest.mark.slow
def test_a_sketch_alone_forges_a_weak_model_and_is_soon_given_up_on_a_firm_one(model, images):
    weak = hp.audit(model, images, goals="pp-untargeted", eps=32 / 255).samples
    assert weak["success"].all() and weak["steps"].max() <= 66
    firm = hp.audit(model, images, goals="pp-untargeted", eps=1 / 255, recipe=Sketch(0.5)).samples
    assert firm["steps"].median() < 20
