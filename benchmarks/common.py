"""The two ResNet-20 checkpoints and CIFAR-10, from the folder in HEATPROOF_TEST_DATA (see CONTRIBUTING.md)."""

import os
import time
from pathlib import Path

import torch

import heatproof as hp
from heatproof.data.sources import open_data

FOLDER = Path(os.environ["HEATPROOF_TEST_DATA"])
CHECKPOINTS = {"undefended": "resnet20-12fca82f.th", "defended": "resnet20-pgd-at.safetensors"}
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
EPS = 8 / 255


def resnet20(checkpoint="undefended"):
    return hp.load("resnet20", FOLDER / CHECKPOINTS[checkpoint], mean=MEAN, std=STD)


def cifar10(count, split="test"):
    data = open_data(FOLDER / f"cifar10-{split}.npz").sample(count, seed=0)
    return data.read(), data.labels


class Normalise(torch.nn.Module):
    def __init__(self, mean, std):
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, images):
        return (images - self.mean) / self.std


def plain(model):
    """The bare module behind its normalisation, as a peer's user would write it."""
    return torch.nn.Sequential(Normalise(model.mean, model.std), model.module).eval()


def timed(work):
    """On one thread the processor's time counts, which other jobs on the machine do not disturb."""
    clock = time.process_time if torch.get_num_threads() == 1 and not torch.cuda.is_available() else time.perf_counter
    started = clock()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, clock() - started


def fastest(works, repeats=2):
    """Each one's best time, taking turns so that a slow spell hits all alike."""
    rounds = [{name: timed(work)[1] for name, work in works.items()} for _ in range(repeats)]
    return {name: min(seconds[name] for seconds in rounds) for name in works}


def print_row(*cells):
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
