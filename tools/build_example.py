"""Rebuild the bundled example from Fashion-MNIST's four IDX files.

apt-get install dataset-fashion-mnist
python tools/build_example.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch

import heatproof as hp
from heatproof.data.sources import EXAMPLE

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
BUNDLED = {"train": 4000, "test": 3000}


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    prefix = "train" if split == "train" else "t10k"
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28), labels


def main(folder: Path) -> None:
    splits = {split: read_split(folder, split) for split in BUNDLED}
    for split, count in BUNDLED.items():
        images, labels = splits[split]
        np.savez_compressed(EXAMPLE / f"{split}.npz", images=images[:count, 0], labels=labels[:count], classes=CLASSES)
    model = hp.train("small-cnn", *splits["train"], epochs=8, lr=0.006, classes=CLASSES)
    hp.save(model, EXAMPLE / "model.safetensors")
    images, labels = (torch.tensor(array) for array in splits["test"])
    with torch.no_grad():
        correct = torch.cat([model(part / 255).argmax(1) for part in images.split(250)]) == labels
    print(f"Accuracy: {correct.float().mean():.2%} on the test split, {correct[:3000].float().mean():.2%} as bundled")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
