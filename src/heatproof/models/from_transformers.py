"""`hf:` models, and the names that each version of transformers gives their weights."""

import copy
import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from heatproof.data.library_transforms import LibraryTransform, Normalisation, processor_normalisation, run_processor
from heatproof.data.preprocessing import Preprocessing
from heatproof.errors import InputError, listing
from heatproof.models.architectures import Architecture
from heatproof.models.checkpoints import Checkpoint, StateDict
from heatproof.models.classifier import Classifier
from heatproof.models.from_timm import timm_preprocessing
from heatproof.models.library_inputs import checked_preprocessing

UNPORTABLE_SETTINGS = ("dtype", "torch_dtype", "auto_map", "quantization_config", "attn_implementation")
"""These would round the weights, or name code to fetch."""


def build(name: str, architecture: Architecture, pretrained: bool, checkpoint: Checkpoint | None) -> Classifier:
    if not find_spec("transformers"):
        raise InputError("hf: models need transformers. Run: pip install 'heatproof[hf]'")
    import transformers

    with _quietly():
        count = architecture.get("classes")
        if saved := architecture.get("config"):  # this needs no network, and its file holds the preprocessing
            normalisation, preprocessing = Normalisation([0], [1]), Preprocessing()
            config = type(transformers.AutoConfig.for_model(saved["model_type"])).from_dict(_portable(saved))
        else:
            base = _adapter_base(name)
            config = transformers.AutoConfig.from_pretrained(
                _holder("config.json", name, base), trust_remote_code=False
            )
            normalisation, preprocessing = _preprocessing(_holder("preprocessor_config.json", name, base), config)
            if count and not checkpoint:
                config.problem_type = None  # the head is to be trained anew
        if pretrained and base:
            if count:
                raise InputError("an adapter cannot be given a new head. Merge it into its base model first")
            module = _with_adapter(name, base, config)
        else:
            config.num_labels = count or config.num_labels
            if pretrained:
                module, untrained = _from_pretrained(name, config, ignore_mismatched_sizes=bool(count))
                _require_trained(sorted(set(untrained) - _head(module)) if count else untrained)
            else:
                config = type(config).from_dict(_portable(_settings(config)))
                module = transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    if next(iter(inspect.signature(module.forward).parameters)) == "input_ids":
        raise InputError(f"its {type(module).__name__} takes tokens, and not only an image")
    config = module.config
    classes = [(config.id2label or {}).get(number, f"LABEL_{number}") for number in range(config.num_labels)]
    return Classifier(
        module,
        normalisation.mean,
        normalisation.std,
        classes=classes if len(classes) > 1 and classes[0] != "LABEL_0" else None,
        preprocessing=preprocessing,
        architecture=architecture
        | {"config": _portable(_settings(config)) | {"architectures": [type(module).__name__]}},
        multi_label=config.problem_type == "multi_label_classification" and len(classes) > 1,
    )


