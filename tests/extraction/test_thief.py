"""The pretrained thief, the curve and the positive control. The bundled model stands in for a public backbone."""

from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import failed_checks, results

import heatproof as hp
from heatproof.data.preprocessing import Preprocessing
from heatproof.data.sources import open_data
from heatproof.extraction import backbones
from heatproof.extraction.copies import Copy
from heatproof.extraction.curve import Point
from heatproof.extraction.experiment import set_up
from heatproof.extraction.features import Features
from heatproof.extraction.prices import prices
from heatproof.extraction.selection import choose_queries
from heatproof.extraction.statistics import clearly_beats, gain_interval
from heatproof.models.zoo import build
from heatproof.results.gate import closing_reasons, parse_conditions
from heatproof.results.leak import figure_ranges
from heatproof.results.record import Figures
from heatproof.runtime.progress import silent
from heatproof.settings.leak import DEFAULT_BACKBONES, LeakSettings


def gate(condition, found):
    return closing_reasons(parse_conditions([condition], figure_ranges(["joint"])), found.results)


def colour_service(images):
    return images.mean((2, 3)).argmax(1), images[:, 0]


@pytest.mark.slow
def test_the_command_prices_a_copy_from_a_backbone(cli):
    arguments = "--backbone", "example", "--queries", 128, "--eval-images", 100, "--seeds", 2, "--serve", "coarse:2"
    status, printed = cli("leak", *arguments, "--out", "l")
    found, page = results("l"), hp.open_run("l")
    assert (status, "Rate limit" in printed, page.to_dict()) == (0, True, found)
    assert [point["queries"] for point in found["methods"]["joint"]["curve"]] == [16, 32, 64, 128]
    assert found["copies"].keys() == {"probe on example", "fine-tuned example"}
    assert min(copy["agreement"] for copy in found["copies"].values()) > 0.7
    assert [price["agreement"] for price in found["prices"]] == [0.8, 0.9, 0.95]
    assert found["settings"]["unlabelled_images"] > 64
    assert found["run"]["command"].startswith("heatproof leak --backbone example")
    assert "| Agreement | Queries with maps" in Path("l/summary.md").read_text()


@pytest.mark.slow
def test_true_maps_are_a_leak_and_a_service_is_asked_no_more_than_the_budget(model, example):
    asked = []

    def service(images):
        asked.append(len(images))
        return model(images).argmax(1), hp.explain(model, images)

    found = hp.leak(service, example[0][:200], 32, evaluation=example[0][200:], backbone="example", serve=[])
    assert sum(asked) == 32 + 2000
    assert (found.results.verdict.level, found.results.positive_control) == ("leak", None)
    assert gate("gain>0", found)


@pytest.mark.slow
def test_an_all_clear_needs_the_planted_leak_found_and_a_narrow_interval(model, example):
    def service(images):
        return model(images).argmax(1), torch.rand_like(images[:, 0])

    def run(**options):
        options = {"evaluation": example[0][200:], "backbone": "example", "serve": [], "answers": "a"} | options
        return hp.leak(service, example[0][:200], **options)

    clear = run(queries=100, budgets=[16], min_gain=0.1)
    assert clear.results.positive_control.size > clear.results.positive_control.interval[0] > 0
    assert clear.results.verdict.headline == "No leak was shown."
    assert not gate("gain>0.1", clear)

    wide = run(queries=100, budgets=[16], min_gain=0.001, max_seeds=6)
    assert wide.results.verdict.level == "inconclusive"
    assert wide.results.methods["joint"].curve[0]["seeds"] == 6

    blind = run(queries=8, seeds=2, min_gain=0.9)  # the planted maps are then the copy's own
    assert blind.results.leak.interval[1] < 0.9
    assert "positive-control" in failed_checks(blind.to_dict())
    assert blind.results.verdict.level == "inconclusive"
    assert gate("gain>0.9", blind)


@pytest.mark.slow
def test_without_a_backbone_the_headline_says_so_and_no_gate_opens(monkeypatch):
    def offline(name, shape):
        raise hp.InputError(f"Could not load {name}: no network")

    monkeypatch.setattr(backbones, "_load", offline)
    images, quick = torch.rand(30, 3, 8, 8), {"epochs": 1, "seeds": 2, "serve": [], "budgets": []}
    found = hp.leak(colour_service, images, **quick)
    assert "backbone could not be had" in found.results.verdict.headline
    assert "backbone check failed" in gate("methods.joint.agreement<0.001", found)[0]
    with pytest.raises(hp.InputError, match="In --backbone"):
        hp.leak(colour_service, images, backbone="timm:mine", **quick)


