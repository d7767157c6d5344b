import copy
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import QUICK, Wrapped, failed_checks, results, tiny_cnn, without_run
from torch import nn

import heatproof as hp
from heatproof.auditing.verdict import verdict
from heatproof.data.sources import open_data
from heatproof.metrics.maps import mse


@pytest.fixture(scope="module")
def full_audit(example):
    return hp.audit(hp.load(), example[0][:12], example[1][:12], reference=hp.load())


def test_the_example_is_accurate_and_small(model, example):
    from heatproof.data.sources import EXAMPLE

    with torch.no_grad():
        assert (model(example[0]).argmax(1) == example[1]).float().mean() >= 0.91
    assert sum(path.stat().st_size for path in EXAMPLE.iterdir()) < 5e6


def test_results_have_the_promised_keys_with_null_for_undefined(full_audit):
    found = full_audit.to_dict()
    assert (found["format"], found["kind"], found["verdict"]["level"]) == (1, "audit", "forgeable")
    assert not failed_checks(found)
    for name, figures in found["goals"].items():
        assert (figures["forgeability"] is None) == (figures["fooling_rate"] is None) == ("-targeted" not in name)
        assert figures["deviation"] == pytest.approx(figures["vulnerability"])
        low, high = figures["intervals"]["vulnerability_ssim"]
        assert low <= figures["vulnerability_ssim"] <= high
    assert found["clean"]["fidelity"] == 0


def test_the_worst_case_is_taken_per_image(full_audit):
    by_image, worst = full_audit.samples.groupby("row"), full_audit.to_dict()["worst_case"]
    assert len(full_audit.samples) == 12 * 8
    assert worst["vulnerability"] == pytest.approx(by_image["vulnerability"].max().mean())
    assert worst["fooling_rate"] == pytest.approx(by_image["fooled"].max().mean())
    assert worst["robust_accuracy"] == by_image["correct"].min().mean()


@pytest.mark.parametrize(
    ("change", "level"),
    [
        (lambda r: None, "resisted"),
        (lambda r: r["checks"][0].update(passed=False), "inconclusive"),
        (lambda r: r["settings"].update(recipe="paper"), "inconclusive"),
        (lambda r: r["settings"].update(transfer=True), "inconclusive"),
        (lambda r: r.update(goals={"po": r["goals"]["po"]}), "inconclusive"),
        (lambda r: r["worst_case"]["intervals"].update(unreliable_rate=[0, 0.3]), "inconclusive"),
        (lambda r: r["worst_case"]["intervals"].update(unreliable_rate=[0.15, 0.3]), "partly-forgeable"),
    ],
)
def test_a_model_has_resisted_only_when_nothing_is_in_doubt(full_audit, change, level):
    found = copy.deepcopy(full_audit.to_dict())
    found["worst_case"]["unreliable_rate"], found["worst_case"]["intervals"]["unreliable_rate"] = 0.01, [0, 0.03]
    change(found)
    assert verdict(found)["level"] == level


def test_blank_maps_are_counted_and_never_look_robust(images):
    net = tiny_cnn()
    net[-1].weight.data = -net[-1].weight.data.abs()
    found = hp.audit(net, images, steps=2).to_dict()
    assert found["controls"]["blank_maps"] == 6
    assert found["worst_case"]["vulnerability"] is None
    assert found["worst_case"]["unreliable_rate"] == 1
    assert "blank-maps" in failed_checks(found)


def test_a_constant_map_fails_the_collapse_and_noise_checks(model, images, labels):
    ramp = torch.linspace(0, 1, 28).expand(28, 28)
    found = hp.audit(model, images, labels, "pp-untargeted", explainer=lambda m, x, c: ramp + 0 * x[:, 0], steps=2)
    assert {"collapse", "noise"} <= failed_checks(found.to_dict()).keys()


def test_a_grid_too_coarse_for_the_target_fails_a_check(images):
    net = nn.Sequential(nn.Conv2d(1, 8, 14, 14), *tiny_cnn()[4:])
    assert "2×2" in failed_checks(hp.audit(net, images, goals="pp-targeted", steps=1).to_dict())["resolution"]


def test_an_attack_still_improving_fails_a_check(model, images, labels):
    found = hp.audit(model, images, labels, "pp-targeted", recipe="paper", steps=500, step_size=5e-5, eps=0.1)
    assert "still improving" in failed_checks(found.to_dict())["convergence"]


def test_a_sweep_shows_more_damage_at_larger_eps(model, images, labels):
    record = hp.audit(model, images, labels, "pp-untargeted", steps=6, sweep=[1 / 255, 16 / 255])
    moved = [point["vulnerability"] for point in record.to_dict()["sweep"]]
    assert moved[0] < moved[1] < moved[2]
    assert 'id="sweep"' in hp.write_run(record, "a").read_text()


@pytest.mark.parametrize("explainer", ["mask", "rise", "lime"])
def test_explainers_without_a_gradient_are_labelled_as_transfer(images, labels, explainer):
    from heatproof.explainers.table import get_explainer

    record = hp.audit(
        Wrapped(), images, labels, "pp-untargeted", explainer=get_explainer(explainer, samples=20), steps=2
    )
    assert "by transfer" in record.to_dict()["verdict"]["tried"]
    assert record.to_dict()["worst_case"]["vulnerability"] > 0


