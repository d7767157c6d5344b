"""Does heatproof run the very model that its library runs? One small model of each kind, from `small_models.py`.

    python benchmarks/model_sweep.py sweep.jsonl [--only timm:vit hf:] [--keep FOLDER]

A model that has a line in the file is not run again. For each, four things are checked against the library:
a checkpoint with a replaced head loads and gives its logits, the input is within one grey level of its own,
a saved file gives the same logits, and the map lies where planted patches stir the layer.
"""

import argparse
import json
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import small_models
import torch
import transformers
from geometry import check_geometry
from PIL import Image

import heatproof as hp
from heatproof.models.inputs import prepare
from heatproof.models.loading import adjusted

OUTCOMES = ("right", "unclear", "refused", "wrong", "crashed", "not built")
"""Unclear: all is right but the geometry, which the random weights leave open. Not built: the library itself failed."""


class Fed(BaseException):
    """Ends a pass once the module's input is known."""


def logits_of(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def set_scale(norm, inputs):
    """One scale for the whole input of a BatchNorm. Statistics by channel would make the network chaotic."""
    norm.running_var.fill_(scale := inputs[0].square().mean() + 1e-12)
    if norm.affine:
        norm.weight.fill_((1 + norm.eps / scale).sqrt())


def enliven(module, images):
    """Fresh weights are full of zeros and of tiny scales, under which a wrong model gives the right logits."""
    with torch.no_grad():
        for weight in module.parameters():
            if weight.numel() and weight.abs().max() < 1e-3:
                weight.normal_(0, 0.02)
        norms = [part for part in module.eval().modules() if isinstance(part, torch.nn.modules.batchnorm._BatchNorm)]
        hooks = [part.register_forward_pre_hook(set_scale) for part in norms]
        if hooks:
            module(images)
        for hook in hooks:
            hook.remove()


def input_gap(model, transform, folder):
    """In grey levels, over a wide picture, a tall one and one of the model's own size."""

    def stop(_, inputs):
        raise Fed(inputs[0][0])

    gaps = []
    (folder / "photos").mkdir()
    for size in ((241, 353), (310, 187), model.preprocessing.size):
        picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
        picture.save(folder / "photos/a.bmp")
        with model.module.register_forward_pre_hook(stop):
            try:
                prepare(model, folder / "photos")
            except Fed as fed:
                gaps.append(float((fed.args[0] - transform(picture)).abs().max() * model.std.max() * 255))
    return max(gaps)


def same(found, wanted):
    """Far closer to the library's logits than those are to each other for two images."""
    return found.shape == wanted.shape and bool(
        (found - wanted).abs().max() < 0.01 * (wanted[0] - wanted[1]).abs().max()
    )


def check(name, folder, keep, row):
    """Fill in `row` and give the outcome. `row["step"]` says how far it came."""
    torch.manual_seed(0)
    with small_models.original(name, folder) as original:
        with suppress(Exception):  # some take no plain image, and heatproof must then refuse them
            shape = original.transform(Image.new("RGB", (64, 64))).shape
            enliven(original.module, torch.randn(1, *(3, *[small_models.SIDE] * 2) if original.any_size else shape))
        source, weights = original.write()
        row["step"] = "head"
        model = hp.load(source, weights)
        row["step"] = "input"
        row["grey levels"] = input_gap(model, original.transform, folder)
        model = adjusted(model, size=small_models.SIDE) if original.any_size else model
        shape = (3, *model.preprocessing.size)
        images = torch.rand(2, *shape) * torch.tensor([1, 0.3]).view(2, 1, 1, 1)
        with torch.no_grad():
            row["step"] = "logits"
            found = prepare(model, images).model(images)
            inputs = (images - model.mean) / model.std
            wanted = logits_of(original.module.eval()(inputs.flip(1) if model.preprocessing.bgr else inputs))
            row["head"] = same(found, wanted)
            row["step"] = "saved"
            hp.save(model, path := (keep or folder) / f"{name.replace(':', '-')}.safetensors")
            row["saved"] = same(hp.load(path)(images), wanted)
        row["step"] = "geometry"
        geometry = check_geometry(model, shape)
        row["detail"] = geometry.detail
    return geometry.verdict if row["head"] and row["saved"] and row["grey levels"] <= 1 else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="beginnings of names")
    parser.add_argument("--keep", type=Path, help="keep the saved models, to open them under other library versions")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    rows = {row["name"]: row for row in map(json.loads, lines)}
    for name in small_models.names():
        if name in rows or not name.startswith(tuple(options.only)):
            continue
        row, started = {"name": name, "step": "build"}, time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            try:
                row["outcome"] = check(name, Path(folder), options.keep, row)
            except Exception as error:
                refused = "refused" if isinstance(error, hp.InputError) else "crashed"
                row |= {"outcome": "not built" if row["step"] == "build" else refused, "detail": str(error)[:400]}
        rows[name] = row | {"seconds": round(time.process_time() - started, 1)}
        with options.results.open("a") as file:
            print(json.dumps(rows[name]), file=file)
    for row in rows.values():
        if row["outcome"] != "right":
            print(row)
    for source in ("timm", "torchvision", "hf"):
        counts = Counter(row["outcome"] for name, row in rows.items() if name.startswith(f"{source}:"))
        print(f"{source}: {counts.total()} models,", ", ".join(f"{counts[each]} {each}" for each in OUTCOMES))
    print(f"Largest input gap: {max(row.get('grey levels', 0) for row in rows.values()):.3g} grey levels")
    print(f"CPU time: {sum(row['seconds'] for row in rows.values()) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
