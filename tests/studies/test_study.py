import errno
import json
import os
import random
import shutil
import sys
import time
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import results, wait_for, without_run

import heatproof as hp
from heatproof.report.study import latex, summary_table
from heatproof.report.tables import Cell, Table
from heatproof.results.record import Figures
from heatproof.results.study import StudyResults
from heatproof.runtime import cluster as clusters
from heatproof.runtime.cluster import on_loopback
from heatproof.studies import work
from heatproof.studies.calibration import fleiss_kappa
from heatproof.studies.keys import expand
from heatproof.studies.searches import attack_weights, best_by_weights
from heatproof.studies.spec import preset_names, read_study
from heatproof.studies.store import JobStore

STORED = Path(__file__).parent / "stored"
STUDY = """
seeds = [0, 1]
audit = { goals = ["po", "dual-targeted"], images = 6, steps = 2 }
training = { images = 300, epochs = 3 }
defenses = { pgd-at = {}, x-trades = { goals = ["dual-targeted"] } }
"""


def write_study(text=STUDY):
    Path("s.toml").write_text(text)
    return "s.toml"


def finished_jobs(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(folder).glob("jobs/*/manifest.json")}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "s.toml").write_text(STUDY)
    return without_run(hp.study(folder / "s.toml", folder / "out").to_dict())


@pytest.mark.slow
def test_rows_have_every_seed(undisturbed):
    rows = [row for row in undisturbed["rows"] if (row["defense"], row["goal"]) == ("x-trades", "dual-targeted")]
    assert [row["seed"] for row in rows] == [0, 1]
    assert rows[0]["published"] == {}
    assert rows[0]["fidelity"] > 0


@pytest.mark.slow
def test_an_audit_that_was_cut_off_keeps_its_attacks(monkeypatch):
    (job,) = expand(read_study(write_study("audit = { goals = ['po'], images = 4, steps = 2 }")))
    store, threads = JobStore(Path("out")), torch.get_num_threads()
    with monkeypatch.context() as patched, pytest.raises(OSError):
        patched.setattr(work, "write_data", MagicMock(side_effect=OSError))
        work.run_job(job, store, "cpu", threads)
    monkeypatch.setattr("heatproof.auditing.shard.Plan.audit", MagicMock(side_effect=AssertionError))
    work.run_job(job, store, "cpu", threads)
    assert store.has(job.key)


def test_a_studys_answers_are_the_worst_over_the_seeds():
    row = {"kind": "audit", "job": "j", "published": {}, "defense": "painted", "goal": "worst case", "stable": "yes"}
    rows = [
        row | {"seed": 0, "undisguised": "undecided", "tied": "no"},
        row | {"seed": 1, "undisguised": "yes", "tied": "undecided"},
    ]
    table = summary_table(StudyResults.of(kind="study", rows=rows, details=[], failures=[]), "answers")
    assert [cell.text for cell in table.rows[0][1]] == ["yes", "undecided", "no"]


@pytest.mark.slow
def test_each_audit_has_its_answers_in_one_row(undisturbed):
    rows = [row for row in undisturbed["rows"] if "tied" in row]
    assert [row["goal"] for row in rows] == ["worst case"] * 6
    assert all(row["stable"] != "yes" for row in rows)  # six images and two goals cannot show that


@pytest.mark.slow
def test_cifar10_rows_have_the_published_figure(example):
    for split, rows in (("train", slice(4)), ("test", slice(4, 8))):
        np.savez(f"cifar10-{split}.npz", images=example[0][rows], labels=example[1][rows])
    text = "models.a = { data = 'cifar10-train.npz', test_data = 'cifar10-test.npz' }\naudit.goals = ['po']"
    (row,) = hp.study(write_study(text), "out").to_dict()["rows"]
    assert row["published"]["robust_accuracy"] == 0.049


