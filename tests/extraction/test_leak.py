import shutil
import sqlite3
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import failed_checks, results, wait_for, without_run
from PIL import Image

import heatproof as hp
from heatproof import serving
from heatproof.extraction.countermeasures import SCORE_EPS, poisoned
from heatproof.extraction.experiment import set_up
from heatproof.extraction.joint import Trust
from heatproof.extraction.methods import METHODS
from heatproof.extraction.prices import queries_saved
from heatproof.extraction.statistics import agreement_interval, gain_interval
from heatproof.extraction.verdict import recommend
from heatproof.results.gate import closing_reasons, parse_conditions
from heatproof.results.leak import Served, figure_ranges
from heatproof.results.record import Check, Figures
from heatproof.runtime.plugins import import_object
from heatproof.settings.leak import LeakSettings
from heatproof.systems.answers import PROBES
from heatproof.systems.service import BudgetSpent

STORED = Path(__file__).parent / "stored"
QUICK = {"epochs": 1, "seeds": 1, "serve": [], "budgets": []}


class Service:
    """Counts what it is asked, and can spoil its replies from some query on."""

    def __init__(self, spoil=None, after=0):
        self.model, self.asked, self.spoil, self.after = hp.load(), 0, spoil, after

    def __call__(self, images):
        reply = self.model(images).softmax(1).detach(), hp.explain(self.model, images)
        self.asked += len(images)
        return self.spoil(*reply) if self.spoil and self.asked > self.after else reply


def test_the_adversary_is_served_only_what_it_should_be_and_within_its_budget(example, images):
    adversary = set_up(Service(), example[0][:20], None, LeakSettings(explainer=None), None).adversary(10, None)
    bought = adversary.ask(images)
    assert (bought.scores, bought.maps, adversary.budget.spent) == (None, None, 6)
    with pytest.raises(BudgetSpent):
        adversary.ask(images)


@pytest.mark.slow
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


@pytest.mark.slow
def test_methods_share_answers(example):
    service = Service()
    hp.leak(service, example[0][:100], 80, "baseline,milli,joint", **QUICK)
    assert service.asked == 100


@pytest.mark.slow
def test_noise_for_maps_raises_no_alarm(example):
    service = Service(lambda scores, maps: (scores.argmax(1), torch.rand_like(maps)))
    found = hp.leak(service, example[0][:200], 100, **QUICK | {"epochs": 4, "seeds": 2}).to_dict()
    assert found["leak"]["interval"][0] <= 0
    assert found["verdict"]["level"] == "inconclusive" or found["positive_control"]["found"]


def test_only_maps_that_can_be_predicted_are_trusted():
    spared, predicted, unrelated = torch.arange(64) % 8 == 0, Trust("cpu"), Trust("cpu")
    for _ in range(200):
        own, shared = torch.rand(64, 8, 8), 3 * torch.eye(8)
        kept = predicted.weigh(own, own + torch.rand_like(own), spared)
        dropped = unrelated.weigh(own + shared, torch.rand_like(own) + shared, spared)
    assert torch.equal(kept, (~spared).float())
    assert not dropped.any()


@pytest.mark.parametrize("builder", ["rise", "lime"])
@pytest.mark.slow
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
@pytest.mark.slow
def test_a_bad_answer_is_named_and_paid_answers_are_kept(example, spoil, cause):
    with pytest.raises(hp.InputError, match=f"{cause}.*kept in answers"):
        hp.leak(Service(spoil, after=20), example[0][:100], 80, answers="answers", **QUICK)
    mended = Service()
    hp.leak(mended, example[0][:100], 80, answers="answers", **QUICK)
    assert mended.asked == 100 - 20 + PROBES


@pytest.mark.slow
def test_two_services_never_share_answers(example):
    asked = []

    def call(address, images):
        asked.extend([address] * len(images))
        return Service()(images)

    for address in ("a", "b", "a"):
        hp.leak(partial(call, address), example[0][:30], answers="answers", **QUICK)
    assert asked == ["a"] * 30 + ["b"] * 30 + ["a"] * PROBES


