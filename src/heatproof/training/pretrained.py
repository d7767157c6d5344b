"""A new head for a pretrained network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heatproof.data.imageset import ImageSet
from heatproof.models.borrowing import watching
from heatproof.models.classifier import Classifier
from heatproof.training.evaluate import predict

MOST_IMAGES, PENALTY = 5000, 0.2


def fit_head(model: Classifier, data: ImageSet, seed: int) -> bool:
    """Logistic regression on the pretrained features, which a random head's gradients would otherwise distort.

    Say whether there was a linear head to fit.
    """
    data, last = data.sample(MOST_IMAGES, seed), []
    linear = [part for part in model.modules() if isinstance(part, nn.Linear)]
    with watching(linear, lambda part, _, output: last.append((part, output))), torch.no_grad():
        logits = model(data.read(slice(1), model.device))
    if not last or not torch.equal(last[-1][1], logits):
        return False
    head, seen = last[-1][0], []
    with watching([head], lambda _, inputs, __: seen.append(inputs[0].clone())):
        predict(model, data, model.device)
    assert data.labels is not None and isinstance(head, nn.Linear)
    features, labels = torch.cat(seen), data.labels.to(model.device)
    mean = features.mean(0) * (head.bias is not None)
    scale = (features - mean).square().sum(1).mean().sqrt().clamp_min(1e-12)
    features = (features - mean) / scale
    weight, bias = (features.new_zeros(shape, requires_grad=True) for shape in (head.weight.shape, len(head.weight)))
    optimiser = torch.optim.LBFGS(
        [weight, bias][: 1 + (head.bias is not None)], line_search_fn="strong_wolfe", max_iter=100
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(F.linear(features, weight, bias), labels) + PENALTY / len(data) * weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    with torch.no_grad():
        head.weight.copy_(weight / scale)
        if head.bias is not None:
            head.bias.copy_(bias - head.weight @ mean)
    return True
