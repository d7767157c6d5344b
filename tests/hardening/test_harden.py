from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Wrapped, results, tiny_cnn, wait_for
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torchvision.utils import save_image

import heatproof as hp
from heatproof.attacks.goals import GOALS
from heatproof.data.sources import open_data
from heatproof.defenses.adversarial import trades
from heatproof.defenses.table import DEFENSES
from heatproof.hardening.harden import fine_tune
from heatproof.models.architectures import SmallCNN
from heatproof.training.evaluate import accuracy

SHORT_AUDIT = "--eps", "8/255", "--audit-images", 8, "--goals", "pp-untargeted", "--steps", 2


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["auto", "paper"])
@pytest.mark.parametrize("defense", DEFENSES)
def test_every_defense_returns_a_new_model(model, images, labels, defense, recipe):
    if (defense, recipe) == ("anchor", "paper"):
        with pytest.raises(hp.InputError, match="no `paper` recipe"):
            hp.harden(model, images, labels, defense, recipe=recipe)
        return
    before = model.fingerprint()
    hardened = hp.harden(model, images, labels, defense, recipe=recipe, eps=0.03, epochs=1, attack_steps=1)
    assert model.fingerprint() == before != hardened.fingerprint()
    assert hardened(images).isfinite().all()


@pytest.mark.slow
def test_each_goal_trains_another_model(model, images, labels):
    def weights(goal):
        return hp.harden(model, images, labels, "x-trades", goal=goal, target="left-half", epochs=1).fingerprint()

    assert len({*map(weights, GOALS)}) == len(GOALS)
    assert weights(None) == weights("dual-untargeted")


@pytest.mark.parametrize("option", [{"goal": "po"}, {"gamma": 0}])
def test_a_defense_without_a_goal_refuses_one(model, images, option):
    with pytest.raises(hp.InputError, match=f"trades trains against no goal. Leave out --{next(iter(option))}"):
        hp.harden(model, images, defense="trades", **option)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"step_size": 0.02}, {"gamma": 0}, {"target": "picture"}, {"target": "file"}])
def test_a_workdir_is_not_resumed_with_another_setting(model, images, change):
    def harden(**options):
        usual = {"goal": "pp-targeted", "target": "t.png", "epochs": 1, "workdir": "w"}
        return hp.harden(model, images, defense="rar", **usual | options).fingerprint()

    save_image(images[0], "t.png")
    assert harden() == harden()
    if change.get("target") == "file":
        save_image(images[1], "t.png")
    with pytest.raises(hp.InputError, match="other settings"):
        harden(**{"picture": {"target": images[1]}, "file": {}}.get(change.get("target"), change))


@pytest.mark.slow
def test_the_gate_stays_closed_on_a_figure_that_the_audit_did_not_attack(cli):
    short = "--limit", 12, "--epochs", 1, "--audit-images", 2, "--steps", 1, "--goals", "po", "--eps", "2/255"
    status, printed = cli("harden", *short, "--fail-if", "moved_rate>0.99", "--out", "run")
    assert status == 1
    assert "to --goals" in printed


@pytest.mark.slow
def test_frozen_layers_stay_frozen(model, images, labels):
    model.module.features[0].requires_grad_(False)
    hardened = hp.harden(model, images, labels, "trades", epochs=1)
    assert torch.equal(hardened.module.features[0][0].weight, model.module.features[0][0].weight)
    assert not torch.equal(hardened.module.linear.weight, model.module.linear.weight)


@pytest.mark.slow
def test_anchor_steadies_the_predictions_and_the_maps_of_each_class(model, example):
    hardened = hp.harden(model, "example", limit=600, eps=8 / 255, epochs=3)
    before, after = (
        hp.audit(each.centred(), example[0][:24], example[1][:24], "po,pp-untargeted", steps=8).results
        for each in (model, hardened)
    )
    assert after.worst_case["vulnerability"] < before.worst_case["vulnerability"] * 2 / 3
    assert after.worst_case["robust_accuracy"] > before.worst_case["robust_accuracy"] + 0.25
    assert after.clean["accuracy"] > 0.75 and after.clean["runner_up_pcc"] < 0.75


@pytest.mark.slow
def test_anchor_keeps_the_head_and_a_small_sets_batch_norm(model, images):
    before, after = model.module.state_dict(), hp.harden(model, images, eps=0.01, epochs=1).module.state_dict()
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if name.startswith("linear") or "running" in name or "tracked" in name}


@pytest.mark.slow
@pytest.mark.parametrize("defense", ["pgd-at", "x-trades", "atex", "crc"])
def test_a_few_images_do_not_replace_batch_norms_statistics(model, images, defense):
    before, after = model.module.state_dict(), hp.harden(model, images, defense=defense, epochs=1).module.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert not any("running" in name for name in changed)


@pytest.mark.slow
def test_atex_leaves_batch_norm_fitted_to_clean_images(model, example):
    images, labels = (part[:24] for part in example)
    hardened = hp.harden(model, images, labels, "atex", recipe="paper", epochs=1, eps=0.2, validation=images[:2])
    convolution, norm, _ = hardened.module.features[0]
    clean = convolution((images - hardened.mean) / hardened.std).var((0, 2, 3))
    torch.testing.assert_close(norm.running_var, clean, rtol=0.03, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["transformer", "no layer", "one logit", "head alone", "large logits"])
