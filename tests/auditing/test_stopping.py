"""An audit may stop at any time, and go on after a kill."""

import random
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import results, without_run

import heatproof as hp
from heatproof.cli import terminal
from heatproof.data.sources import open_data
from heatproof.metrics.intervals import rate_interval

SHORT = {"goals": ["po", "pp-untargeted"], "steps": 2, "batch_size": 4}


def test_every_stretch_of_the_order_has_each_class_in_its_share():
    labels = torch.tensor([0] * 60 + [1] * 30 + [2] * 10)
    order = open_data(torch.rand(100, 1, 4, 4), labels).balanced_order(seed=3)
    assert sorted(order.tolist()) == list(range(100))
    assert all(part.bincount().tolist() == [6, 3, 1] for part in labels[order].split(10))


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_stopping_at_the_first_decisive_look_is_wrong_in_under_5_percent_of_runs(share):
    """The true share lies on a verdict's threshold, so any interval that leaves it out gives a wrong verdict."""
    sizes = [8, 16, 32, 48, 64, 80, 112, 144, 192, 240, 304, 384, 480]
    counts = (np.random.default_rng(0).random((1000, sizes[-1])) < share).cumsum(1)[:, np.array(sizes) - 1]

    def wrong(run, sequential):
        intervals = (
            rate_interval(k / n, n, look * sequential or None) for look, (k, n) in enumerate(zip(run, sizes), 1)
        )
        return any(not low <= share <= high for low, high in intervals)

    assert np.mean([wrong(run, True) for run in counts]) <= 0.05 < np.mean([wrong(run, False) for run in counts])


@pytest.mark.slow
def test_a_weak_model_is_decided_on_a_few_images_and_its_figures_are_bounds(model, example):
    record = hp.audit(model, *example, until_decided=True, eps=24 / 255)
    found = record.to_dict()
    assert (found["verdict"]["level"], found["settings"]["images"]) == ("forgeable", 8)
    assert (found["stop"]["bounds"], found["stop"]["planned"]) == (True, len(example[0]))
    assert "every figure is a bound" in found["verdict"]["tried"]
    assert "these are bounds" in hp.write_run(record, "a").read_text()


@pytest.mark.slow
def test_a_run_stops_once_its_gate_is_open(cli):
    arguments = "--goals", "po", "--eps", "1/255", "--until-decided", "--fail-if", "robust_accuracy<0.5", "--out", "a"
    assert cli("audit", *arguments)[0] == 0
    assert results("a")["settings"]["images"] <= 64
    assert results("a")["worst_case"]["intervals"]["robust_accuracy"][0] > 0.5


@pytest.mark.slow
def test_time_and_ctrl_c_end_with_a_true_report(model, example):
    def interrupt(_, done):
        if done > 0.45:
            raise KeyboardInterrupt

    images, labels = example[0][:40], example[1][:40]
    whole = hp.audit(model, images, labels, **SHORT).samples.set_index(["row", "goal"])
    for reason, options in {"interrupt": {"progress": interrupt}, "time": {"time": "0.001s"}}.items():
        record = hp.audit(model, images, labels, **SHORT, **options)
        part = record.samples.set_index(["row", "goal"])
        assert record.results.stop.reason == reason
        assert 8 <= record.results.settings.images == len(part) / 2 < 40
        assert part["vulnerability"].equals(whole.loc[part.index, "vulnerability"])


def test_ctrl_c_writes_the_report_but_is_no_success(cli, monkeypatch):
    def interrupt(_, done):
        if done > 0.45:
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "progress_bar", lambda: nullcontext(interrupt))
    status, _ = cli("audit", "--limit", 40, "--goals", "po", "--steps", 2, "--batch-size", 4, "--out", "a")
    assert status == 130
    assert results("a")["settings"]["images"] < 40


@pytest.mark.slow
def test_ten_kills_end_in_the_same_figures_without_repeating_a_shard(model, example):
    class Killed(BaseException):
        pass

    def kill(*_):
        calls.append(None)
        if len(calls) == moment:
            raise Killed

    images, labels, draw = example[0][:40], example[1][:40], random.Random(0)
    expected, stored = hp.audit(model, images, labels, **SHORT), {}
    for _ in range(10):
        calls, moment = [], draw.randint(1, 5) + len(stored) * (len(stored) < 4)
        with pytest.raises(Killed):
            hp.audit(model, images, labels, workdir="kept", progress=kill, **SHORT)
        now = {path: path.stat().st_mtime_ns for path in Path("kept").glob("*.npz")}
        assert stored.items() <= now.items()
        stored = now
    assert stored
    min(stored).write_bytes(b"damaged")
    found = hp.audit(model, images, labels, workdir="kept", **SHORT)
    assert without_run(found.to_dict()) == without_run(expected.to_dict())
    assert found.samples.equals(expected.samples)
    assert all(np.array_equal(found.pictures[name], picture) for name, picture in expected.pictures.items())
    other = hp.audit(model, images, labels, workdir="kept", eps=2 / 255, **SHORT)
    assert other.results.worst_case["vulnerability"] < found.results.worst_case["vulnerability"]


@pytest.mark.slow
def test_the_radius_is_where_an_attack_first_succeeds(model, images):
    record = hp.audit(model, images, goals=["ep", "pp-untargeted"], radius=True, steps=16)
    radii, curve = record.samples.groupby("row")["stable_radius"].first(), record.results.radius["stable"]
    assert curve.eps == pytest.approx([level / 255 for level in range(1, 9)])
    assert curve.broken == pytest.approx([(radii <= eps + 1e-6).mean() for eps in curve.eps])
    direct = hp.attack(model, images, goal="pp-untargeted", eps=4 / 255, steps=8).success.float().mean().item()
    assert curve.broken[0] < direct <= curve.broken[3] + 0.2
    assert 'id="radius"' in hp.write_run(record, "a").read_text()


@pytest.mark.slow
def test_explainers_are_compared_and_a_tied_one_is_preferred(model, example):
    record = hp.audit(hp.load(layer="features.3"), example[0][:16], goals="po", explainer="gradcam++,gradcam", steps=1)
    assert list(record.results.compared) == ["gradcam++", "gradcam"]
    assert "gradcam fared best" in record.results.verdict.next
    hp.write_run(record, "a")
    assert "| gradcam++ |" in Path("a/summary.md").read_text()


@pytest.mark.slow
def test_a_limit_takes_each_class_in_its_share(model, example):
    rows = torch.cat([(example[1] == label).nonzero()[:30, 0] for label in (1, 8)])
    for seed in range(4):
        found = hp.audit(model, example[0][rows], example[1][rows], "po", steps=1, limit=4, seed=seed)
        assert found.samples["label"].value_counts().tolist() == [2, 2]
