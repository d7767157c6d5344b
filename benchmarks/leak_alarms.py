"""How often is Grad-CAM's leak to a copy from nothing found, and how often does noise raise an alarm?

python benchmarks/leak_alarms.py RUNS QUERIES [gradcam] [noise]

The victim is the bundled model. Each run has its own seed, and so its own queries and evaluation images.
"""

import sys

from common import print_row

import heatproof as hp
from heatproof.runtime.randomness import uniform_per_image

runs, queries, *kinds = sys.argv[1:]
model, (images, _) = hp.load(), hp.example_data()
victims = {"gradcam": model, "noise": lambda batch: (model(batch).argmax(1), uniform_per_image(batch, "maps")[:, 0])}
for kind in kinds or victims:
    for run in range(int(runs)):
        options = {"budgets": [], "serve": [], "eval_images": 400, "seed": 100 * run}
        found = hp.leak(victims[kind], images, int(queries), **options).results
        print_row(kind, run, found.verdict.level, found.leak.seeds, found.leak.gain, *found.leak.interval)
