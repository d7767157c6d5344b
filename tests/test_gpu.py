"""Every command on CUDA, held against the CPU. These skip without a GPU."""

import random
from pathlib import Path

import pytest
import torch
from helpers import Wrapped, results

import heatproof as hp
from heatproof.defenses.table import DEFENSES
from heatproof.explainers.table import EXPLAINERS
from heatproof.extraction.methods import METHODS
from heatproof.speedups import graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = "cpu", "cuda"


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


@pytest.mark.parametrize("method", EXPLAINERS)
def test_maps_equal_the_cpus(model, images, method):
    options = {"samples": 8} if "samples" in EXPLAINERS[method].options else {}
    on_cpu, on_gpu = (hp.explain(model, images, method, device=device, **options) for device in DEVICES)
    assert (on_cpu - on_gpu).abs().mean() < 1e-3


def test_an_audit_gives_the_cpus_figures(cli, replays):
    for device in DEVICES:
        assert cli("audit", "--limit", 48, "--save-images", "--device", device, "--out", device)[0] == 0
    on_cpu, on_gpu = map(results, DEVICES)
    assert len(replays) > 100
    assert on_gpu["clean"]["accuracy"] == on_cpu["clean"]["accuracy"]
    assert on_gpu["verdict"]["level"] == on_cpu["verdict"]["level"]
    for goal, figures in on_cpu["goals"].items():
        for name, room in (("robust_accuracy", 0.07), ("forgeability", 0.01), ("vulnerability", 0.02)):
            assert on_gpu["goals"][goal][name] == pytest.approx(figures[name], abs=room)


@pytest.mark.parametrize("options", [{"explainer": "gradient"}, {"norm": "l2", "eps": 1.0}, {"recipe": "paper"}])
def test_other_attacks_give_the_cpus_figures(model, example, options):
    on_cpu, on_gpu = (
        hp.audit(model, example[0][:32], None, "pp-untargeted", steps=12, device=device, **options).to_dict()
        for device in DEVICES
    )
    assert on_gpu["worst_case"]["vulnerability"] == pytest.approx(on_cpu["worst_case"]["vulnerability"], rel=0.15)


def test_images_on_the_gpu_are_answered_there(model, images):
    assert hp.explain(model.cuda(), images.cuda()).is_cuda
    assert hp.attack(model, images.cuda(), steps=2).images.is_cuda


@pytest.mark.parametrize("defense", DEFENSES)
@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_a_replayed_step_trains_as_a_plain_one(model, example, defense, recipe, replays, monkeypatch):
    def harden():
        options = {"recipe": recipe if DEFENSES[defense].paper else "auto", "batch_size": 32, "attack_steps": 2}
        return hp.harden(model, example[0][:200], None, defense, epochs=2, device="cuda", **options)

    replayed = harden()
    assert len(replays) > 2  # one for each batch size is only the check
    monkeypatch.setattr(graphs, "MOST_WARM_UPS", 0)
    torch.testing.assert_close(replayed.state_dict(), harden().state_dict())


@pytest.mark.parametrize("before", [lambda x: x * (x.max().item() >= 0), lambda x: x + 0.01 * random.random()])
def test_a_model_that_waits_or_draws_on_the_cpu_is_not_recorded(example, before, replays):
    hardened = hp.harden(Wrapped(before), example[0][:200], None, "trades", epochs=2, batch_size=32, device="cuda")
    assert hp.attack(hardened, example[0][:8], steps=4).images.isfinite().all()
    assert not replays


def test_training_reaches_the_cpus_accuracy(cli):
    for device in DEVICES:
        assert cli("train", "--epochs", 3, "--batch-size", 32, "--device", device, "--out", device)[0] == 0
    on_cpu, on_gpu = (results(device)["epochs"][-1]["cross_entropy"] for device in DEVICES)
    assert on_gpu == pytest.approx(on_cpu, rel=0.15)


@pytest.mark.parametrize("method", METHODS)
def test_copies_agree_as_on_the_cpu(model, example, method):
    options = {"epochs": 8, "seeds": 1, "serve": [], "budgets": []}
    on_cpu, on_gpu = (hp.leak(model, example[0], 320, method, device=device, **options).to_dict() for device in DEVICES)
    assert on_gpu["methods"][method]["agreement"] == pytest.approx(on_cpu["methods"][method]["agreement"], abs=0.12)


@pytest.mark.parametrize(
    "arguments",
    [
        "explain --limit 4",
        "harden --limit 200 --epochs 2 --audit-images 8 --steps 4",
        "leak --queries 64 --epochs 2 --seeds 1 --serve fgsm,apgd,noise:0.4",
        "leak --queries 200 --epochs 2 --seeds 1 --build-maps lime --poison-scores",
        "calibrate --limit 6",
        "study hardening-vs-leak --scale smoke",
    ],
)
def test_commands_run(cli, arguments):
    status, printed = cli(*arguments.split(), "--device", "cuda", "--out", "run")
    assert status == 0, printed
    assert any(Path("run").iterdir())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_second_gpu_attacks_as_the_first(model, images):
    first, second = (hp.attack(model, images, steps=8, device=f"cuda:{number}").maps for number in (0, 1))
    assert (first - second).abs().mean() < 0.01
