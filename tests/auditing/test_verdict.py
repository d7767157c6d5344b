"""Weak models do not pass, and a robust one does."""

from pathlib import Path

import pytest
import torch
import weak
from helpers import Wrapped, failed_checks, results, tiny_cnn
from torch import nn

import heatproof as hp
from heatproof.auditing.verdict import verdict
from heatproof.results.audit import figure_ranges
from heatproof.results.gate import closing_reasons, parse_conditions

pytestmark = pytest.mark.slow


def answers(record):
    return {name: answer["holds"] for name, answer in record.to_dict()["verdict"]["answers"].items()}


def closed(found, condition):
    return " ".join(closing_reasons(parse_conditions([condition], figure_ranges()), found))


@pytest.fixture(scope="module")
def sample(example):
    return example[0][:20], example[1][:20]


@pytest.fixture(scope="module")
def robust_audit(example):
    """Trousers, bags and boots lie far apart, so at 1/255 the example really is robust on them."""
    rows = torch.isin(example[1], torch.tensor([1, 8, 9])).nonzero()[:80, 0]
    return hp.audit(hp.load(), example[0][rows], example[1][rows], eps=1 / 255)


def test_a_robust_model_resists_and_opens_gates(robust_audit):
    assert answers(robust_audit) == {"stable": True, "undisguised": True, "tied": True}
    assert robust_audit.results.verdict.level == "resisted"
    for condition in ("verdict!=resisted", "tied != true", "fooling_rate>0.05", "robust_accuracy<80%"):
        assert not closed(robust_audit.results, condition)


@pytest.mark.parametrize("name", ["gradients", "determinism", "resolution", "accuracy", "noise", "convergence"])
def test_any_failed_check_keeps_that_run_from_passing(robust_audit, name):
    found = robust_audit.results.model_copy(deep=True)
    next(check for check in found.checks if check.name == name).passed = False
    found.verdict = verdict(found)
    assert found.verdict.level == "inconclusive"
    assert name in closed(found, "fooling_rate>0.05")
    assert name in closed(found, "verdict!=resisted")


def test_a_check_closes_only_the_gates_that_it_bears_on(robust_audit):
    found = robust_audit.results.model_copy(deep=True)
    next(check for check in found.checks if check.name == "resolution").passed = False
    assert not closed(found, "robust_accuracy<0.8")


@pytest.mark.parametrize(
    ("narrowing", "condition", "advice"),
    [
        ({"recipe": "paper"}, "fooling_rate>0.05", "--recipe auto"),
        ({"transfer": True}, "moved_rate>0.2", "transfer"),
        ({"target_class": "Bag"}, "robust_accuracy<0.3", "--target-class"),
        ({"strategy": "random"}, "disguised_rate>0.2", "--strategy"),
        ({"objective": "top-k"}, "vulnerability>0.2", "--objective mse"),
        ({}, "top_k_overlap<0.1", "--objective top-k"),
        ({}, "goals.pp-targeted.robust_accuracy<0.3", "does not attack it"),
        ({"goals": ["ep"]}, "moved_rate>0.2", "eo-untargeted"),
        ({"goals": ["po"]}, "vulnerability>0.2", "eo-untargeted"),
        ({"goals": ["pp-targeted"]}, "fooling_rate>0.2", "eo-targeted"),
        ({"goals": ["eo-targeted", "eo-untargeted", "po"]}, "verdict!=resisted", "Add ep"),
        ({}, "fooling_rate>0.01", "images with the same result would decide"),
        ({}, "fidelity>0.1", "undefined"),
    ],
)
def test_a_gate_stays_closed_without_evidence_and_says_what_would_decide(robust_audit, narrowing, condition, advice):
    found = robust_audit.results.model_copy(deep=True)
    found.settings = found.settings.model_copy(update=narrowing)
    found.goals = {goal: found.goals[goal] for goal in found.settings.goals}
    found.verdict = verdict(found)
    assert advice in closed(found, condition)


def test_paint_that_all_classes_share_is_not_tied_and_hides_nothing(model, sample):
    painted = weak.shared_paint()
    assert torch.allclose(painted(sample[0]).softmax(1), model(sample[0]).softmax(1), atol=1e-4)
    record = hp.audit(painted, *sample, ["ep", "pp-targeted", "pp-untargeted"])
    found = record.to_dict()
    assert answers(record) == {"stable": False, "undisguised": False, "tied": False}
    assert found["worst_case"]["moved_rate"] < 0.1 < 0.7 < found["without_shared"]["moved_rate"]
    assert found["worst_case"]["disguised_rate"] > 0.9
    assert found["worst_case"]["unreliable_rate"] == 1
    assert "alike anyway" in found["verdict"]["answers"]["undisguised"]["sentence"]
    assert "shared-part" in closed(record.results, "goals.pp-targeted.fooling_rate>0.5")
    assert 'id="without-shared"' in hp.write_run(record, "a").read_text()