@pytest.mark.parametrize(
    ("shape", "named", "expected", "size"),
    [
        ((3, 32, 32), None, ["timm:mine", *DEFAULT_BACKBONES], (160, 160)),
        ((3, 100, 128), None, ["timm:mine", *DEFAULT_BACKBONES], (100, 128)),
        ((3, 448, 224), "timm:other", ["timm:other"], (224, 112)),
        ((3, 32, 32), "none", [], None),
        ((1, 28, 28), None, [], None),
    ],
)
@pytest.mark.slow
def test_which_backbones_are_tried_and_at_what_size(monkeypatch, shape, named, expected, size):
    monkeypatch.setattr(backbones, "_load", lambda *_: build({"name": "small-cnn"}, False))
    victim = build({"name": "small-cnn", "channels": shape[0]}, False)
    victim.architecture = {"name": "timm:mine"}
    experiment = set_up(victim, torch.rand(10, *shape), None, LeakSettings(backbone=named), None)
    experiment.model = hp.Classifier(victim.module)  # as a large job's faster copy, which has no name
    found = backbones.open_backbones(experiment).found
    assert [(each.name, each.preprocessing.size) for each in found] == [(name, size) for name in expected]


@pytest.mark.slow
def test_a_transformer_gives_its_class_token_too_and_its_cells_still_average_to_the_features():
    model = build({"name": "timm:test_vit", "size": (32, 32), "classes": 2}, False).eval()
    images = open_data(torch.rand(12, 3, 32, 32))
    found = Features(backbones.Backbone("vit", model, Preprocessing((32, 32))), images, images, silent)
    assert found.pooled.shape == (24, 2 * model.module.embed_dim)
    torch.testing.assert_close(found.cells(torch.arange(24)).mean((1, 2)), found.pooled)


def test_queries_cover_every_cluster_first_and_then_seek_the_boundary():
    clusters = torch.arange(400) % 8
    features = torch.eye(8)[clusters] + 0.05 * torch.randn(400, 8)
    assert len(clusters[choose_queries(features, 8, clusters.__getitem__, 0)].unique()) == 8
    features = torch.randn(600, 4)
    rows = choose_queries(features, 128, lambda rows: (features[rows, 0] > 0).long(), 0)
    assert len(rows.unique()) == 128
    assert features[rows[64:], 0].abs().mean() < 0.4 * features[:, 0].abs().mean()


def test_a_copy_is_chosen_only_on_queries_that_both_held_out():
    holder = np.array([1.0, 1, 1, 1, 0, 0, 0, 1])
    assert clearly_beats(np.array([np.nan] * 4 + [1.0] * 4), holder)
    assert not clearly_beats(np.array([1.0] * 4 + [np.nan] * 4), holder)
    assert not clearly_beats(np.full(8, np.nan), holder)


@pytest.mark.parametrize(("right", "chosen"), [(4, "kept"), (5, "kept"), (3, "first")])
def test_without_maps_the_kept_copy_stays_unless_it_does_worse(right, chosen):
    first, kept = Copy("first", None), Copy("kept", None)
    trials = MagicMock(queries=8, **{"copies.return_value": [first, kept]})
    trials.fitted = lambda trial: MagicMock(held_out=(torch.arange(8) < (right if trial.copy == kept else 4)).float())
    assert Point(trials, "joint", kept, 8, range(1)).without_maps().copy.name == chosen


@pytest.mark.parametrize(("others", "expected"), [(0.4, 0.6), (0.8, 0.8)])
def test_the_figure_without_maps_is_never_below_the_copys_own_control(others, expected):
    kept, other = Copy("kept", None), Copy("other", None)
    trials = MagicMock(queries=8, **{"copies.return_value": [kept, other]})
    trials.fitted = lambda trial: MagicMock(held_out=(torch.arange(8) < (2 if trial.copy == kept else 5)).float())
    trials.agrees = lambda trial: np.arange(10) < 10 * (0.6 if trial.copy == kept else others)
    assert Point(trials, "joint", kept, 8, range(1)).agrees_without_maps().mean() == expected


def test_testing_several_budgets_raises_the_bar_for_an_alarm():
    real, control = np.tile(np.arange(1000) < 505, (3, 1)), np.tile(np.arange(1000) < 500, (3, 1))
    assert gain_interval(real, control, 8)[0] < 0 < gain_interval(real, control)[0]


def test_prices_and_rate_limits_are_read_off_the_curve():
    def point(queries, **shares):
        return Figures.of(queries=queries, **shares, intervals={k: (v - 0.03, v + 0.03) for k, v in shares.items()})

    rows = (16, 0.7, 0.6), (64, 0.9, 0.7), (256, 0.93, 0.9)
    found = prices([point(q, agreement=real, no_map_agreement=none) for q, real, none in rows], True)
    assert [(each.with_maps, each.without_maps) for each in found] == [(32, 128), (64, 256), (None, None)]
    assert [(each.rate_limit, each.rate_limit_without_maps) for each in found] == [(16, 64), (16, 64), (64, 256)]
    noisy = [point(queries, agreement=share) for queries, share in ((16, 0.6), (64, 0.7), (256, 0.75))]
    noisy[1].intervals["agreement"] = 0.4, 1.0
    assert prices(noisy, False)[0].rate_limit == 256
