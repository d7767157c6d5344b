"""Building a classifier from its name, with whatever its source says of preprocessing and classes."""

from heatproof.errors import InputError
from heatproof.models import from_timm, from_torchvision, from_transformers
from heatproof.models.architectures import Architecture, built_in, is_built_in
from heatproof.models.checkpoints import Checkpoint
from heatproof.models.classifier import Classifier, as_classifier
from heatproof.models.weights import class_count, likely_class_count, load_weights
from heatproof.runtime.plugins import absolute, import_object

HUBS = {"timm": from_timm.build, "torchvision": from_torchvision.build, "hf": from_transformers.build}


def build(architecture: Architecture, pretrained: bool) -> Classifier:
    """With `pretrained` and another number of `classes`, the body is pretrained and the head is fresh."""
    return _build(architecture, pretrained, None)


def restore(architecture: Architecture, checkpoint: Checkpoint) -> Classifier:
    """The architecture with a checkpoint's weights, and so with the checkpoint's number of classes."""
    guess = architecture.get("classes") or likely_class_count(checkpoint.weights)
    if runs_user_code(architecture["name"]) or not guess:
        model = _build(architecture, False, checkpoint)
    else:
        stems = [tensor.shape[1] for tensor in checkpoint.weights.values() if tensor.ndim == 4]
        if stems and is_built_in(architecture["name"]):
            architecture = architecture | {"channels": min(stems)}
        model = _build(architecture | {"classes": guess}, False, checkpoint)
        if (count := class_count(model.module, guess, checkpoint.weights)) != guess:
            model = _build(architecture | {"classes": count}, False, checkpoint)
    load_weights(model.module, checkpoint)
    return model


def runs_user_code(name: str) -> bool:
    return not is_built_in(name) and name.partition(":")[0] not in HUBS


def _build(architecture: Architecture, pretrained: bool, checkpoint: Checkpoint | None) -> Classifier:
    name = architecture["name"]
    source, _, rest = name.partition(":")
    if is_built_in(name):
        if pretrained:
            raise InputError(
                f"{name} comes without weights. Give a checkpoint with --weights, or `heatproof train` it."
            )
        module = built_in(name, architecture.get("classes", 10), architecture.get("channels", 3))
        return Classifier(module, architecture=architecture)
    if source in HUBS:
        try:
            return HUBS[source](rest, architecture, pretrained, checkpoint)
        except Exception as error:
            cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
            raise InputError(f"Could not load {name}: {cause}.") from error
    if not rest:
        raise InputError(
            f"Unknown model {name!r}. Use resnet20, resnet32, resnet56…, small-cnn, timm:NAME, torchvision:NAME, "
            "hf:NAME, file.py:factory, package.module:factory, or a .safetensors file that heatproof wrote."
        )
    factory = import_object(name)
    try:
        model = as_classifier(factory())
    except Exception as error:
        raise InputError(f"Calling {name} with no arguments gave no model: {error}") from error
    model.architecture = {"name": absolute(name)}
    return model
