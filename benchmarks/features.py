"""Every feature through the command line and through Python, each in a process of its own, with its peak memory."""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from common import print_row, timed

import heatproof as hp
from heatproof.attacks.goals import GOALS
from heatproof.data.pixels import save_png, to_bytes
from heatproof.defenses.table import DEFENSES
from heatproof.explainers.table import EXPLAINERS
from heatproof.extraction.methods import METHODS

ONE_OF_EACH = ("gradcam", "smoothgrad", "dual-targeted", "anchor", "joint", "folder")
STUDY_JOBS = 100


def cases(count):
    """Name, command, images, and the options that both interfaces get."""
    for name, explainer in EXPLAINERS.items():
        yield name, "explain", count // explainer.options.get("samples", 1), {"explainer": name}
    for name in GOALS:
        yield name, "audit", count // 16, {"goals": name, "steps": 12}
    for name in dict.fromkeys(defense.name for defense in DEFENSES.values()):
        yield name, "harden", max(8, count // 2), {"defense": name, "epochs": 1}
    for name in METHODS:
        yield name, "leak", max(16, count // 2), {"methods": name, "epochs": 1, "seeds": 1}
    yield "train", "train", max(8, count), {"epochs": 1}
    for source in ("folder", "list.csv"):
        yield source, "explain", count, {"data": source}


def measure(workloads, device, everything=False):
    """The first workload gets every feature; the others one of each kind, unless `everything`."""
    print_row("Feature", "Model", "Images", "Python, s", "MB", "Command, s", "MB")
    for number, workload in enumerate(workloads):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            hp.save(workload.model(), folder / "model.safetensors")
            for feature, command, count, options in cases(workload.count):
                if everything or not number or feature in ONE_OF_EACH:
                    count = max(1, count)
                    options |= {"data": _written(workload, count, folder / options.get("data", "images.npz"))}
                    options |= {"model": folder / "model.safetensors", "device": device}
                    both = *_in_python(_call, command, options), *_on_command_line(command, options, folder / feature)
                    print_row(f"{command} {feature}", workload, count, *both)
            if not number:
                _overheads(folder, device)


def _overheads(folder, device):
    run = folder / "dual-targeted.run"
    print_row("report", "", "", *_in_python(_rewrite, run), *_spawned("report", run))
    (study := folder / "study.toml").write_text(
        f'seeds = {list(range(STUDY_JOBS))}\naudit = {{ goals = ["po"], images = 1, steps = 1, recipe = "paper" }}'
    )
    python = _in_python(_study, study, folder / "a", device)
    command = _spawned("study", study, "--out", folder / "b", "--device", device)
    print_row("study, per job", "", 1, python[0] / STUDY_JOBS, python[1], command[0] / STUDY_JOBS, command[1])
    for arguments in (["--help"], ["audit", "--modle"]):
        print_row(" ".join(arguments), "", "", "", "", _spawned(*arguments, status=2 * len(arguments) - 2)[0], "")


def _written(workload, count, path):
    images, labels = workload.images(count)
    if path.suffix == ".npz":
        np.savez(path, images=to_bytes(images), labels=labels)
        return path
    names = [f"folder/{number}.png" for number in range(count)]
    for name, image in zip(names, images):
        save_png(image, path.parent / name)
    (path.parent / "list.csv").write_text("\n".join(["path", *names]))
    return path


def _call(command, options):
    model, data = options.pop("model"), options.pop("data")
    if command == "explain":
        options["method"] = options.pop("explainer", "gradcam")
    getattr(hp, command)(model, data, **options, **({"serve": [], "budgets": []} if command == "leak" else {}))


def _rewrite(run):
    hp.write_run(hp.open_run(run), run.with_suffix(".again"))


def _study(file, out, device):
    hp.study(file, out, device=device)


def _in_python(work, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["features", "timm", "torch._dynamo", "heatproof.studies.run"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_timed_here, work, *arguments).result()


def _timed_here(work, *arguments):
    """Imports and the GPU's start count for the command only."""
    if torch.cuda.is_available():
        hp.explain("example", hp.example_data()[0][:1], device="cuda")
    return timed(lambda: work(*arguments))[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def _on_command_line(command, options, out):
    # `harden` always ends with two audits, which are kept as short as they can be.
    extra = {"leak": "--serve none --budgets none", "harden": "--audit-images 1 --goals po --steps 1"}.get(command, "")
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    return _spawned(command, *flags, *extra.split(), "--out", f"{out}.run")


def _spawned(*arguments, status=0):
    """Linux counts a parent's memory into its child's peak, so a small process starts the command."""
    with tempfile.NamedTemporaryFile("r") as peak:
        command = [sys.executable, "-c", _REPORT_PEAK, peak.name, sys.executable, "-m", "heatproof", *arguments]
        done, seconds = timed(lambda: subprocess.run(list(map(str, command)), capture_output=True, text=True))
        assert done.returncode == status, done.stderr
        return seconds, int(peak.read()) // 1024


_REPORT_PEAK = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[2:])
open(sys.argv[1], "w").write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
sys.exit(status)
"""
