"""The substitutes' architectures. The second paper gives none, so these are heatproof's choice."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.models.architectures import conv_unit
from heatproof.runtime.devices import has_fast_bfloat16

WIDTH, DEEP_WIDTH = 64, 96


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Beside(nn.ModuleList):
    """Runs its members on the same input and joins their channels. One that gives a vector has it repeated."""

    def forward(self, x: Tensor) -> Tensor:
        outputs = [member(x) for member in self]
        return torch.cat([output.expand(-1, -1, *outputs[0].shape[2:]) for output in outputs], dim=1)


def stem(images: Tensor) -> list[nn.Module]:
    """Ends at about 16 pixels a side."""
    return [conv_unit(images.shape[1], 32, stride=2 if max(images.shape[2:]) > 40 else 1), _halve()]


def encoder(images: Tensor) -> nn.Sequential:
    return nn.Sequential(*stem(images), conv_unit(32, WIDTH), _halve(), conv_unit(WIDTH, WIDTH))


def deep_encoder(images: Tensor) -> nn.Sequential:
    last = Residual(conv_unit(DEEP_WIDTH, DEEP_WIDTH), conv_unit(DEEP_WIDTH, DEEP_WIDTH))
    return nn.Sequential(*stem(images), conv_unit(32, 64), conv_unit(64, 64), _halve(), conv_unit(64, DEEP_WIDTH), last)


class Network(nn.Module):
    """Features, then a 1×1 convolution: a picture with `outputs` channels, at the features' resolution."""

    def __init__(self, features: nn.Module, width: int, outputs: int) -> None:
        super().__init__()
        self.features, self.project = features, nn.Conv2d(width, outputs, 1)

    def dense(self, images: Tensor) -> Tensor:
        return self.project(self.encode(images))

    def encode(self, images: Tensor) -> Tensor:
        inputs = ((images - 0.5) * 4).contiguous(memory_format=torch.channels_last)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=has_fast_bfloat16(images.device)):
            return self.features(inputs).float()


class Substitute(Network):
    """Its dense output is a class activation map for each class, and their means are the logits."""

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(images).mean((2, 3))


class Autoencoder(Network):
    def __init__(self, images: Tensor, channels: int) -> None:
        super().__init__(nn.Sequential(encoder(images), conv_unit(WIDTH, WIDTH)), WIDTH, channels * 16)

    @property
    def encoder(self) -> nn.Module:
        return self.features.get_submodule("0")

    def forward(self, images: Tensor) -> Tensor:
        return F.interpolate(F.pixel_shuffle(self.dense(images), 4), images.shape[2:], mode="bilinear")


def classifier_on(branches: list[nn.Module], width: int, classes: int) -> Substitute:
    return Substitute(nn.Sequential(Beside(branches), conv_unit(width, WIDTH)), WIDTH, classes)


def of_class(dense: Tensor, classes: Tensor) -> Tensor:
    return dense.take_along_dim(classes[:, None, None, None], 1)[:, 0]


def _halve() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)
