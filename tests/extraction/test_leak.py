from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import failed_checks, results, wait_for, without_run

import heatproof as hp
from heatproof import serving
from heatproof.extraction.analysis import difference, queries_saved
from heatproof.extraction.countermeasures import SCORE_EPS, poisoned
from heatproof.extraction.joint import Trust
from heatproof.extraction.methods import METHODS
from heatproof.extraction.oracle import BudgetSpent, Oracle, Policy
from heatproof.extraction.trials import Outcome
from heatproof.extraction.verdict import recommend
from heatproof.extraction.victim import Answers

QUICK = {"epochs": 1, "seeds": 1, "serve": [], "budgets": []}


class Service:
    """Counts what it is asked, and can spoil its replies from some query on."""

    def __init__(self, spoil=None, after=0):
        self.model, self.asked, self.spoil, self.after = hp.load(), 0, spoil, after

    def __call__(self, images):
        reply = self.model(images).softmax(1).detach(), hp.explain(self.model, images)
        self.asked += len(images)
        return self.spoil(*reply) if self.spoil and self.asked > self.after else reply


def test_the_oracle_counts_refuses_and_serves_only_what_it_should(images):
    oracle = Oracle(lambda x: Answers(torch.zeros(len(x)), torch.ones(len(x), 2), x[:, 0]), Policy(), budget=10)
    answers = oracle.ask(images)
    assert (answers.scores, answers.maps, oracle.spent) == (None, None, 6)
    with pytest.raises(BudgetSpent):
        oracle.ask(images)
    assert oracle.spent == 6


def test_every_method_learns_within_its_budget(model, example):
    found = hp.leak(
        model, example[0][:420], 320, list(METHODS), **QUICK | {"epochs": 10, "pretrain_epochs": [1]}
    ).to_dict()
    for name, figures in found["methods"].items():
        assert figures["queries"] == 320
        assert figures["agreement"] > (0.25 if name == "prada" else 0.5), name
        assert (figures["shuffled_agreement"] is not None) == METHODS[name].uses_maps
    joint = found["methods"]["joint"]
    control = max(joint["shuffled_agreement"], joint["no_map_agreement"])
    assert found["leak"]["gain"] == pytest.approx(joint["agreement"] - control)


def test_methods_share_answers(example):
    service = Service()
    hp.leak(service, example[0][:100], 80, "baseline,milli,joint", **QUICK)
    assert service.asked == 100


def test_noise_for_maps_shows_no_leak(example):
    service = Service(lambda scores, maps: (scores.argmax(1), torch.rand_like(maps)))
    found = hp.leak(service, example[0][:400], 200, **QUICK | {"epochs": 6, "seeds": 2}).to_dict()
    assert found["leak"]["interval"][0] <= 0 <= found["leak"]["interval"][1]
    assert found["verdict"]["headline"] == "No leak was shown."


def test_only_maps_that_can_be_predicted_are_trusted():
    spared, predicted, unrelated = torch.arange(64) % 8 == 0, Trust("cpu"), Trust("cpu")
    for _ in range(200):
        own, shared = torch.rand(64, 8, 8), 3 * torch.eye(8)
        kept = predicted.weigh(own, own + torch.rand_like(own), spared)
        dropped = unrelated.weigh(own + shared, torch.rand_like(own) + shared, spared)
    assert torch.equal(kept, (~spared).float())
    assert not dropped.any()