def test_anchor_takes_other_kinds_of_model(images, kind):
    net = {
        "transformer": lambda: VisionTransformer(28, 7, 1, 3, embed_dim=8, depth=2, num_heads=2),
        "no layer": lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 3)),
        "one logit": lambda: tiny_cnn(1),
        "large logits": lambda: Wrapped(after=lambda logits: 1000 * logits),
    }.get(kind, tiny_cnn)()
    if kind == "head alone":
        net[:-1].requires_grad_(False)
    trained = fine_tune(net, images, eps=0.02, epochs=2)
    assert trained.model.fingerprint() != hp.Classifier(net).fingerprint()
    assert 0 < trained.record.results.epochs[-1]["prediction"] < 5


@pytest.mark.slow
def test_unlabelled_images_are_trained_on_and_do_not_drown_the_others(model, example, images, labels):
    seen = []

    def noting(batch, weights):
        seen.extend(batch.images.mean((1, 2, 3)).tolist())
        return trades(batch, weights)

    defense, white = replace(DEFENSES["trades"], loss=noting), torch.ones(20, 1, 28, 28)
    hp.harden(model, images, labels, defense, unlabelled=white, epochs=1)
    assert (seen.count(1), len(seen)) == (20, 40)
    with pytest.raises(hp.InputError, match="unlabelled images are"):
        hp.harden(tiny_cnn(), images, unlabelled=torch.rand(4, 1, 12, 12))


@pytest.mark.slow
def test_the_weights_give_the_reported_figures_in_the_users_own_module(cli, model, example):
    assert cli("harden", "--limit", 100, "--epochs", 1, *SHORT_AUDIT, "--out", "h")[0] == 0
    own = SmallCNN()
    own.load_state_dict(load_file("h/model.safetensors"))
    own, test, reported = hp.Classifier(own, model.mean, model.std), open_data("example").sample(8, 0), results("h")
    again = hp.audit(own, test, goals="pp-untargeted", steps=2, reference=model).to_dict()
    assert all(again[part] == reported[part] for part in ("goals", "controls"))
    assert reported["clean"]["audited_accuracy"] == again["clean"]["accuracy"]
    assert reported["clean"]["accuracy"] == pytest.approx(accuracy(own, open_data("example"), own.device))
    assert min(reported["run"]["time_spent"].values()) > 0
    assert "does not protect" in Path("h/report.html").read_text()


@pytest.mark.slow
def test_a_hardened_model_that_still_fails_is_told_what_to_change(cli):
    cli("harden", "--limit", 40, "--epochs", 0.1, *SHORT_AUDIT[:4], "--goals", "eo-untargeted", "--out", "run")
    before, after = results("run")["before"]["verdict"], results("run")["verdict"]
    assert before["level"] == after["level"] == "forgeable"
    assert "'heatproof harden'" in before["next"] and "more --epochs" in after["next"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(cli, spawn):
    arguments = "harden", "--limit", 200, "--epochs", 12, *SHORT_AUDIT, "--out"
    process = spawn(*arguments, "killed")
    wait_for(Path("killed.partial/resume/checkpoint.pt").exists)
    process.kill()
    process.wait()
    assert not Path("killed").exists()
    status, printed = cli(*arguments, "killed", "--lr", 0.1)
    assert status == 2
    assert "other settings" in printed
    status, printed = cli(*arguments, "killed")
    assert status == 0
    assert "epoch 1 of" not in printed
    assert cli(*arguments, "whole")[0] == 0
    assert hp.load("killed/model.safetensors").fingerprint() == hp.load("whole/model.safetensors").fingerprint()


@pytest.mark.slow
def test_divergence_stops_with_a_message_and_the_last_good_weights(cli, images):
    status, printed = cli("harden", "--defense", "pgd-at", "--limit", 200, "--lr", 1e30, *SHORT_AUDIT, "--out", "h")
    assert status == 2
    assert "diverged" in printed
    assert hp.load("h.partial/resume/last-good.safetensors")(images).isfinite().all()


@pytest.mark.slow
def test_test_images_among_the_training_images_are_refused(cli, example):
    np.savez("d.npz", images=example[0][:20], labels=example[1][:20])
    status, printed = cli("harden", "--model", "example", "--data", "d.npz", "--test-data", "d.npz")
    assert status == 2
    assert "also training images" in printed


@pytest.mark.slow
@pytest.mark.parametrize("defense", DEFENSES)
def test_a_loss_weight_is_taken_only_where_it_counts(model, images, labels, defense):
    def weights(**lambdas):
        return hp.harden(
            model, images, labels, defense, eps=0.03, epochs=2, attack_steps=1, lambdas=lambdas
        ).fingerprint()

    usual = weights()
    for name in ("prediction", "fidelity", "stability"):
        if name in DEFENSES[defense].used_weights:
            assert weights(**{name: 77}) != usual
        else:
            with pytest.raises(hp.InputError, match=f"loss weight of .* '{name}'"):
                weights(**{name: 77})
