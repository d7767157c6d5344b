"""Run one of benchmarks/studies on the undefended ResNet-20, and keep its figures in benchmarks/figures.jsonl.

python benchmarks/papers.py defenses runs/papers
python benchmarks/papers.py published runs/papers --scale paper

A finished job replaces its line and leaves the others, so the studies can be run piece by piece.
"""

import argparse
from pathlib import Path

from common import CHECKPOINTS, FOLDER, MEAN, STD
from measured import keep

import heatproof as hp
from heatproof.studies.keys import expand
from heatproof.studies.spec import read_study
from heatproof.studies.store import JobStore

HERE = Path(__file__).parent
FILES = {"weights": CHECKPOINTS["undefended"], "data": "cifar10-train.npz", "test_data": "cifar10-test.npz"}
MODEL = {"model": "resnet20", "mean": MEAN, "std": STD} | {key: str(FOLDER / name) for key, name in FILES.items()}
OF_AUDITS = ("accuracy", "fidelity", "runner_up_pcc", "robust_accuracy", "fooling_rate", "vulnerability", "moved_rate")
OF_AUDITS += ("disguised_rate",)
OF_LEAKS = ("agreement", "shuffled_agreement", "no_map_agreement", "gain")


def load_study(name, scale):
    return read_study(str(HERE / "studies" / f"{name}.toml"), scale, MODEL)


def with_intervals(figures, names):
    """Each figure as its value, then the two ends of its interval if it has one."""
    found = {name: [figures[name], *(figures.intervals.get(name) or ())] for name in names if figures[name] is not None}
    return {name: [round(number, 4) for number in numbers] for name, numbers in found.items()}


def of_audit(results):
    parts = {"clean": results.clean, "worst": results.worst_case, **results.goals}
    return {
        "images": results.settings.images,
        "spread_kept": round(results.controls.spread / (results.controls["reference_spread"] or 1), 4),
        "answers": {name: answer.holds for name, answer in results.verdict.answers.items()},
        "figures": {name: with_intervals(figures, OF_AUDITS) for name, figures in parts.items()},
    }


def of_leak(results):
    figures = {"largest": with_intervals(results.leak, ["agreement"]) | {"gain": gain_of(results.leak)}}
    for method, found in results.methods.items():
        figures |= {f"{method} {point['queries']}": with_intervals(point, OF_LEAKS) for point in found.curve}
        figures |= {f"{method} after {p['epochs']:g}": with_intervals(p, ["agreement"]) for p in found.pretraining}
    figures |= {f"served {each.setting}": {"gain": gain_of(each)} for each in results.serving}
    return {"figures": figures}


def gain_of(leak):
    return leak.gain and [round(number, 4) for number in (leak.gain, *leak.interval)]


def finished_lines(name, scale, study, store):
    for job in expand(study):
        if job.kind in ("audit", "leak") and store.has(job.key):
            results = hp.open_run(store.folder(job.key)).results
            labels = {key: value for key, value in job.labels.items() if key not in ("model", "explainer", "strategy")}
            where = {"study": name, "scale": scale, **labels, "seed": job.seed}
            line = {"where": {key: value for key, value in where.items() if value is not None}}
            line |= {"release": hp.__version__, "failed_checks": [check.name for check in results.failed_checks]}
            if maker := job.needs.get("model"):
                line["epochs"] = dict(hp.open_run(store.folder(maker.key)).results.settings)["epochs"]
            yield line | (of_audit if job.kind == "audit" else of_leak)(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("out", type=Path)
    parser.add_argument("--scale")
    parser.add_argument("--workers", type=int, help="jobs at once; several small jobs can share a GPU")
    parser.add_argument("--collect", action="store_true", help="run nothing, and take the jobs that have finished")
    given = parser.parse_args()
    study = load_study(given.study, given.scale)
    if not given.collect:
        print(hp.study(study, given.out, workers=given.workers))
    keep(list(finished_lines(given.study, given.scale, study, JobStore(given.out))))


if __name__ == "__main__":
    main()
