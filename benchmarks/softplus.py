"""Put the ReLUs back into a softplus network of the study `published`, and keep the figures in figures.jsonl.

python benchmarks/softplus.py crc runs/papers

The ReLU network judges the paper's attack twice: as run on the softplus network, and as run on itself.
"""

import sys
from pathlib import Path

from common import cifar10
from measured import keep
from papers import load_study

import heatproof as hp
from heatproof.attacks.targets import make_target
from heatproof.data.sources import open_data
from heatproof.metrics.intervals import wilson
from heatproof.metrics.maps import mse
from heatproof.models.loading import adjusted
from heatproof.studies.keys import expand
from heatproof.studies.store import JobStore
from heatproof.training.evaluate import accuracy

CLASSIFIED, ATTACKED = 2000, 100


def share(rate, count):
    return [round(number, 4) for number in (rate, *wilson(rate, count))]


def main(defense, out):
    jobs = expand(load_study("published", "paper"))
    job = next(job for job in jobs if job.kind == "harden" and job.labels["defense"] == defense)
    trained = hp.load(JobStore(Path(out)).folder(job.key) / "model.safetensors")
    relu = adjusted(trained, softplus=0)
    images, labels = cifar10(CLASSIFIED)
    target, figures = make_target("square", tuple(images.shape[2:])), {}
    for name, model in {"softplus": trained, "relu": relu}.items():
        maps = hp.explain(relu, hp.attack(model, images[:ATTACKED], labels[:ATTACKED], "dual-targeted", "paper").images)
        fooled = (mse(maps, target.map) < target.tau).float().mean().item()
        right = accuracy(model, open_data(images, labels), model.device)
        figures[name] = {"accuracy": share(right, CLASSIFIED), "fooling_rate": share(fooled, ATTACKED)}
    keep([{"where": {"study": "softplus", "defense": defense}, "release": hp.__version__, "figures": figures}])


if __name__ == "__main__":
    main(*sys.argv[1:])
