"""heatproof's public calls, set-up included, beside the same work in other libraries."""

import foolbox
import numpy as np
import torch
import torchattacks
from captum.attr import IntegratedGradients, LayerAttribution, LayerGradCam, NoiseTunnel, Saliency
from common import EPS, fastest, plain, print_row
from lime.lime_image import LimeImageExplainer
from pytorch_grad_cam import GradCAM

import heatproof as hp
from heatproof.explainers.masking import superpixels

PGD_STEPS, SAMPLES = 10, 16


def in_batches(work, size, *tensors):
    return torch.cat([torch.as_tensor(work(*parts)) for parts in zip(*(each.split(size) for each in tensors))])


def pgd(model, images, labels, batch):
    module = plain(model)
    theirs, wrapped = (
        torchattacks.PGD(module, EPS, 2 / 255, PGD_STEPS),
        foolbox.PyTorchModel(module, (0, 1), model.device),
    )
    attack = foolbox.attacks.LinfPGD(abs_stepsize=2 / 255, steps=PGD_STEPS)
    return {
        "heatproof": lambda: hp.attack(model, images, labels, "po", "paper", steps=PGD_STEPS).images,
        "torchattacks": lambda: in_batches(theirs, batch, images, labels),
        "Foolbox": lambda: in_batches(lambda x, y: attack(wrapped, x, y, epsilons=EPS)[1], batch, images, labels),
    }


def gradcam(model, images, labels, batch):
    module, found = plain(model), model.explained_layer(images)
    layer = model.module.get_submodule(found.name)

    def captum(x, y):
        maps = LayerGradCam(module, layer).attribute(x, y, relu_attributions=True).detach()
        maps = LayerAttribution.interpolate(maps.view(len(x), 1, -1, maps.shape[-1]), x.shape[2:], "bilinear")
        low, high = maps.amin((2, 3), keepdim=True), maps.amax((2, 3), keepdim=True)
        return (maps - low) / (high - low + 1e-8)

    def grad_cam():
        with GradCAM(module, [layer], found.as_grid) as cam:
            return in_batches(lambda x: cam(x, None), batch, images)

    return {
        "heatproof": lambda: hp.explain(model, images, "gradcam", labels),
        "Captum": lambda: in_batches(captum, batch, images, labels),
        "grad-cam": grad_cam,
    }


def integrated_gradients(model, images, labels, batch):
    method = IntegratedGradients(plain(model))

    def captum(x, y):
        return method.attribute(x, target=y, n_steps=SAMPLES).abs().sum(1)

    return {
        "heatproof": lambda: hp.explain(model, images, "integrated-gradients", labels, samples=SAMPLES),
        "Captum": lambda: in_batches(captum, max(1, batch // SAMPLES), images, labels),
    }


def smoothgrad(model, images, labels, batch):
    method = NoiseTunnel(Saliency(plain(model)))

    def captum(x, y):
        return method.attribute(x.clone().requires_grad_(), target=y, nt_samples=SAMPLES, stdevs=0.1).sum(1)

    return {
        "heatproof": lambda: hp.explain(model, images, "smoothgrad", labels, samples=SAMPLES),
        "Captum": lambda: in_batches(captum, max(1, batch // SAMPLES), images, labels),
    }


def lime(model, images, labels, batch, samples=1000):
    module = plain(model)

    @torch.no_grad()
    def predict(pictures):
        return module(torch.from_numpy(pictures).permute(0, 3, 1, 2).to(images)).softmax(1).cpu().numpy()

    def theirs(image):
        picture, segments = np.ascontiguousarray(image.permute(1, 2, 0).cpu()), superpixels(image).cpu().numpy()
        options = {"num_samples": samples, "batch_size": batch, "segmentation_fn": lambda _: segments}
        return LimeImageExplainer().explain_instance(picture, predict, top_labels=1, **options)

    return {
        "heatproof": lambda: hp.explain(model, images, "lime", samples=samples),
        "lime": lambda: [theirs(image) for image in images],
    }


def short_lime(*given):
    return lime(*given, samples=100)


# Each with the share of a workload's images that it takes.
RACES = {pgd: 1 / 4, gradcam: 2, integrated_gradients: 1 / 8, smoothgrad: 1 / 8, lime: 1 / 128, short_lime: 1 / 128}


def race(workloads, device, only=None):
    """Peers get batches that suit the device, not their defaults."""
    print_row("Work", "Model", "Images", "heatproof, s", "Peer", "Peer, s", "Ratio")
    for workload in workloads:
        model = workload.model().to(device)
        batch = max(8, 2**17 // workload.side**2) * (16 if device == "cuda" else 1)
        for contest, share in RACES.items():
            if only and contest.__name__ not in only:
                continue
            count = max(
                1, round(workload.count * share * (1 if device == "cpu" or contest in (lime, short_lime) else 16))
            )
            images, labels = (part.to(device) for part in workload.images(count))
            seconds = fastest(contest(model, images, labels, batch))
            ours = seconds.pop("heatproof")
            for peer, theirs in seconds.items():
                print_row(contest.__name__, workload, count, ours, peer, theirs, theirs / ours)
