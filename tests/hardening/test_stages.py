"""The search for ε, and going back after a collapse."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, results

import heatproof as hp
from heatproof.data.sources import open_data
from heatproof.defenses.table import DEFENSES
from heatproof.hardening import compare, stages
from heatproof.hardening.harden import fine_tune
from heatproof.training.evaluate import kappa

pytestmark = pytest.mark.slow
SHORT_AUDIT = "--audit-images", 6, "--goals", "po", "--steps", 1


@pytest.fixture
def search(model, images, monkeypatch):
    """Search with these validation accuracies, in turn, from an original at 90%."""

    def run(*accuracies, **options):
        scores = iter(accuracies)
        monkeypatch.setattr("heatproof.hardening.harden.accuracy", lambda *_: 0.9)
        monkeypatch.setattr(stages.StagedTraining, "_accuracy", lambda _: next(scores))
        trained = fine_tune(model, images, epochs=9, **options)
        return trained, [(round(255 * stage.eps, 3), stage.outcome) for stage in trained.record.results.stages]

    return run


def test_eps_follows_the_accuracy_that_is_left_to_spend(search):
    trained, path = search(0.9, 0.85, 0.875, 0.8625, 0.87)
    assert path == [(1, "passed"), (3, "over budget"), (2.25, "passed"), (3.375, "passed"), (3.375, "passed")]
    assert sum(stage.epochs for stage in trained.record.results.stages) == pytest.approx(9)
    assert trained.record.results.trained_eps == pytest.approx(3.375 / 255)


def test_a_larger_budget_buys_a_larger_eps_up_to_the_usual_one(search):
    assert [eps for eps, _ in search(*[0.85] * 5, max_accuracy_drop=0.3)[1]] == [1, 3, 6, 8, 8]
    assert [eps for eps, _ in search(*[0.85] * 5, max_accuracy_drop=0.1)[1]][:3] == [1, 1.5, 2.25]


def test_a_last_stage_over_the_budget_is_taken_back_in_part(search):
    trained, path = search(0.9, 0.8625, 0.8625, 0.875, 0.8, 0.85, 0.88)
    assert path[3:] == [(3, "passed"), (3.6, "over budget"), (3.45, "over budget"), (3.3, "passed")]
    assert trained.record.results.trained_eps == pytest.approx(3.3 / 255)


def test_the_original_comes_back_if_nothing_fits_the_budget(search, model):
    trained, _ = search(*[0.5] * 8)
    assert trained.model.fingerprint() == model.fingerprint()
    assert "more accuracy than the budget" in trained.record.results.setback


def test_a_search_resumes_in_the_stage_where_it_stopped(model, example):
    def harden(**options):
        return hp.harden(model, example[0][:24], epochs=18, max_accuracy_drop=0.9, **options).fingerprint()

    def stop(task, done):
        if done > 0.25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        harden(workdir="w", progress=stop)
    shares = []
    assert harden(workdir="w", progress=lambda _, done: shares.append(done)) == harden()
    assert min(shares) > 0.25


def test_the_audited_eps_is_one_that_the_model_is_held_to(model, example):
    data = open_data(example[0][:40], example[1][:40])
    levels = round(255 * stages.held_eps(model, data, 8 / 255, 0))
    clean = (model(example[0][:40]).argmax(1) == data.labels).sum()
    held, broken = (
        (hp.attack(model, data, goal="po", eps=each / 255, steps=8).predictions == data.labels).sum()
        for each in (levels, levels + 1)
    )
    assert broken < 0.8 * clean <= held


def test_a_model_that_one_grey_level_breaks_is_held_to_no_eps(example):
    def magnified(images):
        return 100 * images - 99 * example[0][:1]

    data = open_data(example[0][:1], example[1][:1])
    assert stages.held_eps(hp.Classifier(Wrapped(magnified)), data, 2 / 255, 0) == 0


@pytest.mark.parametrize("options", [{"eps": 0.01}, {"defense": "trades"}])
def test_a_budget_that_nothing_would_spend_is_refused(model, images, options):
    with pytest.raises(hp.InputError, match="--max-accuracy-drop is for"):
        hp.harden(model, images, max_accuracy_drop=0.1, **options)


def test_the_budget_is_measured_on_test_images_that_the_audit_does_not_use(cli, example, monkeypatch):
    np.savez("test.npz", images=example[0][:12], labels=example[1][:12])
    used = {}
    monkeypatch.setattr(compare, "fine_tune", lambda *a, **k: used.update(budget=k["validation"]) or fine_tune(*a, **k))
    assert cli("harden", "--limit", 20, "--epochs", 1, "--test-data", "test.npz", *SHORT_AUDIT, "--out", "h")[0] == 0
    run, page = hp.open_run("h"), Path("h/report.html").read_text()
    budget = {used["budget"].name(row) for row in range(6)}
    assert len(budget | set(map(str, run.samples["image"]))) == run.results.test.images == 12
    assert run.results.settings.eps == results("h")["training"]["settings"]["eps"] < 8 / 255
    assert "Accuracy against ε" in page and "At 8/255" in page and "may have been trained" not in page


def test_without_test_data_the_page_says_that_the_original_may_know_the_images(cli, example):
    np.savez("d.npz", images=example[0][:30], labels=example[1][:30])
    assert cli("harden", "--model", "example", "--data", "d.npz", "--epochs", 1, *SHORT_AUDIT, "--out", "h")[0] == 0
    assert "may have been trained on them" in results("h")["verdict"]["happened"]


@pytest.mark.parametrize(("defense", "lr"), [("trades", 0.03), ("anchor", 0.5)])
def test_a_collapse_is_undone_and_the_rate_lowered(model, example, defense, lr):
    trained = fine_tune(model, example[0][:64], example[1][:64], defense, eps=0.03, epochs=5, batch_size=16, lr=lr)
    first, *_, last = trained.record.results.stages
    assert (first.outcome, last.outcome) == ("collapsed", "passed") and last.lr < first.lr
    assert kappa(trained.model, open_data(example[0][:64], example[1][:64]), model.device) > 0.25
    assert "collapsed" in trained.record.results.setback


def test_a_defense_that_always_collapses_hands_back_the_original(model, example):
    def ruin(batch, weights):
        batch.setup.model.module.linear.bias.data[0] = 1e4
        return {"nothing": 0 * batch.setup.model(batch.images).sum()}

    defense, data = replace(DEFENSES["pgd-at"], loss=ruin), torch.utils.data.TensorDataset(*(x[:40] for x in example))
    with pytest.warns(UserWarning, match="Every training collapsed"):
        assert hp.harden(model, data, defense=defense, epochs=1).fingerprint() == model.fingerprint()
    record = compare.harden_and_audit(model, data, defense=defense, epochs=1, audit_goals="po", audit_steps=1).record
    assert "gained nothing: this is the original" in hp.write_run(record, "run").read_text()
