"""Harden the undefended ResNet-20 into a folder, unless it holds a model already, and audit it on test images.

python benchmarks/defenses.py runs/anchor anchor --images 1000
"""

import argparse
import json
from pathlib import Path

from common import FOLDER, cifar10, print_row, resnet20

import heatproof as hp
from heatproof.hardening.harden import fine_tune


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("defense")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--lambdas", type=json.loads)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--goals")
    parser.add_argument("--recipe", default="auto", help="of the audit")
    parser.add_argument("--steps", type=int, help="of the audit")
    given = parser.parse_args()
    path = given.folder / "model.safetensors"
    if not path.exists():
        options = {"epochs": given.epochs, "lambdas": given.lambdas}
        trained = fine_tune(
            resnet20(), FOLDER / "cifar10-train.npz", None, given.defense, workdir=given.folder, **options
        )
        hp.save(trained.model, path)
        print(trained.record.to_dict()["epochs"], trained.record.results["run"], flush=True)
    options = {"recipe": given.recipe, "steps": given.steps, "reference": resnet20()}
    record = hp.audit(hp.load(path), *cifar10(given.images), given.goals, **options)
    hp.write_run(record, given.folder / f"audit-{given.recipe}-{given.steps}-{given.images}", overwrite=True)
    found = record.to_dict()
    clean, worst, controls = found["clean"], found["worst_case"], found["controls"]
    print_row("Defense", "Clean", "Robust", "FR", "Vul", "Fid", "Spread kept", "Faithfulness")
    row = [
        clean["accuracy"],
        worst["robust_accuracy"],
        worst["fooling_rate"],
        worst["vulnerability"],
        clean["fidelity"],
    ]
    print_row(given.defense, *row, controls["spread"] / controls["reference_spread"], clean["faithfulness"])


if __name__ == "__main__":
    main()
