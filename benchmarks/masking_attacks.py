"""The attack on a masking explainer of the undefended ResNet-20, with the prediction kept.

python benchmarks/masking_attacks.py IMAGES EXPLAINER GOAL [TARGET [SPLIT]]
"""

import sys
import time

from common import cifar10, print_row, resnet20

import heatproof as hp
from heatproof.attacks.targets import make_target
from heatproof.metrics.maps import mse


def main(count, explainer, goal, target="left-half", split="test"):
    model, (images, _) = resnet20(), cifar10(int(count), split)
    started = time.process_time()
    found = hp.attack(model, images, goal=goal, explainer=explainer, target=target)
    seconds, wanted = time.process_time() - started, make_target(target, (32, 32))
    distances = mse(found.maps, wanted.map)
    figures = mse(found.maps, found.clean_maps), distances, distances < wanted.tau, found.prediction_as_wanted
    print_row("Explainer", "Goal", "Vul", "For", "FR", "Prediction kept", "CPU seconds an image")
    print_row(explainer, goal, *(each.float().mean().item() for each in figures), seconds / len(images))


if __name__ == "__main__":
    main(*sys.argv[1:])
