"""A preset's `small` scale on the undefended ResNet-20, with fewer epochs and test images.

python benchmarks/short_study.py PRESET EPOCHS IMAGES OUT
"""

import sys

from common import CHECKPOINTS, FOLDER, MEAN, STD

import heatproof as hp
from heatproof.studies.spec import read_study

FILES = {"weights": CHECKPOINTS["undefended"], "data": "cifar10-train.npz", "test_data": "cifar10-test.npz"}
EXTRACTION = {"queries": 1000, "epochs": 20.0}


def main(preset, epochs, images, out):
    model = {"model": "resnet20", "mean": MEAN, "std": STD} | {key: str(FOLDER / name) for key, name in FILES.items()}
    study = read_study(preset, "small", model)
    changes = {
        "audit": study.audit.model_copy(update={"images": int(images)}),
        "defenses": {name: each.model_copy(update={"epochs": float(epochs)}) for name, each in study.defenses.items()},
        "extraction": {name: each.model_copy(update=EXTRACTION) for name, each in study.extraction.items()},
    }
    print(hp.study(study.model_copy(update=changes), out))


if __name__ == "__main__":
    main(*sys.argv[1:])