def is_transformers_model(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def converted(module: Any, weights: StateDict) -> StateDict:
    """Weights from another version of transformers, under this one's names. What does not fit is left to be refused."""
    try:
        with _quietly():
            twin, report = type(module).from_pretrained(
                None,
                config=copy.deepcopy(module.config),
                state_dict=dict(weights),
                output_loading_info=True,
                **_float32(),
            )
    except (RuntimeError, ValueError):
        return weights
    found = {name: tensor for name, tensor in twin.state_dict().items() if name not in report["missing_keys"]}
    # Tables of positions follow from the configuration, and only some versions store them.
    found |= {name: tensor for name, tensor in module.state_dict().items() if not tensor.is_floating_point()}
    return found | dict.fromkeys(report["unexpected_keys"], torch.empty(0))


def portable_names(module: nn.Module) -> dict[str, str]:
    """The names that `save_pretrained` would write, which every version reads, where they are not the module's."""
    if not is_transformers_model(module) or not find_spec("transformers.core_model_loading"):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    state = module.state_dict()
    own = {id(tensor): name for name, tensor in state.items()}
    written = revert_weight_conversion(module, dict(state))
    return {own[id(tensor)]: name for name, tensor in written.items() if own.get(id(tensor), name) != name}


def _preprocessing(name: str, config: Any) -> tuple[Normalisation, Preprocessing]:
    import transformers

    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise InputError("it has no image processor. Save yours beside it with `save_pretrained`") from error
    if config.model_type == "timm_wrapper":
        return timm_preprocessing(processor.data_config)
    channels = 1 if getattr(config, "num_channels", 3) == 1 else 3
    normalisation = processor_normalisation(processor, channels)
    settings = json.loads(processor.to_json_string()) | {"image_processor_type": type(processor).__name__}
    transform = LibraryTransform("transformers", json.dumps(settings), channels)
    return normalisation, checked_preprocessing(transform, normalisation, partial(run_processor, processor))


def _from_pretrained(name: str, config: Any, **options: bool) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its files did not supply."""
    from transformers import AutoModelForImageClassification

    module, report = AutoModelForImageClassification.from_pretrained(
        name, config=config, trust_remote_code=False, output_loading_info=True, **options, **_float32()
    )
    mismatched = [key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]]
    return module, sorted([*report["missing_keys"], *mismatched])


def _require_trained(untrained: list[str]) -> None:
    if untrained:
        raise InputError(f"it has no trained weights for {listing(untrained, 3)}")


def _head(module: Any) -> set[str]:
    """The names of the weights that a new task may replace: those outside the backbone, or of a timm classifier."""
    parts = [module.timm_model.get_classifier()] if hasattr(module, "timm_model") else module.children()
    tensors = {
        id(t) for part in parts if part is not module.base_model for t in part.state_dict(keep_vars=True).values()
    }
    return {name for name, tensor in module.state_dict(keep_vars=True).items() if id(tensor) in tensors}


def _adapter_base(name: str) -> str | None:
    """The model that a PEFT adapter, such as LoRA, was trained on."""
    from transformers.utils import find_adapter_config_file

    if not (path := find_adapter_config_file(name)):
        return None
    with open(path, encoding="utf-8") as file:
        return json.load(file)["base_model_name_or_path"]


def _holder(file: str, name: str, base: str | None) -> str:
    """An adapter's own file, if it has one, stands before its base model's."""
    from transformers.utils import cached_file

    return name if not base or cached_file(name, file, _raise_exceptions_for_missing_entries=False) else base


def _with_adapter(name: str, base: str, config: Any) -> Any:
    """The adapter is merged into the weights, which leaves a plain model to explain, harden and save."""
    if not find_spec("peft"):
        raise InputError("it is an adapter, which needs peft. Run: pip install 'heatproof[hf]'")
    import peft

    stored = {
        key.removeprefix("base_model.model."): value for key, value in peft.load_peft_weights(name, "cpu").items()
    }
    config.num_labels = len(stored.get("classifier.weight", range(config.num_labels)))
    module, untrained = _from_pretrained(base, config, ignore_mismatched_sizes=True)
    _require_trained([key for key in untrained if key not in stored])
    settings = peft.PeftConfig.from_pretrained(name)
    if settings.peft_type == "LORA" and not (settings.rank_pattern or settings.alpha_pattern):
        # An adapter names layers as the version of transformers that trained it did.
        now = {old.rpartition(".")[0]: new.rpartition(".")[0] for new, old in portable_names(module).items()}
        split = {key: key.partition(".lora_") for key in stored}
        if any(layer in now for layer, _, _ in split.values()):
            stored = {now.get(layer, layer) + mark + rest: stored[key] for key, (layer, mark, rest) in split.items()}
            settings.target_modules = {key.partition(".lora_")[0] for key in stored if ".lora_" in key}
            settings.layers_to_transform = settings.layers_pattern = None
    adapted = peft.PeftModel(module, settings)
    report: Any = peft.set_peft_model_state_dict(adapted, {f"base_model.model.{k}": v for k, v in stored.items()})
    if unfit := [*(key for key in report.missing_keys if ".default" in key), *report.unexpected_keys]:
        raise InputError(f"the adapter does not fit {base} at {listing(unfit, 3)}")
    return adapted.merge_and_unload().requires_grad_(True)


def _settings(config: Any) -> Any:
    return json.loads(config.to_json_string(use_diff=False))


def _portable(settings: Any) -> Any:
    return {
        key: _portable(value) if isinstance(value, dict) and key not in ("label2id", "id2label") else value
        for key, value in settings.items()
        if key not in UNPORTABLE_SETTINGS and not key.startswith(("_name", "_attn", "_experts"))
    }


def _float32() -> dict[str, torch.dtype]:
    return {"torch_dtype" if sys.modules["transformers"].__version__.startswith("4.") else "dtype": torch.float32}


@contextmanager
def _quietly() -> Iterator[None]:
    """Whatever matters in the library's loading report is raised as an error here."""
    from transformers import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