@pytest.mark.slow
def test_an_empty_measurement_is_inconclusive_and_overwriting_keeps_its_answers(cli):
    Path("v.py").write_text("def constant(x):\n    return x[:, 0, 0, 0].long() * 0, x[:, 0] * 0\n")
    arguments = "leak", "--victim", "v.py:constant", "--data", "example", "--limit", 30, "--epochs", 1, "--out", "l"
    arguments += "--seeds", 2
    assert cli(*arguments, "--serve", "none", "--fail-if", "gain>0.02")[0] == 1
    assert failed_checks(results("l")).keys() == {"victim", "copy", "blank-maps", "positive-control"}
    assert results("l")["verdict"]["level"] == "inconclusive"
    assert cli(*arguments, "--serve", "none", "--overwrite")[0] == 0
    assert results("l")["run"]["new_queries"] == PROBES


def test_overlap_and_too_large_a_budget_are_refused_before_any_query(example):
    service, images = Service(), example[0]
    with pytest.raises(hp.InputError, match="overlap in 5"):
        hp.leak(service, images[:50], evaluation=images[45:60])
    with pytest.raises(hp.InputError, match="needs 8,000 images"):
        hp.leak(service, images[:50], 8000)
    with pytest.raises(hp.InputError, match="coarse"):
        hp.leak(service, images[:50], serve=["course:4"])
    assert service.asked == 0


@pytest.mark.slow
def test_a_killed_run_resumes_and_the_gate_works(cli, spawn):
    arguments = "leak", "--limit", 160, "--epochs", 12, "--seeds", 2, "--budgets", 16, "--serve", "fgsm,apgd", "--out"
    process, store = spawn(*arguments, "killed"), Path("killed.partial/resume/answers.sqlite")
    wait_for(lambda: store.exists() and store.stat().st_size > 250_000)
    process.kill()
    process.wait()
    assert cli(*arguments, "killed", "--fail-if", "methods.joint.agreement<0.01")[0] == 0
    assert cli(*arguments, "whole", "--fail-if", "methods.joint.agreement>0")[0] == 1
    assert without_run(results("killed")) == without_run(results("whole"))
    assert results("killed")["run"]["new_queries"] < results("whole")["run"]["new_queries"]


def test_the_interval_widens_with_disagreement_between_seeds():
    def interval(*shares):
        return gain_interval(np.arange(1000) < 1000 * np.array(shares)[:, None], np.arange(1000) < 500)

    assert 0 < interval(0.55, 0.55, 0.55)[0] < 0.05
    assert interval(0.5, 0.55, 0.6)[0] < 0


def test_intervals_stay_inside_their_range_and_agreements_have_them():
    agrees = np.array([[True] * 4, [True, True, True, False]])
    assert gain_interval(agrees, ~agrees)[1] == -gain_interval(~agrees, agrees)[0] == 1
    assert agreement_interval(agrees) == (0, 1)
    assert agreement_interval(np.tile(np.arange(100) < 80, (3, 1))) == pytest.approx((0.711, 0.867), abs=1e-3)


def closed(condition, gain=0.0, interval=(-0.01, 0.01), seeds=3, method="joint", checks=()):
    found = hp.open_run(Path(__file__).parents[1] / "format-1" / "leak").results
    found.leak.gain, found.leak.interval, found.leak.method, found.checks = gain, interval, method, list(checks)
    found.settings.seeds, found.settings.evaluation_images = seeds, 100
    return " ".join(closing_reasons(parse_conditions([condition], figure_ranges(["joint"])), found))


def test_the_gate_opens_only_on_a_valid_run_whose_whole_interval_is_safe():
    assert closed("gain>0.02") == ""
    assert "About 281 seeds and 9,345 evaluation images" in closed("gain>0.02", 0.011, (-0.076, 0.098))
    assert "Use --seeds 3" in closed("gain>0.02", seeds=1)
    assert "copy check failed" in closed("gain>0.02", checks=[Check(name="copy", passed=False, message="")])
    blind = [Check(name="positive-control", passed=False, message="", bears_on=["leak"])]
    assert "positive-control check failed" in closed("gain>0.02", checks=blind)
    assert "Add joint" in closed("gain>0.02", method="set")
    assert "undefined" in closed("gain>0.02", None, (None, None), method=None)


