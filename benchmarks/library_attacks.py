"""grad-cam's and Captum's objects beside the built-in explainers, on the undefended ResNet-20 with the prediction kept.

python benchmarks/library_attacks.py IMAGES

Both attacks of a pair are judged by the object's maps. Integrated gradients cost much, and get one round of 12 steps.
"""

import sys

import common
from captum.attr import IntegratedGradients
from pytorch_grad_cam import GradCAM

import heatproof as hp
from heatproof.attacks.searches import MapSearch
from heatproof.metrics.maps import has_moved, mse

model, (images, _) = common.resnet20(), common.cifar10(int(sys.argv[1]))
short = {"recipe": MapSearch("wanted", 0.6, "anticorrelate", restart=0), "steps": 12}
pairs = {
    "gradcam": (GradCAM(model.module, [model.module.layer3]), {}),
    "integrated-gradients": (IntegratedGradients(model), short),
}
common.print_row("Attacked through", "Moved", "Vul")
for name, (shipped, options) in pairs.items():
    own, other = (hp.attack(model, images, goal="pp-untargeted", explainer=each, **options) for each in (shipped, name))
    for label, maps in ((type(shipped).__name__, own.maps), (name, hp.explain(model, other.images, shipped))):
        moved = has_moved(maps, own.clean_maps).float().mean().item()
        common.print_row(label, moved, mse(maps, own.clean_maps).mean().item())
