"""`timm:` models."""

import json
from typing import Any

from heatproof.data.library_transforms import LibraryTransform, Normalisation
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError
from heatproof.models.architectures import Architecture
from heatproof.models.checkpoints import Checkpoint
from heatproof.models.classifier import Classifier
from heatproof.models.library_inputs import checked_preprocessing

DATA_OPTIONS = ("img_size", "input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")
SHAPING = ("input_size", "fixed_input_size", "num_classes", "tag")
"""What timm's builders read from a pretrained configuration."""


def build(name: str, architecture: Architecture, pretrained: bool, checkpoint: Checkpoint | None) -> Classifier:
    import timm

    options: Any = checkpoint.timm_options if checkpoint else {}
    head = {"num_classes": architecture["classes"]} if "classes" in architecture else {}
    if "variant" in architecture:  # a saved model, which needs neither the network nor the folder it came from
        variant, arguments, config = architecture["variant"], architecture["arguments"], architecture["config"]
    else:
        variant, arguments, config = _source(name)
        arguments |= options.get("model_kwargs") or {}
        arguments |= {"global_pool": options["gp"]} if options.get("gp") else {}
        if "size" in architecture and _is_of_fixed_size(variant, config):
            arguments["img_size"] = architecture["size"]
    if pretrained:
        module = timm.create_model(name, pretrained=True, **arguments | head)
    else:  # not through create_model, whose own arguments would let a file name other files to read
        family, tag = timm.models.split_model_name_tag(variant)
        _require_registered(family)
        builder = timm.models.model_entrypoint(family)
        module = builder(pretrained=False, pretrained_cfg=config or tag or None, **arguments | head)
    options = {key: options[key] for key in DATA_OPTIONS if options.get(key)}
    if size := arguments.get("img_size"):
        options["input_size"] = (3, size, size) if isinstance(size, int) else (3, *size)
    normalisation, preprocessing = timm_preprocessing(timm.data.resolve_data_config(options, model=module))
    classes = module.pretrained_cfg.get("label_names")
    if not classes and (subset := timm.data.infer_imagenet_subset(module)):
        classes = timm.data.ImageNetInfo(subset).label_descriptions()
    shaping = config and {key: config[key] for key in SHAPING if key in config}
    return Classifier(
        module,
        normalisation.mean,
        normalisation.std,
        classes=classes if classes and len(classes) == module.num_classes else None,
        preprocessing=preprocessing,
        architecture=architecture | {"variant": variant, "arguments": arguments, "config": shaping},
    )


def timm_preprocessing(config: Any) -> tuple[Normalisation, Preprocessing]:
    from timm.data import create_transform

    normalisation = Normalisation(list(config["mean"]), list(config["std"]))
    transform = LibraryTransform("timm", json.dumps(config), len(normalisation.mean))
    return normalisation, checked_preprocessing(transform, normalisation, create_transform(**config))


def _source(name: str) -> tuple[str, Any, Any]:
    """The registered architecture behind a name, its arguments, and its configuration unless timm holds that."""
    from timm import models

    place, rest = models.parse_model_name(name)
    if place:
        read = models._hub.load_model_config_from_hf if place == "hf-hub" else models._hub.load_model_config_from_path
        config, variant, arguments = read(rest)
        return variant, dict(arguments or {}), config
    _require_registered(rest)
    return rest, {}, None


def _require_registered(name: str) -> None:
    from timm import is_model

    if not is_model(name):
        raise InputError("timm has no such model. `timm.list_models()` gives the names")


def _is_of_fixed_size(variant: str, config: Any) -> bool:
    from timm.models import get_pretrained_cfg

    return config.get("fixed_input_size") if config else getattr(get_pretrained_cfg(variant), "fixed_input_size", False)
