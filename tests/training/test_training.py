from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import results, tiny_cnn, wait_for
from safetensors.torch import load_file
from torchvision.utils import save_image

import heatproof as hp
from heatproof.attacks.goals import GOALS
from heatproof.data.sources import open_data
from heatproof.defenses.table import DEFENSES
from heatproof.models.architectures import SmallCNN
from heatproof.runtime.state import isolated
from heatproof.training.fit import fit
from heatproof.training.schedule import Schedule

SHORT_AUDIT = "--audit-images", 8, "--goals", "pp-untargeted", "--steps", 2


@pytest.mark.parametrize("recipe", ["auto", "paper"])
@pytest.mark.parametrize("defense", DEFENSES)
def test_every_defense_returns_a_new_model(model, images, labels, defense, recipe):
    if (defense, recipe) == ("anchor", "paper"):
        with pytest.raises(hp.InputError, match="no `paper` recipe"):
            hp.harden(model, images, labels, defense, recipe=recipe)
        return
    before = model.fingerprint()
    hardened = hp.harden(model, images, labels, defense, recipe=recipe, epochs=1, attack_steps=1)
    assert model.fingerprint() == before != hardened.fingerprint()
    assert hardened(images).isfinite().all()


def test_each_goal_trains_another_model(model, images, labels):
    def weights(goal):
        return hp.harden(model, images, labels, "x-trades", goal=goal, target="left-half", epochs=1).fingerprint()

    assert len({*map(weights, GOALS)}) == len(GOALS)
    assert weights(None) == weights("dual-untargeted")


@pytest.mark.parametrize("option", [{"goal": "po"}, {"gamma": 0}])
def test_a_defense_without_a_goal_refuses_one(model, images, option):
    with pytest.raises(hp.InputError, match=f"trades trains against no goal. Leave out --{next(iter(option))}"):
        hp.harden(model, images, defense="trades", **option)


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


