"""Are heatproof's predictions on a folder of photographs those of each model's own library?

    python benchmarks/library_predictions.py FOLDER [--sample 40]

The module's input is compared on every photograph. The networks run on a seeded sample, and on every photograph
whose input differs by more than float rounding.
"""

import argparse
import time
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image

import heatproof as hp
from heatproof.models.inputs import prepare

MODELS = ("timm:resnet18.a1_in1k", "timm:resnet50.a1_in1k", "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224")
ROUNDING = 1e-3
"""In grey levels."""


def library_pipeline(name):
    source, _, short = name.partition(":")
    if source == "timm":
        net = timm.create_model(short, pretrained=True).eval()
        return timm.data.create_transform(**timm.data.resolve_model_data_config(net)), net
    processor = transformers.AutoImageProcessor.from_pretrained(short)
    net = transformers.AutoModelForImageClassification.from_pretrained(short).eval()
    return lambda picture: processor(picture, return_tensors="pt").pixel_values[0], lambda x: net(x).logits


@torch.no_grad()
def compare(name, folder, sample):
    transform, net = library_pipeline(name)
    inputs = prepare(hp.load(name), folder, labelled=False, read_ahead=False)
    model, data = inputs.model, inputs.data
    chosen = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:sample].tolist()
    gaps, equal, logit_gaps, reading = [], [], [0.0], 0.0
    for row in range(len(data)):
        wanted = transform(Image.open(folder / data.name(row)).convert("RGB"))[None]
        started = time.process_time()
        image = data.read(slice(row, row + 1))
        reading += time.process_time() - started
        gaps.append(float(((model._standardise(image) - wanted) * model.std).abs().max() * 255))
        if row in chosen or gaps[-1] > ROUNDING:
            ours, theirs = model(image), net(wanted)
            equal.append(int(ours.argmax()) == int(theirs.argmax()))
            logit_gaps.append(float((ours - theirs).abs().max()))
    print(
        f"{name}: input equal on {sum(gap <= ROUNDING for gap in gaps)} of {len(gaps)} (largest gap {max(gaps):.1g} "
        f"grey levels); prediction equal on {sum(equal)} of {len(equal)} (largest logit gap {max(logit_gaps):.1g}); "
        f"{1000 * reading / len(gaps):.1f} ms to read a photograph",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, default=40)
    options = parser.parse_args()
    for name in MODELS:
        compare(name, options.folder, options.sample)
