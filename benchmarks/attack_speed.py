"""Default `auto` beside the paper's 500 steps in a plain loop: time and strength, on correctly classified images.

python benchmarks/attack_speed.py [IMAGES] [DEVICE]
"""

import sys

import torch
from common import cifar10, print_row, resnet20, timed
from plain_loop import SQUARE, logits_and_maps, paper_attack

import heatproof as hp
from heatproof.attacks.goals import GOALS


def strength(model, images, labels, attacked, goal):
    with torch.no_grad():
        clean, (logits, maps) = logits_and_maps(model, images)[1], logits_and_maps(model, attacked)
    distance = (maps - (SQUARE.to(maps) if goal.explanation == "match" else clean)).square().mean()
    return f"{(logits.argmax(1) == labels).float().mean():.2f}, {distance:.5f}"


def main(count="64", device="cpu"):
    torch.manual_seed(0)
    model = resnet20().to(device).requires_grad_(False)
    images, labels = (part.to(device) for part in cifar10(2 * int(count)))
    correct = (model(images).argmax(1) == labels).nonzero()[: int(count), 0]
    images, labels = images[correct], labels[correct]
    paper_attack(model, images, labels, "ep", steps=2)
    hp.attack(model, images, labels, steps=2)
    print_row("Goal", "Plain: accuracy, For or Vul", "auto", "Plain, s", "auto, s", "Ratio")
    totals = torch.zeros(2)
    for name, goal in GOALS.items():
        if goal.explanation != "ignore":
            theirs, slow = timed(lambda name=name: paper_attack(model, images, labels, name))
            ours, fast = timed(lambda name=name: hp.attack(model, images, labels, name).images)
            totals += torch.tensor([slow, fast])
            print_row(
                name, *(strength(model, images, labels, x, goal) for x in (theirs, ours)), slow, fast, slow / fast
            )
    print_row("all", "", "", *totals.tolist(), float(totals[0] / totals[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
