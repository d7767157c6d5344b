from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import QUICK, Wrapped, failed_checks, results, tiny_cnn, without_run
from torch import nn

import heatproof as hp
from heatproof.data.sources import open_data
from heatproof.metrics.figures import FIGURES
from heatproof.metrics.maps import mse

pytestmark = pytest.mark.slow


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
    found = hp.audit(net, images, goals="pp-targeted", target="square", steps=1).to_dict()
    assert "proves nothing" in failed_checks(found)["resolution"]


def test_an_attack_still_improving_fails_a_check(model, images, labels):
    found = hp.audit(model, images, labels, "pp-targeted", recipe="paper", steps=500, step_size=5e-5, eps=0.1)
    assert "still improving" in failed_checks(found.to_dict())["convergence"]


def test_a_sweep_shows_more_damage_at_larger_eps(model, images, labels):
    record = hp.audit(model, images, labels, "pp-untargeted", steps=6, sweep=[1 / 255, 16 / 255])
    moved = [point["vulnerability"] for point in record.to_dict()["sweep"]]
    assert moved[0] < moved[1] < moved[2]
    assert 'id="sweep"' in hp.write_run(record, "a").read_text()


def test_an_explainer_without_a_gradient_is_labelled_as_transfer(images, labels):
    from heatproof.explainers.table import get_explainer

    method = get_explainer("mask", samples=20)
    found = hp.audit(Wrapped(), images, labels, "pp-untargeted", explainer=method, steps=8, queries=20).to_dict()
    assert "by transfer" in found["verdict"]["tried"]
    assert found["verdict"]["answers"]["stable"]["holds"] is not True
    assert found["goals"]["pp-untargeted"]["vulnerability"] > 1.5 * found["controls"]["noise"]["vulnerability"] > 0


def test_saved_pngs_give_the_reported_figures(cli, model):
    assert cli("audit", "--limit", 6, "--goals", "dual-untargeted", "--steps", 6, "--save-images", "--out", "a")[0] == 0
    clean, attacked = open_data("example").sample(6, 0, balanced=True), open_data("a/images/dual-untargeted").read()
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


@pytest.mark.parametrize(("condition", "status"), [("vulnerability>0.001", 1), ("blank_maps > 2", 0)])
def test_fail_if_sets_the_exit_status_and_keeps_the_run(cli, condition, status):
    assert cli("audit", "--limit", 4, *QUICK, "--fail-if", condition, "--out", "a")[0] == status
    assert results("a")["kind"] == "audit"


def test_intervals_lie_inside_their_figures_range(full_audit):
    found = full_audit.results
    for figures in (found.clean, found.worst_case, found.controls.noise, *found.goals.values()):
        for name, (low, high) in figures.intervals.items():
            assert FIGURES[name].range[0] <= low <= figures[name] <= high <= FIGURES[name].range[1]


def test_a_stored_run_opens_as_it_was_with_one_type_a_column(full_audit):
    hp.write_run(full_audit, "a")
    assert set(pd.read_csv("a/samples.csv", dtype=str)["success"]) == {"0", "1"}
    opened = hp.open_run("a")
    assert opened.to_dict() == full_audit.to_dict()
    assert opened.pictures.keys() == full_audit.pictures.keys()
    pd.testing.assert_frame_equal(
        opened.samples, full_audit.samples, check_dtype=False, check_categorical=False, atol=1e-5
    )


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
        (["--limit", "0"], "--limit must be greater than 0"),
        (["--steps", "1000000000"], "100000"),
        (["--eps", "1e999999999"], "finite"),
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
