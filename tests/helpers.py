import json
import time
from pathlib import Path

import torch
from torch import nn

import heatproof as hp

QUICK = ("--goals", "pp-targeted", "--steps", "2")


class Wrapped(nn.Module):
    """The example network, with something done to its input or its output."""

    def __init__(self, before=lambda x: x, after=lambda z: z):
        super().__init__()
        example = hp.load()
        self.net, self.before, self.after = example.module, before, after
        self.mean, self.std = float(example.mean), float(example.std)

    def forward(self, x):
        return self.after(self.net((self.before(x) - self.mean) / self.std))


def tiny_cnn(classes=3, channels=1, activation=nn.ReLU):
    return nn.Sequential(
        nn.Conv2d(channels, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        activation(),
        nn.Conv2d(6, 8, 3, stride=2, padding=1),
        activation(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, classes),
    ).eval()


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def without_run(found):
    return {key: value for key, value in found.items() if key != "run"}


def failed_checks(found):
    return {check["name"]: check["message"] for check in found["checks"] if not check["passed"]}


def scaled(maps):
    maps = torch.as_tensor(maps).detach().float()
    maps = maps - maps.amin((1, 2), keepdim=True)
    return maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-30)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
