"""`heatproof.explain`."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from heatproof.data.labels import read_labels
from heatproof.errors import InputError
from heatproof.explainers.base import Explained, Explainer, naming_images, require_finite
from heatproof.explainers.foreign import with_known_sign
from heatproof.explainers.table import ExplainerLike, get_explainer
from heatproof.models.batching import fitting_batch_size
from heatproof.models.classifier import Classifier
from heatproof.models.inputs import Inputs, Model, prepare
from heatproof.runtime.state import isolated
from heatproof.settings.attack import ExplainSettings, SamplingSettings
from heatproof.settings.base import InputSettings
from heatproof.speedups.copies import frozen_copy

FEWEST_PASSES, FEWEST_PIXELS = 16, 500_000
"""The work past which building and checking a faster copy saves time."""
CACHED_PIXELS_PER_THREAD = 2**14


def explain(
    model: Model, images: Any, method: ExplainerLike = "gradcam", classes: Any = None, **options: Any
) -> Tensor:
    """N×H×W maps for `classes` (one for all, or one per image), or else for the predictions.

    `options` are the explainer's own and the fields of `ExplainSettings`. Maps lie in [0, 1], or [-1, 1] if signed.
    """
    if "explainer" in options:
        raise InputError("`explain` takes the explainer as `method`.")
    own = {name: options.pop(name) for name in options.keys() & SamplingSettings.model_fields.keys()}
    settings = ExplainSettings.of(options)
    with isolated():
        explainer, given = get_explainer(method, **own), settings.given(InputSettings)
        inputs = prepare(
            model, images, labelled=False, read_ahead=explainer.is_slow, multi_label=classes is not None, **given
        )
        home, classes = images.device if isinstance(images, Tensor) else "cpu", settings.target_class or classes
        if inputs.multi_label and isinstance(classes, int | str):
            inputs, classes = inputs.decision(classes), 1
        elif inputs.multi_label and not explainer.gradient:  # the others explain a logit, which is the label's own
            raise InputError(f"For a multi-label model, {explainer.name} explains one label at a time. Give `label`.")
        batches = explain_batches(inputs, explainer, classes, settings.tuned)
        maps = torch.cat([found.maps.to(home) for _, _, found in batches])
    if len(maps) > 1 and not maps.any():
        warnings.warn("Every map is blank. Does the model detach its features, or run under no_grad?", stacklevel=2)
    return maps


def explain_batches(
    inputs: Inputs, explainer: Explainer, classes: Any = None, tuned: bool = True
) -> Iterator[tuple[Tensor, Tensor, Explained]]:
    """Yield row numbers, images and their explanations."""
    wanted = None if classes is None else _checked_classes(classes, inputs)
    model, explainer, size = fit_for_the_job(inputs, with_known_sign(explainer, inputs.model, inputs.probe), tuned)
    for rows, images in inputs.data.batches(size, model.device):
        chosen = None if wanted is None else wanted[rows].to(model.device)
        with naming_images(inputs.data, rows, images):
            found = require_finite(explainer(model, images, chosen), images)
        yield rows, images, found


def fit_for_the_job(inputs: Inputs, explainer: Explainer, tuned: bool = True) -> tuple[Classifier, Explainer, int]:
    """The model, explainer and batch size that explain all of `inputs` soonest."""
    model, probe, count = inputs.model, inputs.probe, len(inputs.data)
    pixels = probe[0, 0].numel()
    if explainer.uses_layer and not probe.is_cuda:  # these keep no graph, and run fastest inside the caches
        size = max(1, min(8, 2**20 // pixels), CACHED_PIXELS_PER_THREAD * torch.get_num_threads() // pixels)
    else:
        size = (
            fitting_batch_size(model, probe, partial(explainer, model) if explainer.module else model)
            if count > 2
            else 2
        )
    passes = count * explainer.passes / (40 if probe.is_cuda else 1)
    large = passes >= FEWEST_PASSES and passes * pixels >= FEWEST_PIXELS
    convolutional = sum(isinstance(part, nn.Conv2d) for part in model.modules()) > 1  # a transformer's stem is one
    if tuned and large and convolutional and not explainer.foreign:
        model = frozen_copy(model, probe, "maps", 0 if explainer.uses_layer else 1)
    return model, explainer, size


def _checked_classes(classes: Any, inputs: Inputs) -> Tensor:
    classes = inputs.class_number(classes) if isinstance(classes, str) else classes
    numbers, _ = read_labels(torch.as_tensor(classes).flatten())
    if len(numbers) not in (1, len(inputs.data)):
        raise InputError(f"Give one class, or one per image: there are {len(numbers)} for {len(inputs.data)} images.")
    if numbers.min() < 0 or numbers.max() >= len(inputs.classes):
        raise InputError(f"A class to explain is out of range: classes run from 0 to {len(inputs.classes) - 1}.")
    return numbers.expand(len(inputs.data))