@pytest.mark.parametrize("scale", ["smoke", "small", "full"])
@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_expands(preset, scale):
    jobs = expand(read_study(preset, scale))
    assert jobs
    assert all(jobs.index(needed) < at for at, job in enumerate(jobs) for needed in job.needs.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed = [1]", "Did you mean 'seeds'"),
        ("[audit]\ngaols = []", "at audit: Unknown option 'gaols'. Did you mean 'goals'"),
        ("[audit]\ngoals = ['pp-targetted']", "Did you mean 'pp-targeted'"),
        ("[defenses.trade]", "Did you mean 'trades'"),
        ("[audit]\neps = 8", "Did you mean 8/255"),
        ("", "is empty"),
        ("# to do", "is empty"),
        ("audit.goals = []", "nothing to do"),
        ("models.a.model = 'EXAMPLE'", "at models.a.model: Unknown model 'EXAMPLE'"),
        ("models.a.model = ''", "at models.a.model: Expected a name"),
        ("scales = 3", "must hold tables"),
        ("[audit]\nexplainers = [3]", "at audit.explainers: Expected a name"),
        ("extraction.a.repeats = 1000000000", "extraction.a.repeats"),
        pytest.param(f"seeds = {list(range(1001))}", "at most 1000", id="seeds"),
        pytest.param(
            f"seeds = {list(range(1000))}" + "".join(f"\n[models.m{n}]" for n in range(1000)),
            "limit of 10,000 jobs",
            id="jobs",
        ),
        ("[audit]\nsearch_trials = 3", "nothing to tune"),
        ("[models.a]\nweights = 'absent.pt'", "absent.pt does not exist"),
        ("[audit", "not valid TOML"),
    ],
)
def test_a_typo_is_named_before_any_work(cli, text, cause):
    status, printed = cli("study", write_study(text), "--out", "out")
    assert status == 2
    assert cause in printed
    assert not Path("out").exists()


@pytest.mark.slow
def test_dry_run_lists_jobs_and_writes_nothing(cli):
    status, printed = cli("study", write_study(), "--dry-run", "--out", "out")
    assert status == 0
    assert "10 jobs, 10 to run" in printed
    assert not Path("out").exists()


def test_keys_follow_contents_not_paths(model):
    def keys(weights):
        return [job.key for job in expand(read_study(write_study(f"models.a = {{ weights = '{weights}' }}")))]

    hp.save(model, "a.safetensors")
    Path("b.safetensors").write_bytes(Path("a.safetensors").read_bytes())
    assert keys("a.safetensors") == keys("b.safetensors")
    model.module.linear.bias.data += 1
    hp.save(model, "b.safetensors")
    assert keys("a.safetensors") != keys("b.safetensors")


def test_the_commands_options_reach_the_jobs():
    text = """
    models.a = { model = "resnet20", train = "auto", train_lr = 0.1 }
    audit = { goals = ["po"], norm = "l2", eps = 2 }
    defenses.trades = { lambdas = { prediction = 3 } }
    extraction.a = { eval_images = 50 }
    """
    jobs = {job.kind: job for job in expand(read_study(write_study(text)))}
    assert (jobs["audit"].options["norm"], jobs["leak"].options["eval_images"]) == ("l2", 50)
    assert (jobs["harden"].options["lambdas"], jobs["harden"].options["eps"]) == ({"prediction": 3}, 8 / 255)
    assert expand(read_study(write_study(text.replace("0.1", "0.2"))))[0].key != jobs["train"].key


