"""What an audit costs in passes: one image's plain float32 forward and backward pass, timed in the same run.

python benchmarks/audit_speed.py IMAGES MODEL DATA [command] [decided] [goals] [radius]

MODEL is undefended, defended or any --model. The cost of an image is the difference between two sizes of audit.
"""

import subprocess
import sys
import tempfile
from functools import cache

import common
from common import fastest, print_row, timed

import heatproof as hp
from heatproof.models.inputs import prepare
from heatproof.speedups.allocator import keep_freed_memory

count, name, data, *parts = sys.argv[1:]
count, parts = int(count), parts or ["command", "decided", "goals", "radius"]
keep_freed_memory()
model = common.resnet20(name) if name in common.CHECKPOINTS else hp.load(name)
images = prepare(model, data, limit=128).data.read()
batch = images[: 128 if images.shape[2] < 64 else 8].requires_grad_()
module = common.plain(model.clone().thawed())


def one_pass():
    return fastest({"pass": lambda: module(batch).logsumexp(1).sum().backward()}, 3)["pass"] / len(batch)


def command():
    options = ["--model", name]
    if name in common.CHECKPOINTS:
        mean, std = (",".join(map(str, each)) for each in (common.MEAN, common.STD))
        options = ["--model", "resnet20", "--weights", common.FOLDER / common.CHECKPOINTS[name]]
        options += ["--mean", mean, "--std", std]
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "heatproof", "audit", *options, "--data", data, "--until-decided"]
        subprocess.run([*words, "--out", f"{folder}/run"], check=True, capture_output=True)
        return hp.open_run(f"{folder}/run").results


@cache
def audit(limit, radius=False):
    return timed(lambda: hp.audit(model, data, limit=limit, radius=radius).results)


def show(work, seconds, note):
    print_row(name, work, seconds, round(seconds / unit), note)


unit = one_pass()
print_row("Model", "Work", "Seconds", "Passes", f"A pass takes {1000 * unit:.1f} ms")
for way, work in (("command", command), ("decided", lambda: hp.audit(model, data, until_decided=True).results)):
    if way in parts:
        found, seconds = timed(work)
        show(way, seconds, f"{found.verdict.level} after {found.settings.images} images")
if "goals" in parts:
    few = max(2, count // 4)
    (_, less), (found, more) = audit(few), audit(count)
    figures = {key: round(found.worst_case[key], 4) for key in ("forgeability", "vulnerability", "disguised_rate")}
    show("all goals, an image", (more - less) / (count - few), f"{more / count / unit:.0f} with set-up; {figures}")
if "radius" in parts:
    found, seconds = audit(count, radius=True)
    medians = {answer: curve.median and 255 * curve.median for answer, curve in found.radius.items()}
    show("--radius", seconds, f"{seconds / audit(count)[1]:.2f} audits; median levels {medians}")
