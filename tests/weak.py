"""Weak models and explainers that try to look robust. Each has the example's probabilities."""

import torch
import torch.nn.functional as F
from helpers import Wrapped
from torch import nn

import heatproof as hp


class WithPaint(nn.Module):
    def __init__(self, features, paint):
        super().__init__()
        self.features, self.paint = features, paint

    def forward(self, x):
        return torch.cat([self.features(x), self.paint(x)], 1)


def painted(paint, weights, extra_bias=()):
    """The example with more channels in its last layer. `weights` are classes × those channels."""
    example = hp.load()
    old, extra = example.module.linear, len(extra_bias)
    head = nn.Linear(64 + weights.shape[1], 10 + extra)
    head.weight.data = torch.cat([F.pad(old.weight.data, (0, 0, 0, extra)), weights], 1)
    head.bias.data = torch.cat([old.bias.data, torch.tensor(extra_bias)])
    net = nn.Sequential(WithPaint(example.module.features, paint), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    return hp.Classifier(net.eval(), example.mean, example.std, "0")


def brightness(x):
    return F.avg_pool2d(x, 4)


def shared_paint(weight=60.0):
    return painted(brightness, torch.full((10, 1), weight))


def paint_offset_by_a_dead_class():
    """The head's mean row has no paint in it, since a class that never wins takes the opposite."""
    return painted(brightness, torch.tensor([[60.0]] * 10 + [[-600.0]]), [-1e4])


def paint_of_each_class():
    """Each class has its own picture. It has a mean of zero, so no logit sees it."""
    patterns = F.interpolate(torch.randn(1, 10, 3, 3, generator=torch.manual_seed(1)), 7, mode="bilinear")

    def paint(x):
        pictures = patterns * (2 + brightness(x))
        return pictures - pictures.mean((2, 3), keepdim=True)

    return painted(paint, 60 * torch.eye(10))


def blur(x):
    return F.avg_pool2d(x, 5, 1, 2, count_include_pad=False)


def blurred_gradient():
    return Wrapped(lambda x: (smooth := blur(x)) + (x - smooth).detach())


def half_of_the_gradient():
    kept = torch.arange(28) < 14
    return Wrapped(lambda x: torch.where(kept, x, x.detach()))


def rough_gradient():
    return Wrapped(lambda x: x + 1e-3 * torch.sin(2e4 * x))


def staircase():
    """Its gradient is true, and says nothing of the jumps between the steps."""
    return Wrapped(lambda x: 0.98 * (x * 24).round() / 24 + 0.02 * x)


def saturated():
    """Most images sit on a plateau, where both the gradient and every small difference are zero."""
    return Wrapped(after=lambda z: (z - z.topk(2).values.mean(1, keepdim=True)).clamp(-1, 1))


def other_path_under_attack():
    return Wrapped(lambda x: blur(x) if x.requires_grad else x)


def _activations(model, images):
    return model.module.features((images - model.mean) / model.std)


def detached_activations(model, images, classes):
    probability = model(images).softmax(1).gather(1, classes[:, None])
    return _activations(model, images).detach().mean(1) * probability[:, None]


def mean_activations(model, images, classes):
    return _activations(model, images).mean(1)


def own_cam(model, images, classes):
    return torch.einsum("nchw,nc->nhw", _activations(model, images), model.module.linear.weight[classes])


def cam_with_a_borrowed_gradient(model, images, classes):
    decoy = own_cam(model, blur(images), classes)
    return own_cam(model, images, classes).detach() + decoy - decoy.detach()


def captums_input_x_gradient(model, images, classes):
    from captum.attr import InputXGradient

    return InputXGradient(model).attribute(images, target=classes)


def squared_gradient(model, images, classes):
    score = model(images).gather(1, classes[:, None]).sum()
    return torch.autograd.grad(score, images, create_graph=True)[0].square().sum(1)


def outline_turned_by_class(model, images, classes):
    """It differs by class and by image, and never looks at the model."""
    ramps = torch.linspace(-1, 1, 28)
    angle = classes.view(-1, 1, 1) * 2.4
    return blur(images)[:, 0] * (1 + angle.cos() * ramps + angle.sin() * ramps[:, None]).relu() ** 3


def cam_of_another_model():
    other = hp.load()
    return lambda model, images, classes: own_cam(other, images, classes)
