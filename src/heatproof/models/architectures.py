"""The built-in networks: He et al.'s CIFAR ResNets, and the bundled example's small CNN."""

import re
from typing import Any, Required, TypedDict

import torch.nn.functional as F
from torch import Tensor, nn


class Architecture(TypedDict, total=False):
    """How to build a module. A model file holds this as JSON."""

    name: Required[str]
    """A `--model` form."""
    classes: int
    channels: int
    """For the built-in networks. A library's network keeps its own, and pictures are converted for it."""
    size: tuple[int, int]
    """For timm's networks that are built for one input size."""
    variant: str
    """The name under which timm registers the network."""
    arguments: Any
    """For the library's builder."""
    config: Any
    """The library's own configuration of the network."""


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride=2 if self.padding else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.padding:
            # Every second pixel. With the channels moved last, the gradient keeps that layout.
            x = F.pad(x.movedim(1, 3)[:, ::2, ::2], (self.padding, self.padding)).movedim(3, 1)
        return residual.add_(x).relu_()


class CifarResNet(nn.Module):
    def __init__(self, depth: int = 20, classes: int = 10, channels: int = 3) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(*(Block(outputs if i else inputs, outputs) for i in range((depth - 2) // 6)))

        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, classes)
        for part in self.modules():
            if isinstance(part, nn.Conv2d):
                nn.init.kaiming_normal_(part.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


def conv_unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class SmallCNN(nn.Module):
    def __init__(self, classes: int = 10, channels: int = 1) -> None:
        super().__init__()
        self.features = nn.Sequential(
            conv_unit(channels, 16), conv_unit(16, 32, 2), conv_unit(32, 32), conv_unit(32, 64, 2), conv_unit(64, 64)
        )
        self.linear = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.features(x).mean((2, 3)))


def is_built_in(name: str) -> bool:
    depth = re.fullmatch(r"resnet(\d+)", name)
    # 50 and 152 fit the formula too, but whoever writes them means the ImageNet networks.
    return name == "small-cnn" or bool(depth and int(depth[1]) % 6 == 2 and int(depth[1]) not in (2, 50, 152))


def built_in(name: str, classes: int, channels: int) -> nn.Module:
    if name == "small-cnn":
        return SmallCNN(classes, channels)
    return CifarResNet(int(name.removeprefix("resnet")), classes, channels)
