"""`po` beside standard AutoAttack on the defended checkpoint.

python benchmarks/po_strength.py [IMAGES]
"""

import sys

from common import EPS, cifar10, plain, print_row, resnet20, timed
from pyautoattack import AutoAttack

import heatproof as hp


def main(count="128"):
    model = resnet20("defended").requires_grad_(False)
    images, labels = cifar10(int(count))
    standard = AutoAttack(plain(model), norm="Linf", eps=EPS, version="standard", seed=0, device="cpu")
    attacks = {
        "heatproof po": lambda: hp.attack(model, images, labels, "po").images,
        "AutoAttack": lambda: standard.run_standard_evaluation(images, labels, batch_size=128)[0],
    }
    print_row("Attack", "Robust accuracy", "Seconds")
    for name, attack in attacks.items():
        attacked, seconds = timed(attack)
        print_row(name, (model(attacked).argmax(1) == labels).float().mean().item(), seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
