"""Put the ReLUs back into a softplus network of the study `published`, and keep the figures in figures.jsonl.

python benchmarks/softplus.py crc runs/papers

The ReLU network judges the paper's attack twice: as run on the softplus network, and as run on itself.
"""

import sys
from pathlib import Path

import torch
from common import cifar10
from measured import keep
from papers import load_study

import heatproof as hp
from heatproof.attacks.targets import make_target
from heatproof.metrics.intervals import wilson
from heatproof.metrics.maps import mse
from heatproof.models.loading import adjusted
from heatproof.studies.keys import expand
from heatproof.studies.store import JobStore

CLASSIFIED, ATTACKED = 2000, 100


def share(flags):
    rate = float(flags.float().mean())
    return [round(number, 4) for number in (rate, *wilson(rate, len(flags)))]


def main(defense, out):
    jobs = expand(load_study("published", "paper"))
    job = next(job for job in jobs if job.kind == "harden" and job.labels["defense"] == defense)
    trained = hp.load(JobStore(Path(out)).folder(job.key) / "model.safetensors")
    relu = adjusted(trained, softplus=0)
    images, labels = cifar10(CLASSIFIED)
    target, figures = make_target("square", tuple(images.shape[2:])), {}
    for name, model in {"softplus": trained, "relu": relu}.items():
        with torch.no_grad():
            predictions = torch.cat([model(part).argmax(1) for part in images.split(100)])
        maps = hp.explain(relu, hp.attack(model, images[:ATTACKED], labels[:ATTACKED], "dual-targeted", "paper").images)
        fooled = mse(maps, target.map.expand_as(maps)) < target.tau
        figures[name] = {"accuracy": share(predictions == labels), "fooling_rate": share(fooled)}
    keep([{"where": {"study": "softplus", "defense": defense}, "release": hp.__version__, "figures": figures}])


if __name__ == "__main__":
    main(*sys.argv[1:])