@pytest.mark.slow
def test_keys_follow_a_file_that_the_model_imports(monkeypatch):
    def key(slope):
        Path("part.py").write_text(f"from torch import nn\nactivation = nn.LeakyReLU({slope})")
        return expand(read_study(write_study("models.a.model = 'net.py:build'")))[0].key

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("net.py").write_text(
        "from torch import nn\nfrom part import activation\n"
        "def build():\n    return nn.Sequential(nn.Conv2d(1, 10, 3), activation, nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    )
    assert key(0.1) == key("1 / 10") != key(0.2)


@pytest.mark.slow
def test_keys_follow_a_file_that_a_defense_imports():
    def key(name):
        Path("naming.py").write_text(f"NAME = {name!r}")
        study = write_study("models.a.model = 'example'\ndefenses.a.defense = 'mine.py:defense'")
        return expand(read_study(study))[-1].key

    Path("mine.py").write_text(
        "from dataclasses import replace\nfrom naming import NAME\nfrom heatproof.defenses.table import DEFENSES\n"
        "defense = replace(DEFENSES['trades'], name=NAME)"
    )
    assert key("a") == key("a") != key("bb")


def test_jobs_keep_the_keys_of_release_0_3_1_unless_their_method_has_changed():
    old = json.loads((STORED / "keys.json").read_text())
    jobs = [job for job in expand(read_study(str(STORED / "keys.toml"))) if job.kind != "audit"]
    changed = {name for name in old if name.startswith(("leak", "harden"))}
    assert {str(job) for job in jobs if job.key != old[str(job)]} == changed


@pytest.mark.slow
def test_a_folder_of_release_0_3_1_opens_and_its_stale_jobs_are_run_again():
    shutil.copytree(STORED / "study", "out")
    Path("out/locks").mkdir()
    before = hp.open_run("out").to_dict()
    assert before == results("out")
    after = hp.study(STORED / "small.toml", "out").to_dict()
    assert after["run"]["jobs_run"] == 2
    assert after["rows"][-1]["job"] != before["rows"][-1]["job"]
    assert after["rows"][-1]["gain_low"] <= after["rows"][-1]["gain"] <= after["rows"][-1]["gain_high"]


@pytest.mark.parametrize("device", ["cuda:0", "mps"])
def test_ray_refuses_a_device_that_it_cannot_hand_out(cli, monkeypatch, device):
    monkeypatch.setitem(sys.modules, "ray", ray := MagicMock(__spec__=ModuleSpec("ray", None)))
    for command in (("study", write_study()), ("audit",)):
        status, printed = cli(*command, "--ray", "local", "--device", device, "--out", "out")
        assert (status, "must be cpu or cuda" in printed) == (2, True)
    assert not ray.init.called
    assert not Path("out").exists()


def test_ray_asks_for_a_gpu_and_refuses_to_wait_for_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray := MagicMock(__spec__=ModuleSpec("ray", None)))
    monkeypatch.setattr(clusters, "on_loopback", MagicMock())
    ray.cluster_resources.return_value = {"CPU": 2, "GPU": 1}
    clusters.Cluster("local", "cuda", 1).call(print)
    assert ray.remote().options.call_args.kwargs["num_gpus"] == 1
    ray.cluster_resources.return_value = {"CPU": 2}
    with pytest.raises(hp.InputError, match="no GPU"):
        clusters.Cluster("local", "cuda", 1)


def test_latex_row_names_stay_text():
    rows = [(name, [Cell("1")]) for name in ("[a]", "*b", "<c|d>", "e_f")]
    assert latex(Table(["", "x"], rows)).splitlines()[3:7] == [
        r"{}[a] & 1 \\",
        r"{}*b & 1 \\",
        r"\textless{}c\textbar{}d\textgreater{} & 1 \\",
        r"e\_f & 1 \\",
    ]


@pytest.mark.slow
def test_ten_kills_then_damage_then_two_drivers_change_nothing(undisturbed, spawn):
    arguments, draw, seen = ("study", write_study(), "--out", "out"), random.Random(0), {}
    for _ in range(10):
        process = spawn(*arguments, "--workers", 1)
        started = time.time()
        wait_for(lambda p=process, t=started: p.poll() is not None or any(
            path.stat().st_mtime > t for path in Path("out/locks").glob("*")
        ))  # fmt: skip
        time.sleep(draw.uniform(0, 1.5))
        process.kill()
        process.wait()
        seen = finished_jobs("out") | seen
    assert spawn(*arguments).wait() == 0
    assert without_run(results("out")) == undisturbed
    assert seen.items() <= finished_jobs("out").items()

    intact = finished_jobs("out")
    for pattern in ("jobs/*/model.safetensors", "jobs/*/pictures.npz"):
        damaged = next(Path("out").glob(pattern))
        damaged.write_bytes(damaged.read_bytes()[:100])
        del intact[damaged.parent.name]
    assert [driver.wait() for driver in [spawn(*arguments), spawn(*arguments)]] == [0, 0]
    assert without_run(results("out")) == undisturbed
    assert intact.items() < finished_jobs("out").items()
    assert "±" in Path("out/report.html").read_text()
    assert r"$\pm$" in Path("out/tables/audits.tex").read_text()


@pytest.mark.slow
def test_a_full_disk_loses_only_the_job_that_met_it(monkeypatch):
    first, second = expand(read_study(write_study("seeds = [0, 1]\naudit = { goals = ['po'], images = 2 }")))
    store, threads = JobStore(Path("out")), torch.get_num_threads()
    work.run_job(first, store, "cpu", threads)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        work.run_job(second, store, "cpu", threads)
    assert (store.has(first.key), store.has(second.key)) == (True, False)
    work.run_job(second, store, "cpu", threads)
    assert store.has(second.key)


