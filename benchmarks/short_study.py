"""A preset's `small` scale on the undefended ResNet-20, with fewer epochs and test images.

python benchmarks/short_study.py PRESET EPOCHS IMAGES OUT
"""

import sys

from common import CHECKPOINTS, FOLDER, MEAN, STD

import heatproof as hp
from heatproof.studies.spec import read_study

FILES = {"weights": CHECKPOINTS["undefended"], "data": "cifar10-train.npz", "test_data": "cifar10-test.npz"}


def main(preset, epochs, images, out):
    model = {"model": "resnet20", "mean": MEAN, "std": STD} | {key: str(FOLDER / name) for key, name in FILES.items()}
    study = read_study(preset, "small", model)
    study.audit.images = int(images)
    for defense in study.defenses.values():
        defense.epochs = float(epochs)
    for extraction in study.extraction.values():
        extraction.queries, extraction.epochs = 1000, 20
    print(hp.study(study, out))


if __name__ == "__main__":
    main(*sys.argv[1:])