@pytest.mark.parametrize("command", ["harden", "train"])
def test_a_full_disk_gives_one_message(cli, command):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        status, printed = cli(command, "--limit", 12, "--epochs", 1, "--out", "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2
    assert printed.count("Error") == 1 and "File too large" in printed


def test_the_gate_stays_closed_on_a_figure_that_the_audit_did_not_attack(cli):
    short = "--limit", 12, "--epochs", 1, "--audit-images", 2, "--steps", 1, "--goals", "po"
    status, printed = cli("harden", *short, "--fail-if", "moved_rate>0.99", "--out", "run")
    assert status == 1
    assert "to --goals" in printed


def test_frozen_layers_stay_frozen(model, images, labels):
    model.module.features[0].requires_grad_(False)
    hardened = hp.harden(model, images, labels, "trades", epochs=1)
    assert torch.equal(hardened.module.features[0][0].weight, model.module.features[0][0].weight)
    assert not torch.equal(hardened.module.linear.weight, model.module.linear.weight)


def test_anchor_steadies_the_maps(model, example):
    hardened = hp.harden(model, "example", epochs=2)
    before, after = (
        hp.audit(each, example[0][:24], example[1][:24], "pp-untargeted", steps=12).to_dict()
        for each in (model, hardened)
    )
    assert after["worst_case"]["vulnerability"] < before["worst_case"]["vulnerability"] / 2
    assert after["clean"]["accuracy"] > 0.75


def test_the_weights_give_the_reported_figures_in_the_users_own_module(cli, model):
    assert cli("harden", "--limit", 100, "--epochs", 1, *SHORT_AUDIT, "--out", "h")[0] == 0
    own = SmallCNN()
    own.load_state_dict(load_file("h/model.safetensors"))
    test = open_data("example").sample(8, 0)
    again = hp.audit(hp.Classifier(own, model.mean, model.std), test, goals="pp-untargeted", steps=2, reference=model)
    reported = results("h")
    assert all(again.to_dict()[part] == reported[part] for part in ("clean", "goals", "controls"))
    assert min(reported["run"]["time_spent"].values()) > 0
    assert "does not protect" in Path("h/report.html").read_text()


def test_a_hardened_model_that_still_fails_is_told_what_to_change(cli):
    cli("harden", "--limit", 40, "--epochs", 0.1, "--audit-images", 8, "--goals", "eo-untargeted", "--out", "run")
    before, after = results("run")["before"]["verdict"], results("run")["verdict"]
    assert before["level"] == after["level"] == "forgeable"
    assert "'heatproof harden'" in before["next"] and "more --epochs" in after["next"]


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


def test_divergence_stops_with_a_message_and_the_last_good_weights(cli, images):
    status, printed = cli("harden", "--defense", "pgd-at", "--limit", 200, "--lr", 1e30, *SHORT_AUDIT, "--out", "h")
    assert status == 2
    assert "diverged" in printed
    assert hp.load("h.partial/resume/last-good.safetensors")(images).isfinite().all()


def test_test_images_among_the_training_images_are_refused(cli, example):
    np.savez("d.npz", images=example[0][:20], labels=example[1][:20])
    status, printed = cli("harden", "--model", "example", "--data", "d.npz", "--test-data", "d.npz")
    assert status == 2
    assert "also training images" in printed


def test_train_writes_a_model_that_knows_itself(cli, model, example):
    assert cli("train", "--limit", 1500, "--epochs", 4, "--batch-size", 32, "--out", "t")[0] == 0
    trained = hp.load("t/model.safetensors")
    assert trained.classes == model.classes
    assert (trained(example[0][:200]).argmax(1) == example[1][:200]).float().mean() > 0.65


@pytest.mark.parametrize("name", ["resnet8", "timm:resnet10t", "torchvision:shufflenet_v2_x0_5", "helpers:tiny_cnn"])
def test_train_takes_every_kind_of_architecture(cli, example, name):
    np.savez("d.npz", images=example[0][:12], labels=np.arange(12) % 3)
    assert (
        cli(
            "train", "--model", name, "--data", "d.npz", "--size", 64, "--epochs", 1, "--recipe", "paper", "--out", "t"
        )[0]
        == 0
    )
    assert hp.explain("t/model.safetensors", "d.npz").shape == (12, 64, 64)
    assert results("t")["settings"]["classes"] == 3


def test_an_inner_autocast_sees_updated_weights():
    layer, outputs = torch.nn.Linear(1, 1), []
    with isolated():
        for _ in range(2):
            with torch.autocast("cpu"):
                outputs.append(layer(torch.ones(1, 1)).item())
            layer.weight.data += 1
    assert outputs[1] == pytest.approx(outputs[0] + 1, abs=0.05)


def test_keep_best_ends_on_the_best_epoch_by_validation():
    net, scores, seen = tiny_cnn(), iter([0.2, 0.9, 0.5]), []

    def validate():
        seen.append(net[0].weight.detach().clone())
        return next(scores)

    fit(net, 4, lambda *_: {"size": net[0].weight.sum()}, Schedule(3, 0.1, keep_best=True), validate=validate)
    assert torch.equal(net[0].weight, seen[1])
    assert not torch.equal(seen[1], seen[2])


def test_a_loss_may_have_other_terms_at_each_step():
    net = tiny_cnn()

    def losses(_, progress):
        zero = 0 * net[0].weight.sum()
        return {"always": zero + 1} | ({"late": zero + 8} if progress > 0.6 else {})

    (epoch,) = fit(net, 4, losses, Schedule(1, 0.1, batch_size=1)).epochs
    assert (epoch["always"], epoch["late"]) == (1, 2)


def test_the_same_command_finds_its_killed_run_without_an_out_folder(cli, spawn):
    arguments = "train", "--limit", 200, "--epochs", 12
    process = spawn(*arguments)
    wait_for(lambda: any(Path().glob("runs/*.partial/resume/checkpoint.pt")))
    process.kill()
    process.wait()
    (killed,) = Path("runs").iterdir()
    assert "unfinished" not in cli("train", "--limit", 20, "--epochs", 1)[1]
    status, printed = cli(*arguments)
    assert (status, "unfinished" in printed, killed.exists()) == (0, True, False)
    assert (killed.with_suffix("") / "model.safetensors").exists()


@pytest.mark.parametrize("defense", DEFENSES)
def test_a_loss_weight_is_taken_only_where_it_counts(model, images, labels, defense):
    def weights(**lambdas):
        return hp.harden(model, images, labels, defense, epochs=2, attack_steps=1, lambdas=lambdas).fingerprint()

    usual = weights()
    for name in ("prediction", "fidelity", "stability"):
        if name in DEFENSES[defense].used_weights:
            assert weights(**{name: 77}) != usual
        else:
            with pytest.raises(hp.InputError, match=f"loss weight of .* '{name}'"):
                weights(**{name: 77})
