"""Harden the undefended ResNet-20 into a folder, unless it holds a model already, and audit it.

python benchmarks/defenses.py runs/anchor anchor
"""

import argparse
import json
from pathlib import Path

from common import FOLDER, print_row, resnet20

import heatproof as hp
from heatproof.data.sources import open_data
from heatproof.hardening.harden import fine_tune
from heatproof.speedups.allocator import keep_freed_memory
from heatproof.training.evaluate import accuracy

VALIDATION_IMAGES = 1500
SEEN_TEST_IMAGES = 1000
"""These had a say in `anchor`'s defaults, and its budget is measured on them, so they are not audited."""


def validation_and_training():
    return open_data(FOLDER / "cifar10-train.npz").split(VALIDATION_IMAGES, 7)


def budget_and_test():
    return open_data(FOLDER / "cifar10-test.npz").split(SEEN_TEST_IMAGES, 0)


def harden(folder, defense, device, **options):
    training, budget = validation_and_training()[1], budget_and_test()[0]
    trained = fine_tune(resnet20(), training, None, defense, validation=budget, device=device, **options)
    hp.save(trained.model, folder / "model.safetensors")
    (folder / "training.json").write_text(trained.record.to_json())


def judge(folder, device, images=2000, validate=False, **options):
    test, eps = budget_and_test()[1], json.loads((folder / "training.json").read_text())["settings"]["eps"]
    data, model = validation_and_training()[0] if validate else test, hp.load(folder / "model.safetensors").to(device)
    head = model.module.linear.weight.data
    head -= head.mean(0)  # no probability changes, and a picture painted under all classes would go
    record = hp.audit(model, data, limit=images, eps=eps, reference=resnet20(), workdir=folder, **options)
    hp.write_run(record, folder / "-".join(map(str, ["audit", images, validate, *options.values()])), overwrite=True)
    clean, worst, controls = (record.to_dict()[part] for part in ("clean", "worst_case", "controls"))
    print_row(
        folder.name,
        255 * eps,
        accuracy(model, data, model.device),
        clean["accuracy"],
        *(worst[name] for name in ("robust_accuracy", "fooling_rate", "vulnerability", "moved_rate")),
        clean["fidelity"],
        controls["spread"] / controls["reference_spread"],
        clean["faithfulness"],
        clean["runner_up_pcc"],
        *(answer.holds for answer in record.results.verdict.answers.values()),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("defense")
    parser.add_argument("--epochs", type=float, help="by default, the defense's own")
    parser.add_argument("--eps", help="by default 8/255, or what anchor finds")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--validate", action="store_true", help="audit held-out training images, to choose settings")
    parser.add_argument("--goals")
    parser.add_argument("--recipe", default="auto", help="of the audit")
    parser.add_argument("--steps", type=int, help="of the audit")
    given = vars(parser.parse_args())
    defense, epochs, eps = (given.pop(name) for name in ("defense", "epochs", "eps"))
    if not (given["folder"] / "model.safetensors").exists():
        harden(given["folder"], defense, given["device"], epochs=epochs, eps=eps, workdir=given["folder"])
    figures = "Clean, all", "Clean, audited", "Robust", "FR", "Vul", "Moved", "Fid", "Spread kept", "Faithfulness"
    print_row("Model", "ε", *figures, "Runner-up PCC", "Stable", "Undisguised", "Tied")
    judge(**given)


if __name__ == "__main__":
    keep_freed_memory()
    main()