def test_saved_pngs_give_the_reported_figures(cli, model):
    assert cli("audit", "--limit", 6, "--goals", "dual-untargeted", "--steps", 6, "--save-images", "--out", "a")[0] == 0
    clean, attacked = open_data("example").sample(6, 0), open_data("a/images/dual-untargeted").read()
    reported = results("a")["goals"]["dual-untargeted"]
    moved = mse(hp.explain(model, attacked), hp.explain(model, clean.read()))
    assert moved.mean().item() == pytest.approx(reported["vulnerability"], abs=1e-6)
    assert (model(attacked).argmax(1) == clean.labels).float().mean().item() == pytest.approx(
        reported["robust_accuracy"]
    )
    assert pd.read_csv("a/samples.csv")["vulnerability"].tolist() == pytest.approx(moved.tolist(), abs=1e-5)


def test_the_same_seed_in_two_processes_gives_the_same_results(cli, spawn):
    arguments = "audit", "--limit", 4, "--steps", 3, "--seed", 5, "--out"
    assert spawn(*arguments, "a").wait() == cli(*arguments, "b")[0] == 0
    assert without_run(results("a")) == without_run(results("b"))


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ("vulnerability>0.001", 1),
        ("vulnerability > 90%", 0),
        ("goals.pp-targeted.robust_accuracy>=0.5", 1),
        ("fidelity>1", 1),
        ("robust_accuracy<0.1", 1),
    ],
)
def test_fail_if_sets_the_exit_status_and_keeps_the_run(cli, condition, status):
    assert cli("audit", "--limit", 4, *QUICK, "--fail-if", condition, "--out", "a")[0] == status
    assert results("a")["kind"] == "audit"


def test_a_gate_cannot_be_passed_by_masking_gradients(cli):
    Path("masked.py").write_text("from helpers import Wrapped\nbuild = lambda: Wrapped(lambda x: x.detach())\n")
    arguments = "--model", "masked.py:build", "--data", "example", "--limit", 4, "--fail-if", "fooling_rate>0.05"
    assert cli("audit", *arguments, *QUICK)[0] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--eps", "8"], "8/255"),
        (["--eps", "0.001"], "too small"),
        (["--eps", "big"], "--eps"),
        (["--goals", "po,pq"], "'pq'"),
        (["--fail-if", "foling_rate>0.1"], "Did you mean 'fooling_rate'"),
        (["--fail-if", "fooling_rate"], "in quotes"),
        (["--model", "resnet20", "--data", "example"], "--weights"),
        (["--model", "example", "--data", "nowhere"], "does not exist"),
        (["--layer", "feature"], "Did you mean 'features'"),
        (["--layer", "linear"], "grid"),
        (["--device", "cuda:99"], "not available"),
        (["--fail-if", "fooling_rate>5"], "Did you mean 5%"),
        (["--limit", "0"], "above 0"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, tmp_path, arguments, cause):
    status, printed = cli("audit", *arguments, "--out", "a")
    assert status == 2
    assert cause in printed
    assert len(printed.strip().splitlines()) == 1
    assert not list(tmp_path.glob("a*"))


def test_a_run_is_replaced_only_on_request_and_only_by_a_whole_one(cli, tmp_path):
    arguments = "audit", "--limit", 4, *QUICK, "--out"
    assert cli(*arguments, "a")[0] == 0
    first = results("a")
    assert cli(*arguments, "a")[0] == cli(*arguments, "a", "--overwrite", "--eps", 8)[0] == 2
    assert results("a") == first
    assert cli(*arguments, "a", "--overwrite", "--seed", 1)[0] == 0
    assert results("a")["settings"]["seed"] == 1
    (tmp_path / "a/notes.txt").touch()
    assert cli(*arguments, "a", "--overwrite")[0] == 2
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").touch()
    assert cli(*arguments, "mine", "--overwrite")[0] == 2
    assert sorted(path.name for path in tmp_path.glob("[am]*")) == ["a", "mine"]


def test_a_run_cannot_replace_its_own_input(cli):
    assert cli("audit", "--limit", 2, *QUICK, "--save-images", "--out", "a")[0] == 0
    status, printed = cli("audit", "--model", "example", "--data", "a/images/pp-targeted", "--out", "a", "--overwrite")
    assert status == 2
    assert "would delete" in printed


def test_report_rebuilds_a_page_and_compares_runs(cli, full_audit):
    page = hp.write_run(full_audit, "a")
    hp.write_run(full_audit, "b")
    original = page.read_text()
    page.unlink()
    assert cli("report", "a")[0] == cli("report", "a", "b", "--out", "both.html")[0] == 0
    assert page.read_text() == original
    assert "2 runs side by side" in Path("both.html").read_text()


def test_help_does_not_import_torch():
    import subprocess
    import sys

    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "heatproof", "audit", "--help"], capture_output=True, text=True
    )
    assert "--fail-if" in run.stdout
    assert " torch" not in run.stderr