OWN_CODE = """
import os, signal
from dataclasses import replace
from pathlib import Path
from heatproof.defenses.table import DEFENSES

def broken_loss(batch, weights):
    raise ArithmeticError("my bug")

def dying_loss(batch, weights):
    mark = Path(__file__).with_name("died")
    if batch.progress > 0.5 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return DEFENSES["pgd-at"].loss(batch, weights)

broken = replace(DEFENSES["pgd-at"], loss=broken_loss)
dies_once = replace(DEFENSES["pgd-at"], loss=dying_loss)
"""


@pytest.mark.slow
def test_a_failed_job_is_reported_and_searches_and_leaks_go_on(cli):
    Path("mine.py").write_text(OWN_CODE)
    text = """
    audit = { goals = ["ep"], images = 4, steps = 2, recipe = "paper", search_trials = 2, search_images = 4 }
    training = { images = 30, epochs = 1, search_trials = 2, search_epochs = 1 }
    defenses = { mine = { defense = "mine.py:broken" }, rar = {} }
    extraction.labels = { images = 40, epochs = 1, repeats = 1, budget_shares = [0.5] }
    """
    status, printed = cli("study", write_study(text), "--out", "out")
    found = results("out")
    assert status == 2
    assert "ArithmeticError: my bug" in printed
    assert {(row["kind"], row["defense"]) for row in found["rows"]} == {
        (kind, defense) for kind in ("audit", "leak") for defense in ("none", "rar")
    }
    assert {tuple(job["chosen"]) for job in found["details"] if "chosen" in job} == {
        ("step_size", "gamma"),
        ("lr", "lambdas"),
    }


@pytest.mark.slow
def test_two_ray_nodes_give_the_local_results_though_a_worker_dies(undisturbed, cli):
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    with on_loopback():
        from ray.cluster_utils import Cluster
        from ray.util import get_node_ip_address

        assert get_node_ip_address() == "127.0.0.1"
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        assert "dashboard" not in cluster.head_node.all_processes
        cluster.add_node(**node)
        Path("mine.py").write_text(OWN_CODE)
        source = write_study(STUDY.replace("pgd-at = {}", 'pgd-at = { defense = "mine.py:dies_once" }'))
        found = hp.study(source, "out", ray=cluster.address).to_dict()
        arguments = "audit", "--limit", 20, "--batch-size", 4, "--steps", 2, "--goals", "dual-targeted", "--out"
        assert cli(*arguments, "sharded", "--ray", cluster.address)[0] == cli(*arguments, "whole")[0] == 0
    finally:
        cluster.shutdown()
    assert Path("died").exists()
    assert [row | {"job": None} for row in found["rows"]] == [row | {"job": None} for row in undisturbed["rows"]]
    sharded, whole = (results(name)["worst_case"] for name in ("sharded", "whole"))
    assert sharded["forgeability"] == pytest.approx(whole["forgeability"], abs=1e-3)
    assert sharded["robust_accuracy"] == whole["robust_accuracy"]


def test_a_search_weighs_normalised_figures():
    trials = [(0.0, 0.10), (0.1, 0.01), (0.9, 0.0)]
    measured = [Figures(robust_accuracy=accuracy, forgeability=distance) for accuracy, distance in trials]
    assert best_by_weights(measured, attack_weights("dual-targeted")) == 1


def test_fleiss_kappa_of_a_worked_case():
    # Observed agreement (1 + 1 + 1/3 + 1/3) / 4, against 1/2 by chance.
    assert fleiss_kappa(np.array([[1, 1, 1], [0, 0, 0], [1, 1, 0], [1, 0, 0]])) == pytest.approx(1 / 3)


@pytest.mark.slow
def test_calibrate_recovers_the_threshold_that_made_the_labels(cli):
    assert cli("calibrate", "--target", "left-half", "--limit", 12, "--out", "c")[0] == 0
    distances = json.loads(Path("c/distances.json").read_text())
    assert len(list(Path("c/maps").iterdir())) == 12
    assert cli("calibrate", "--out", "c", "--labels", "c/labels.csv")[0] == 2
    rows = [f"{name};{'Yes' if d < 0.1 else 'no'};{int(d < 0.1)}" for name, d in distances.items()]
    Path("labels.csv").write_text("\n".join(["Map;first;second", *rows]))
    assert cli("calibrate", "--out", "c", "--labels", "labels.csv")[0] == 0
    found = json.loads(Path("c/calibration.json").read_text())
    assert (found["fleiss_kappa"], found["geometric_mean"]) == (1, 1)
    assert all((d < found["tau"]) == (d < 0.1) for d in distances.values())