@pytest.mark.parametrize("builder", ["rise", "lime"])
def test_maps_built_from_scores_are_charged_to_the_budget(example, builder):
    service = Service(lambda scores, maps: scores)
    found = hp.leak(service, example[0][:50], 200, build_maps=builder, poison_scores=True, **QUICK).to_dict()
    assert (found["methods"]["joint"]["queries"], found["settings"]["query_images"]) == (200, 20)
    assert service.asked <= 200 + found["settings"]["evaluation_images"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda scores, maps: (scores * torch.nan, maps), "NaN"),
        (lambda scores, maps: (scores, maps * torch.nan), "NaN"),
        (lambda scores, maps: (scores[1:], maps), "shape"),
        (lambda scores, maps: (scores, maps[:, 0]), "shape"),
        (lambda scores, maps: (scores[:, :3], maps), "changed the shape"),
        (lambda scores, maps: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_answer_is_named_and_paid_answers_are_kept(example, spoil, cause):
    with pytest.raises(hp.InputError, match=f"{cause}.*kept in answers"):
        hp.leak(Service(spoil, after=64), example[0][:100], 80, answers="answers", **QUICK)
    mended = Service()
    hp.leak(mended, example[0][:100], 80, answers="answers", **QUICK)
    assert mended.asked == 100 - 64


def test_two_services_never_share_answers(example):
    asked = []

    def call(address, images):
        asked.extend([address] * len(images))
        return Service()(images)

    for address in ("a", "b", "a"):
        hp.leak(partial(call, address), example[0][:30], answers="answers", **QUICK)
    assert asked == ["a"] * 30 + ["b"] * 30


def test_an_empty_measurement_is_inconclusive_and_overwriting_keeps_its_answers(cli):
    Path("v.py").write_text("def constant(x):\n    return x[:, 0, 0, 0].long() * 0, x[:, 0] * 0\n")
    arguments = "leak", "--victim", "v.py:constant", "--data", "example", "--limit", 30, "--epochs", 1, "--out", "l"
    assert cli(*arguments, "--serve", "none", "--fail-if", "gain>0.02")[0] == 1
    assert failed_checks(results("l")).keys() == {"victim", "copy", "blank-maps"}
    assert results("l")["verdict"]["level"] == "inconclusive"
    assert cli(*arguments, "--serve", "none", "--overwrite")[0] == 0
    assert results("l")["run"]["new_queries"] == 0


def test_overlap_and_too_large_a_budget_are_refused_before_any_query(example):
    service, images = Service(), example[0]
    with pytest.raises(hp.InputError, match="overlap in 5"):
        hp.leak(service, images[:50], evaluation=images[45:60])
    with pytest.raises(hp.InputError, match="needs 8,000 images"):
        hp.leak(service, images[:50], 8000)
    with pytest.raises(hp.InputError, match="coarse"):
        hp.leak(service, images[:50], serve=["course:4"])
    assert service.asked == 0


def test_a_killed_run_resumes_and_the_gate_works(cli, spawn):
    arguments = "leak", "--limit", 160, "--epochs", 12, "--seeds", 2, "--serve", "fgsm,apgd", "--out"
    process, store = spawn(*arguments, "killed"), Path("killed.partial/resume/answers.sqlite")
    wait_for(lambda: store.exists() and store.stat().st_size > 250_000)
    process.kill()
    process.wait()
    assert cli(*arguments, "killed", "--fail-if", "gain>0.9")[0] == 0
    assert cli(*arguments, "whole", "--fail-if", "methods.joint.agreement>0")[0] == 1
    assert without_run(results("killed")) == without_run(results("whole"))
    assert results("killed")["run"]["new_queries"] < results("whole")["run"]["new_queries"]


def test_the_interval_widens_with_disagreement_between_seeds():
    def interval(*shares):
        outcomes = {share: Outcome(None, np.arange(1000) < 1000 * share, None, 0) for share in (0.5, *shares)}
        return difference(outcomes, list(shares), [0.5] * len(shares))[1]

    assert 0 < interval(0.55, 0.55, 0.55)[0] < 0.05
    assert interval(0.5, 0.55, 0.6)[0] < 0


def test_queries_saved_are_read_off_the_curve():
    curve = [{"queries": 1000, "agreement": 0.6}, {"queries": 4000, "agreement": 0.8}]
    assert queries_saved(curve, 0.7) == 2000


def test_the_recommendation_leaks_least_among_the_useful():
    rows = [
        ("raw", 0.05, 1, 0.3),
        ("a", 0.03, 0.8, 0.28),
        ("b", 0.0, 0.3, 0.28),
        ("c", 0.01, 0.8, 0.1),
        ("d", 0.04, 1, 0.3),
    ]
    assert recommend([dict(zip(("setting", "gain", "closeness", "faithfulness"), row)) for row in rows]) == "a"


def test_serving_settings():
    maps = torch.rand(3, 12, 12)
    assert len(serving.protect(maps, "coarse:2")[0].unique()) == 4
    assert serving.protect(maps, "quantised:3").unique().tolist() == [0, 0.5, 1]
    assert serving.protect(maps, "top:0.25").sum((1, 2)).tolist() == [36] * 3
    noisy = serving.protect(maps, "noise:0.3")
    assert 0.05 < (noisy - maps).abs().max() <= 0.3
    assert torch.equal(noisy[1:2], serving.protect(maps[1:2], "noise:0.3"))


def test_poisoned_scores_keep_the_label_and_stay_probabilities():
    scores = (3 * torch.randn(200, 10)).softmax(1)
    served = poisoned(scores)
    assert torch.equal(served.argmax(1), scores.argmax(1))
    assert torch.allclose(served.sum(1), torch.ones(200))
    assert 0.3 < (served - scores).abs().sum(1).max() <= SCORE_EPS + 1e-5
