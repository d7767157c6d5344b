"""The bundled model behind blurred gradients, rounding and noise, beside the plain one.

PYTHONPATH=tests python benchmarks/fallback.py IMAGES
"""

import sys

import torch
from common import print_row
from helpers import Wrapped
from weak import blurred_gradient

import heatproof as hp

MODELS = {
    "plain": Wrapped(),
    "blurred gradients": blurred_gradient(),
    "rounding": Wrapped(lambda x: (x * 255).round() / 255),
    "noise": Wrapped(lambda x: x + 0.01 * torch.randn_like(x)),
}
images, labels = (part[: int(sys.argv[1])] for part in hp.example_data())
print_row("Model", "Robust accuracy", "Moved", "Failed checks")
for name, model in MODELS.items():
    found = hp.audit(model, images, labels, "po,pp-untargeted").results
    failed = ", ".join(check.name for check in found.failed_checks)
    print_row(name, found.worst_case["robust_accuracy"], found.worst_case["moved_rate"], failed)
