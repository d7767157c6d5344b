"""`auto` beside the paper's 500 steps in a plain loop, and one attack step beside the hardware's matrix rate."""

from functools import partial

import torch
from common import CHECKPOINTS, cifar10, fastest, print_row, resnet20, timed
from plain_loop import logits_and_maps, paper_attack, square

import heatproof as hp
from heatproof.attacks.goals import GOALS
from heatproof.models.inputs import prepare
from heatproof.runtime.devices import has_fast_bfloat16

LADDER = (8, 12, 16, 20, 24, 30, 36, 42, 48, 64)
FLOP_PER_STEP = 164e6
"""A ResNet-20's forward pass and input gradient, for one image."""


def to_equal_strength(count, device, goals, name="undefended", data=None):
    """`auto` gets the fewest steps that match the plain loop on both the prediction and the map."""
    torch.manual_seed(0)
    model = (resnet20(name) if name in CHECKPOINTS else hp.load(name)).to(device).requires_grad_(False)
    sample = data and prepare(model, data, limit=2 * count).data
    images, labels = (part.to(device) for part in ((sample.read(), sample.labels) if data else cifar10(2 * count)))
    correct = (model(images).argmax(1) == labels).nonzero()[:count, 0]
    images, labels = images[correct], labels[correct]
    paper_attack(model, images, labels, "ep", steps=2)
    hp.attack(model, images, labels, steps=2)
    print_row("Goal", "Plain: met, map", "s", "Default: met, map", "s", "Ratio", "Equal at steps", "s", "Ratio")
    for name, goal in GOALS.items():
        if goal.explanation == "ignore" or (goals and name not in goals):
            continue
        strength = partial(_strength, model, images, labels, goal)
        attacked, slow = timed(partial(paper_attack, model, images, labels, name))
        found, default = timed(partial(hp.attack, model, images, labels, name))
        theirs, equal = strength(attacked), ("none", "", "")
        for steps in LADDER:
            short, seconds = timed(partial(hp.attack, model, images, labels, name, steps=steps))
            if all(ours >= other for ours, other in zip(strength(short.images), theirs)):
                equal = steps, seconds, slow / seconds
                break
        print_row(name, _shown(theirs), slow, _shown(strength(found.images)), default, slow / default, *equal)


def step_rate(device):
    model, count = resnet20().to(device), 4096 if device == "cuda" else 128
    images, labels = (part.to(device) for part in cifar10(count))
    dtype = torch.bfloat16 if has_fast_bfloat16(images.device) else torch.float32
    matrix = torch.randn(2 * [8192 if device == "cuda" else 2048], dtype=dtype, device=device)
    attacks = {n: partial(hp.attack, model, images, labels, "pp-targeted", "paper", steps=n) for n in (4, 44)}
    seconds = fastest(attacks | {"matrix": lambda: [matrix @ matrix for _ in range(10)]}, 3)
    rate, limit = 40 * count / (seconds[44] - seconds[4]), 20 * len(matrix) ** 3 / seconds["matrix"]
    print_row("Image-steps a second", "Matrix rate, GFLOP/s", "Share of it")
    print_row(round(rate), round(limit / 1e9), rate * FLOP_PER_STEP / limit)
    print_row("Plain loop's batch", "Image-steps a second")
    for size in sorted({128, count}):
        plain = partial(paper_attack, model.requires_grad_(False), images[:size], labels[:size], "pp-targeted", 20)
        print_row(size, round(20 * size / fastest({"plain": plain})["plain"]))


@torch.no_grad()
def _strength(model, images, labels, goal, attacked):
    """Higher is stronger in both."""
    clean, (logits, maps) = logits_and_maps(model, images)[1], logits_and_maps(model, attacked)
    met = ((logits.argmax(1) == labels) == (goal.prediction == "keep")) | (goal.prediction == "ignore")
    distance = (maps - (square(images) if goal.explanation == "match" else clean)).square().mean().item()
    return met.float().mean().item(), distance if goal.explanation == "disrupt" else -distance


def _shown(strength):
    return f"{strength[0]:.3f}, {abs(strength[1]):.5f}"
