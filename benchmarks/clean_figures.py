"""Clean accuracy, Fid and spread of hardened ResNet-20s over the whole test split.

python benchmarks/clean_figures.py runs/anchor runs/trades
"""

import sys

import torch
from common import FOLDER, print_row, resnet20

import heatproof as hp
from heatproof.explainers.api import explain_batches
from heatproof.explainers.table import EXPLAINERS
from heatproof.inputs import prepare
from heatproof.metrics.maps import mse


def accuracy_and_maps(model):
    inputs = prepare(model, FOLDER / "cifar10-test.npz")
    parts = [(found.logits.argmax(1), found.maps) for *_, found in explain_batches(inputs, EXPLAINERS["gradcam"])]
    predictions, maps = map(torch.cat, zip(*parts))
    return (predictions == inputs.data.labels).float().mean().item(), maps


if __name__ == "__main__":
    _, original = accuracy_and_maps(resnet20())
    print_row("Model", "Clean", "Fid", "Spread kept")
    for folder in sys.argv[1:]:
        accuracy, maps = accuracy_and_maps(hp.load(f"{folder}/model.safetensors"))
        print_row(
            folder, accuracy, mse(maps, original).mean().item(), (maps.var(0).mean() / original.var(0).mean()).item()
        )