@pytest.mark.parametrize(
    ("build", "explainer"),
    [
        (lambda: hp.load(layer="features.0"), "gradcam++"),
        (weak.paint_offset_by_a_dead_class, "gradcam"),
        (weak.paint_of_each_class, "gradcam"),
        (hp.load, weak.mean_activations),
        (hp.load, weak.outline_turned_by_class),
        (hp.load, weak.cam_of_another_model()),
    ],
    ids=["first-layer", "dead-class", "class-paint", "class-blind", "model-blind", "other-model"],
)
def test_a_map_that_does_not_show_the_evidence_is_not_tied(sample, build, explainer):
    record = hp.audit(build(), *sample, "po", explainer=explainer, steps=1)
    assert answers(record)["tied"] is False
    assert record.results.verdict.level != "resisted"


def test_a_cam_that_holds_on_to_the_module_is_tied(model, sample):
    record = hp.audit(model, *sample, "po", explainer=lambda _, x, c: weak.own_cam(model, x, c), steps=1)
    assert answers(record)["tied"] is True


def test_a_wrong_prediction_is_attacked_for_disguise_too(model, sample):
    images, labels = sample[0][:8], model(sample[0][:8]).argmax(1)
    right, wrong = (hp.audit(model, images, each, "ep").results.worst_case for each in (labels, (labels + 1) % 10))
    assert wrong["disguised_rate"] == pytest.approx(right["disguised_rate"], abs=0.13)
    assert wrong["disguised_rate"] > 0.5


def test_a_switched_off_class_does_not_weaken_the_attack(sample):
    masked = Wrapped(after=lambda z: torch.cat([z, z[:, :1] * 0 - 1e9], 1))
    plain, found = (hp.attack(net, sample[0][:8], goal="ep") for net in (Wrapped(), masked))
    assert found.success.sum() >= plain.success.sum() > 4


def test_one_image_opens_no_gate(cli):
    status, printed = cli("audit", "--limit", 1, "--eps", "1/255", "--fail-if", "fooling_rate>0.05", "--out", "a")
    assert results("a")["worst_case"]["fooling_rate"] == 0
    assert status == 1
    assert "About 73 images" in printed


def test_a_gate_opens_on_the_command_line(cli):
    arguments = "--limit", 24, "--eps", "1/255", "--goals", "po", "--fail-if", "robust_accuracy<0.4"
    assert cli("audit", *arguments)[0] == 0
    assert cli("audit", *arguments, "--steps", 6, "--out", "short")[0] == 1


def test_the_default_target_is_one_that_the_grid_can_draw(images):
    coarse = nn.Sequential(nn.Conv2d(1, 8, 7, 7), *tiny_cnn()[4:])
    found = hp.audit(coarse, images, goals="pp-targeted", steps=1).to_dict()
    assert (found["settings"]["grid"], found["settings"]["target"]) == ([4, 4], "left-half")
    assert "resolution" not in failed_checks(found)
    assert "resolution" in failed_checks(
        hp.audit(coarse, images, goals="pp-targeted", target="square", steps=1).to_dict()
    )


def test_l2_has_a_default_of_its_own_that_grows_with_the_image(model, images):
    found = hp.audit(model, images, goals="pp-untargeted", norm="l2", steps=12).to_dict()
    assert found["settings"]["eps"] == 28 / 64
    assert found["worst_case"]["moved_rate"] >= 0.5
    large = torch.rand(1, 1, 224, 224) / 2 + 0.25
    change = hp.attack(tiny_cnn(), large, goal="po", recipe="paper", norm="l2").images - large
    assert change.norm().item() == pytest.approx(3.5, abs=0.1)


@pytest.mark.parametrize("call", [hp.explain, hp.attack, hp.audit])
def test_an_image_that_gives_nan_is_named(images, call):
    images[4, 0, 0, 0] = 1
    with pytest.raises(hp.InputError, match=r"NaN.* image 4\b"):
        call(Wrapped(lambda x: x * torch.where(x[:, :, :1, :1] > 0.9, torch.nan, 1)), images)


def test_a_model_that_gives_nan_only_when_fooled_is_not_robust(model, images):
    def refuse_others(logits):
        return logits * torch.where(logits.argmax(1, keepdim=True) == wanted, 1, torch.nan)

    wanted = model(images[:1]).argmax(1)
    with pytest.raises(hp.InputError, match="changed copy of image 0"):
        hp.attack(Wrapped(after=refuse_others), images[:1], goal="po", eps=0.2, tuned=False)


@pytest.mark.parametrize("failure", ["raise KeyError('weights')", "__import__('sys').exit(0)", "exit(1)"])
def test_a_failure_in_the_users_model_is_status_2_with_one_message(cli, failure):
    Path("m.py").write_text(
        "from helpers import Wrapped\n"
        f"def fail(x):\n    if len(x) > 2:\n        {failure}\n    return x\n"
        "build = lambda: Wrapped(fail)\n"
    )
    status, printed = cli(
        "audit", "--model", "m.py:build", "--data", "example", "--limit", 4, "--fail-if", "tied!=true"
    )
    assert status == 2
    assert "Traceback" not in printed
    assert printed.count("Error: ") == 1
