"""How far `pp-untargeted` moves each differentiable explainer's map, beside noise of the same ε.

python benchmarks/explainer_attacks.py [IMAGES [EXPLAINER…]]
"""

import sys

from common import cifar10, print_row, resnet20

import heatproof as hp
from heatproof.explainers.table import EXPLAINERS


def main(count="16", *names):
    model, (images, labels) = resnet20(), cifar10(int(count))
    print_row("Explainer", "Vul", "Under noise", "Ratio", "PCC", "Under noise", "Prediction kept")
    for name in names or [name for name, explainer in EXPLAINERS.items() if explainer.gradient]:
        record = hp.audit(model, images, labels, "pp-untargeted", explainer=name)
        both = record.results.goals["pp-untargeted"], record.results.controls.noise
        moved, noise = (float(each["vulnerability"]) for each in both)
        kept = float(record.samples["prediction_as_wanted"].mean())
        print_row(name, moved, noise, moved / noise, *(float(each["vulnerability_pcc"]) for each in both), kept)


if __name__ == "__main__":
    main(*sys.argv[1:])
