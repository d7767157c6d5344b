"""Attacks by queries alone on a service that gives scores and Grad-CAM maps. `po` runs beside the Square Attack.

python benchmarks/query_attacks.py IMAGES QUERIES GOAL[,GOAL] [MODEL DATA]

By default, the service is the undefended ResNet-20 and the images are CIFAR-10's.
"""

import sys

import torch
from common import EPS, cifar10, print_row, resnet20

import heatproof as hp
from heatproof.explainers.table import EXPLAINERS
from heatproof.models.inputs import prepare
from heatproof.speedups.copies import frozen_copy


def main(count, queries, goals, name=None, data=None):
    model = hp.load(name) if name else resnet20()
    images = prepare(model, data, limit=int(count), labelled=False).data.read() if data else cifar10(int(count))[0]
    fast = frozen_copy(model, images, "maps", 0)

    def service(batch):
        found = EXPLAINERS["gradcam"](fast, batch)
        return found.logits, found.maps

    print_row("Goal", "Reached within 1,000", f"Within {queries}", "Median queries", "Mean")
    for goal in goals.split(","):
        rows = hp.audit(service, images, goals=goal, queries=int(queries), batch_size=32).samples
        report(goal, torch.tensor(rows["success"].fillna(False).tolist()), torch.tensor(rows["steps"].tolist()))
        if goal == "po":
            report("Square", *square(fast, images, int(queries)))


def square(model, images, budget):
    from pyautoattack.square import SquareAttack

    attack, labels = (
        SquareAttack(model, p_init=0.8, n_queries=budget, eps=EPS, seed=0, device="cpu"),
        model(images).argmax(1),
    )
    attack.init_hyperparam(images)
    spent, attacked = attack.attack_single_run(images, labels)
    return model(attacked).argmax(1) != labels, spent


def report(name, reached, spent):
    shares = (reached & (spent <= 1000)).float().mean().item(), reached.float().mean().item()
    print_row(name, *shares, int(spent.median()), round(spent.float().mean().item()))


if __name__ == "__main__":
    main(*sys.argv[1:])
