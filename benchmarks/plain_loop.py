"""The first paper's attack as a plain eager float32 loop, with ReLU, and for a CIFAR ResNet the closed-form map."""

import torch
import torch.nn.functional as F
from common import EPS

from heatproof.attacks.goals import GOALS
from heatproof.attacks.targets import make_target
from heatproof.explainers.table import EXPLAINERS


def square(images):
    return make_target("square", images.shape[2:]).map.to(images)


def logits_and_maps(model, images):
    net = model.module
    if not hasattr(net, "linear"):
        found = EXPLAINERS["gradcam"](model, images, None, images.requires_grad)
        return found.logits, found.maps
    features = net.layer3(net.layer2(net.layer1(F.relu(net.bn1(net.conv1((images - model.mean) / model.std))))))
    logits = net.linear(features.mean((2, 3)))
    maps = torch.einsum("nchw,nc->nhw", features, net.linear.weight[logits.argmax(1)]).relu()
    maps = F.interpolate(maps[:, None], 32, mode="bilinear")[:, 0]
    maps = maps - maps.amin((1, 2), keepdim=True)
    return logits, maps / (maps.amax((1, 2), keepdim=True) + 1e-8)


def paper_attack(model, images, labels, name, steps=500):
    goal = GOALS[name]
    with torch.no_grad():
        logits, clean = logits_and_maps(model, images)
    classes = logits.scatter(1, labels[:, None], -torch.inf).argmax(1) if goal.prediction == "change" else labels
    reference = square(images) if goal.explanation == "match" else clean
    sign = -1 if goal.explanation == "disrupt" else 1
    low, high = (images - EPS).clamp_min(0), (images + EPS).clamp_max(1)
    attacked = images.clone() if sign > 0 else low + torch.rand_like(images) * (high - low)
    for _ in range(steps):
        logits, maps = logits_and_maps(model, attacked.requires_grad_())
        loss = (1 - goal.paper_gamma) * F.cross_entropy(logits, classes)
        loss = loss + goal.paper_gamma * sign * (maps - reference).square().mean()
        (gradient,) = torch.autograd.grad(loss, attacked)
        attacked = (attacked.detach() - goal.paper_step * gradient.sign()).clamp(low, high)
    return (attacked * 255).round() / 255
