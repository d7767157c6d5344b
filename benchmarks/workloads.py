"""Models and images that no setting was tuned on. The weights are random, so that nothing needs a network."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from common import cifar10

from heatproof.models.zoo import build


@dataclass(frozen=True)
class Workload:
    architecture: str
    side: int
    count: int
    """Images for Grad-CAM. Costlier features take a share of them."""

    def __str__(self):
        return f"{self.architecture.rpartition(':')[2]}, {self.side} px"

    def model(self):
        torch.manual_seed(0)
        model = build({"name": self.architecture, "classes": 10}, pretrained=False)
        with torch.no_grad(), model.learning():  # BatchNorm needs statistics, or a deep network's logits overflow
            for _ in range(20 if self.side < 100 else 1):
                model(self.images(8)[0])
        return model.eval()

    def images(self, count):
        images, labels = cifar10(count, "train")
        return (F.interpolate(images, self.side, mode="bilinear") * 255).round() / 255, labels


WORKLOADS = {
    "small": Workload("resnet32", 32, 512),
    "tenfold": Workload("resnet32", 32, 5120),
    "resnet": Workload("timm:resnet18", 224, 64),
    "vgg": Workload("torchvision:vgg11_bn", 224, 16),
    "vit": Workload("timm:vit_small_patch16_224", 224, 32),
}
