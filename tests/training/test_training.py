from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import results, tiny_cnn, wait_for
from safetensors.torch import load_file

import heatproof as hp
from heatproof.data.pixels import save_png
from heatproof.models.architectures import SmallCNN
from heatproof.runtime.state import isolated
from heatproof.training.fit import fit
from heatproof.training.schedule import Schedule


@pytest.mark.slow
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


@pytest.mark.slow
def test_train_writes_a_model_that_knows_itself(cli, model, example):
    assert cli("train", "--limit", 1500, "--epochs", 4, "--batch-size", 32, "--out", "t")[0] == 0
    trained = hp.load("t/model.safetensors")
    assert trained.classes == model.classes
    assert (trained(example[0][:200]).argmax(1) == example[1][:200]).float().mean() > 0.65


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet8", "timm:resnet10t", "timm:test_vit", "torchvision:shufflenet_v2_x0_5", "helpers:tiny_cnn"]
)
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


@pytest.fixture
def hub(monkeypatch):
    """A hub whose pretrained network is the bundled one."""

    def build(architecture, pretrained):
        model = hp.load()
        if not pretrained:
            model.module = SmallCNN()
        model.module.linear = torch.nn.Linear(model.module.linear.in_features, architecture["classes"])
        return model

    monkeypatch.setattr("heatproof.training.train.build", build)


@pytest.mark.slow
def test_a_hubs_name_starts_from_its_weights_unless_fresh_ones_are_asked_for(cli, hub, model, example):
    images, is_shoe = example[0][:160], np.isin(example[1][:160], [5, 7, 9]).astype(int)
    np.savez("d.npz", images=images[:60], labels=is_shoe[:60])

    def train(out, *more):
        assert cli("train", "--model", "timm:any", "--data", "d.npz", "--epochs", 1, "--out", out, *more)[0] == 0
        weights = load_file(f"{out}/model.safetensors")
        likeness = torch.cosine_similarity(weights["features.0.0.weight"], model.module.features[0][0].weight, dim=0)
        return weights, likeness.mean(), Path(out, "report.html").read_text()

    weights, likeness, page = train("tuned")
    assert likeness > 0.99 and "from pretrained weights" in page
    own = SmallCNN(2)
    own.load_state_dict(weights)
    assert (hp.Classifier(own, model.mean, model.std)(images[60:]).argmax(1).numpy() == is_shoe[60:]).mean() > 0.95
    _, likeness, page = train("fresh", "--from-scratch")
    assert likeness < 0.9 and "from fresh weights" in page


def test_fresh_weights_need_an_architectures_name(model, images, labels):
    with pytest.raises(hp.InputError, match="--from-scratch needs"):
        hp.train(model, images, labels, from_scratch=True)


def test_a_relative_rate_moves_large_and_small_weights_alike():
    def change(scale):
        torch.manual_seed(0)
        net = tiny_cnn()
        before = [net[place].weight.data.mul_(scale).clone() for place in (0, -1)]
        fit(
            net, 1, lambda *_: {"size": net[0].weight.sum() + net[-1].weight.sum()}, Schedule(1, 0.01, 1, "relative", 0)
        )
        return [((net[place].weight - old).norm() / old.norm()).item() for place, old in zip((0, -1), before)]

    assert change(100) == pytest.approx(change(1), rel=1e-2)
    assert min(change(1)) > 1e-3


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_datas_own_test_split_is_scored_and_cannot_cost_the_model(cli, example):
    for row in range(30):
        save_png(example[0][row], Path("d", "train" if row < 20 else "val", "ab"[row % 2], f"{row}.png"))
    status, printed = cli("train", "--data", "d", "--epochs", 1, "--out", "good")
    model = hp.load("good/model.safetensors")
    right = sum(int(model(example[0][row : row + 1]).argmax()) == row % 2 for row in range(20, 30))
    assert status == 0 and f"{right / 10:.1%} on 10 images" in printed

    Path("d/val/a/20.png").write_bytes(Path("d/val/a/20.png").read_bytes()[:60])
    status, printed = cli("train", "--data", "d", "--epochs", 1, "--out", "bad")
    assert status == 0 and "were not scored" in printed and "20.png" in printed
    assert hp.load("bad/model.safetensors").fingerprint() == model.fingerprint()
