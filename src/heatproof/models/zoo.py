"""Building a classifier from its name, with whatever its source says of preprocessing and classes."""

import json
from typing import Any

from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError
from heatproof.models.architectures import built_in, is_built_in
from heatproof.models.classifier import Classifier, as_classifier
from heatproof.runtime.plugins import absolute, import_object


def build(architecture: dict[str, Any], pretrained: bool) -> Classifier:
    """`architecture` has a `name`, and may fix `classes`, `channels` and a Hugging Face `config`."""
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
            model = HUBS[source](rest, architecture, pretrained)
        except Exception as error:
            raise InputError(f"Could not load {name}: {str(error).strip().splitlines()[0]}") from error
        model.architecture = architecture | (model.architecture or {})
        return model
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


def runs_user_code(name: str) -> bool:
    return not is_built_in(name) and name.partition(":")[0] not in HUBS


def _timm(name: str, architecture: dict[str, Any], pretrained: bool) -> Classifier:
    import timm

    head = {"num_classes": architecture["classes"]} if "classes" in architecture else {}
    module = timm.create_model(name, pretrained=pretrained, **head)
    config = timm.data.resolve_model_data_config(module)
    classes = module.pretrained_cfg.get("label_names")
    if not classes and (subset := timm.data.infer_imagenet_subset(module)):
        classes = timm.data.ImageNetInfo(subset).label_descriptions()
    channels, height, width = config["input_size"]
    crop = None if config["crop_mode"] == "squash" else min(config["crop_pct"], 1.0)
    preprocessing = Preprocessing((height, width), crop, _interpolation(config["interpolation"]), channels)
    classes = classes if classes and len(classes) == module.num_classes else None
    return Classifier(module, config["mean"], config["std"], classes=classes, preprocessing=preprocessing)


def _torchvision(name: str, architecture: dict[str, Any], pretrained: bool) -> Classifier:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    count = architecture.get("classes", 1000)
    module = models.get_model(name, weights=weights) if pretrained else models.get_model(name, num_classes=count)
    preset = weights.transforms()
    size = preset.crop_size[0]
    preprocessing = Preprocessing(
        (size, size), size / preset.resize_size[0], _interpolation(preset.interpolation.value), 3
    )
    classes = weights.meta["categories"] if count == 1000 else None
    return Classifier(module, preset.mean, preset.std, classes=classes, preprocessing=preprocessing)


def _hugging_face(name: str, architecture: dict[str, Any], pretrained: bool) -> Classifier:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("hf: models need the `hf` extra. Run: pip install transformers") from error
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForImageClassification
    if "config" in architecture:  # a saved model, which needs no network
        config = transformers.AutoConfig.for_model(**architecture["config"])
        return Classifier(auto.from_config(config, trust_remote_code=False))
    if pretrained:
        module, report = auto.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"it has no trained weights for {sorted(report['missing_keys'])[:3]}")
    else:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.num_labels = architecture.get("classes", config.num_labels)
        module = auto.from_config(config, trust_remote_code=False)
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    mean, std = (processor[f"image_{key}"] if processor.get("do_normalize") else None for key in ("mean", "std"))
    classes = [module.config.id2label[number] for number in range(module.config.num_labels)]
    return Classifier(
        module,
        mean,
        std,
        classes=classes if len(classes) > 1 and classes[0] != "LABEL_0" else None,
        preprocessing=_processor_preprocessing(processor),
        architecture={"config": json.loads(module.config.to_json_string(use_diff=False)) | {"_name_or_path": ""}},
    )


def _processor_preprocessing(processor: dict[str, Any]) -> Preprocessing:
    size, interpolation = processor["size"], "bicubic" if processor.get("resample") == 3 else "bilinear"
    edge = size.get("shortest_edge")
    if processor.get("do_center_crop"):
        cropped = processor["crop_size"]["height"], processor["crop_size"]["width"]
        return Preprocessing(cropped, min(cropped[0] / (edge or size["height"]), 1.0), interpolation)
    if edge:
        return Preprocessing((edge, edge), processor.get("crop_pct") or 1.0, interpolation)
    return Preprocessing((size["height"], size["width"]), None, interpolation)


def _interpolation(name: str) -> str:
    return "bicubic" if name == "bicubic" else "bilinear"


HUBS = {"timm": _timm, "torchvision": _torchvision, "hf": _hugging_face}