def test_the_advice_never_asks_for_more_seeds_than_are_allowed():
    assert "seeds" not in closed("gain>0.02", 0.011, (-0.076, 0.098), seeds=24)


@pytest.mark.parametrize("figure", ["agreement", "control_agreement"])
def test_a_gate_on_agreement_judges_the_best_copy_at_any_budget(figure):
    def point(queries, value):
        ends = dict.fromkeys(("agreement", "no_map_agreement"), (value - 0.01, value + 0.01))
        return Figures.of(queries=queries, agreement=value, no_map_agreement=value, intervals=ends)

    found = hp.open_run(Path(__file__).parents[1] / "format-1" / "leak").results
    found.checks, found.settings.seeds, found.leak.intervals = [], 3, {figure: (0.59, 0.61)}
    found.leak.queries, found.leak.agreement, found.leak.control_agreement = 16, 0.6, 0.6
    found.methods["joint"].curve = [point(16, 0.6), point(64, 0.95)]
    conditions = parse_conditions([f"{figure}>0.9", f"{figure}>0.97"], figure_ranges(["joint"]))
    assert closing_reasons(conditions, found) == [f"{figure}>0.9: leak.{figure} is 0.95."]


@pytest.mark.slow
def test_a_gate_on_agreement_can_open_without_maps(cli):
    arguments = "leak", "--limit", 200, "--epochs", 20, "--explainer", "none", "--methods", "baseline", "--out", "l"
    assert cli(*arguments, "--budgets", "none", "--fail-if", "methods.baseline.agreement<0.01")[0] == 0
    figures = results("l")["methods"]["baseline"]
    assert 0.3 < figures["intervals"]["agreement"][0] < figures["agreement"] < figures["intervals"]["agreement"][1]
    assert results("l")["leak"]["gain"] is None


@pytest.mark.parametrize("option", ["--seeds", "--epochs", "--map-queries", "--pretrain-epochs", "--queries"])
def test_a_billion_is_refused(cli, option):
    status, printed = cli("leak", "--limit", 20, option, 10**9)
    assert (status, option in printed) == (2, True)


def test_a_window_reaches_the_adversarys_images():
    Path("scans").mkdir()
    for number in range(20):
        Image.fromarray(np.full((8, 8), 1000 + number, np.uint16)).save(f"scans/{number}.png")
    pool = set_up(Service(), "scans", None, LeakSettings(window=(0, 2000)), None).pool
    assert pool.read().mean() == pytest.approx(0.505, abs=0.01)


def test_a_full_disk_gives_one_message(cli, monkeypatch):
    def small(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.execute("pragma max_page_count = 4")
        return database

    monkeypatch.setattr(sqlite3, "connect", small)
    status, printed = cli("leak", "--limit", 30, "--out", "l")
    assert (status, printed.count("Error"), "disk is full" in printed) == (2, 1, True)


@pytest.mark.slow
def test_two_explainers_of_one_name_do_not_share_answers(model, example):
    def served(sign):
        def explain(model, images, classes):
            return 1 + sign * images[:, 0]

        return hp.leak(model, example[0][:30], explainer=explain, answers="answers", **QUICK).pictures["victim.maps"]

    first, second, again = served(1), served(-1), served(1)
    assert np.abs(first.astype(int) + second - 255).max() <= 2
    assert np.array_equal(first, again)


@pytest.mark.slow
def test_answers_that_release_0_3_1_stored_are_reused(example):
    shutil.copytree(STORED, "answers")
    serve = import_object("answers/victim.py:serve")
    found = hp.leak(serve, example[0][:30], answers="answers", **QUICK).to_dict()
    assert found["run"]["new_queries"] == PROBES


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
    names = "setting", "gain", "closeness", "faithfulness"
    assert recommend([Served.model_construct(**dict(zip(names, row))) for row in rows]) == "a"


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


@pytest.mark.slow
def test_one_label_of_a_multi_label_model_can_be_the_victim(model, example):
    found = hp.leak(model, example[0][:30], evaluation=example[0][30:40], label=1, **QUICK)
    assert dict(found.results.settings)["classes"] == 2
