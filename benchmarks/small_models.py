"""One small model of every timm family, torchvision classifier and transformers image-classification architecture.

Each is built by its library with random weights and a replaced head, and written as its user would write it.
Depth and width are cut by patching the library's constructors, so that heatproof's builds by name are cut alike.
"""

import inspect
import json
import sys
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

CLASSES = 5
SIDE = 160
"""Networks that take any size are run at this one. Their input is still checked at the library's own."""

TIMM = """
beit_base_patch16_224 halonet26t mobileone_s0 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_1024_20_ks9_p14
convnext_atto cpubone_nano crossvit_9_240 csatv2 darknet17 cspnext_tiny davit_tiny deepseek_vit_412m
deit_tiny_distilled_patch16_224 densenet121 dla46_c dpn48b edgenext_xx_small efficientformer_l1 efficientformerv2_s0
tinynet_e efficientvim_m1 efficientvit_b0 efficientvit_m0 emo_1m eva02_tiny_patch14_224 fasternet_t0 fastvit_t8
focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m ghostnet_050 hardcorenas_a hgnetv2_b0 hiera_tiny_224 hieradet_small
hrnet_w18_small iformer_t inception_next_atto inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small levit_128s
lowformer_b0 mambaout_femto maxvit_pico_rw_256 poolformer_s12 gmlp_ti16_224 mobilenetv3_small_050 mobilenetv5_base
mobilevit_xxs mvitv2_tiny naflexvit_base_patch16_gap nasnetalarge nest_tiny nextvit_small nf_regnet_b0
pit_ti_distilled_224 pnasnet5large pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnetx_002 repghostnet_050 repvit_m0_9
res2net50_48w_2s resnest14d resnet10t resnetv2_18 rexnet_100 selecsls42 legacy_seresnet18 sequencer2d_s shvit_s1
skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 swinv2_cr_tiny_224
tiny_vit_5m_224 tinynext_t tnt_s_patch16_224 tresnet_m twins_svt_small vgg11 visformer_tiny vit_tiny_patch16_224
vit_tiny_r_s16_p8_224 vit_relpos_small_patch16_224 samvit_base_patch16_224 vitamin_small_224 volo_d1_224
ese_vovnet19b_slim_dw legacy_xception xception41 xcit_nano_12_p16_224
""".split()  # noqa: SIM905
TIMM_ARGUMENTS = {
    "vgg": {"mlp_ratio": 1 / 64},
    "deepseek_vit": {"patch_size": 16, "depth": 2, "embed_dim": 128, "num_heads": 2},
    "gemma4_vit": {"embed_dim": 128, "num_heads": 2},
    "qwen3_vit": {"embed_dim": 128, "num_heads": 2},
    "iformer": {"depths": (1, 1, 4, 3), "attn_groups": (0, 0, 1, 1)},
    "convmixer": {"dim": 64},
    "hiera": {"stages": (1, 2, 2, 2)},
    "hieradet_sam2": {"stages": (1, 2, 2, 2), "global_att_blocks": (4,)},
    "vision_transformer_sam": {"global_attn_indexes": (1,)},
    "densenet": {"block_config": (2, 2, 2, 2)},
    "nextvit": {"depths": (1, 1, 5, 1)},
    "efficientformer": {"depths": (2, 2, 2, 2)},
}
HF_PROCESSORS = {"dinov2_with_registers": "bit", "hgnet_v2": "resnet"}
"""For architectures that name no processor."""


@dataclass
class Original:
    module: nn.Module
    transform: Callable[[Image.Image], torch.Tensor]
    write: Callable[[], tuple[str, Path]]
    """Saves the module, and gives heatproof's `--model` and `--weights` for it."""
    any_size: bool


def names() -> list[str]:
    families = {family: timm.list_models(module=family) for family in timm.list_modules()}
    chosen = [next((name for name in members if name in TIMM), members[0]) for members in families.values()]
    kinds = [
        kind
        for kinds in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.values()
        for kind in ([kinds] if isinstance(kinds, str) else kinds)
    ]
    return [
        *(f"timm:{name}" for name in chosen),
        *(f"torchvision:{name}" for name in torchvision.models.list_models(torchvision.models)),
        *(f"hf:{kind}" for kind in kinds),
    ]


@contextmanager
def original(name: str, folder: Path):
    source, _, short = name.partition(":")
    with {"timm": _shallow_timm, "torchvision": _shallow_torchvision, "hf": nullcontext}[source](short):
        yield {"timm": _timm, "torchvision": _torchvision, "hf": _transformers}[source](short, folder)


def _at_most_two(depths):
    return min(depths, 2) if isinstance(depths, int) else [_at_most_two(each) for each in depths]


def _shallow_timm(name):
    family = sys.modules[timm.models.model_entrypoint(name).__module__]
    build = family.build_model_with_cfg

    def shallow(*args, **kwargs):
        if hasattr(kwargs.get("cfg"), "depth"):
            kwargs["cfg"] = replace(kwargs["cfg"], depth=2)
        for key in ("depth", "depths", "layers", "num_blocks"):
            if key in kwargs:
                kwargs[key] = _at_most_two(kwargs[key])
        return build(*args, **kwargs | TIMM_ARGUMENTS.get(family.__name__.rpartition(".")[2], {}))

    if name.startswith("mobilenetv5"):
        return patch.object(family, "_gen_mobilenet_v5", partial(family._gen_mobilenet_v5, channel_multiplier=0.125))
    return patch.object(family, "build_model_with_cfg", shallow)


def _shallow_torchvision(name):
    models = torchvision.models

    def one_block_a_stage(arguments, key):
        for stage in arguments[key]:
            stage.num_layers = 1

    def regnet(arguments):
        stages = arguments["block_params"]
        stages.depths, stages.widths, stages.group_widths = [1] * 4, [16, 32, 48, 64], [8] * 4

    def convnext(arguments):
        arguments["block_setting"] = [
            models.convnext.CNBlockConfig(stage.input_channels // 4, stage.out_channels and stage.out_channels // 4, 1)
            for stage in arguments["block_setting"]
        ]

    cuts = {
        models.ResNet: lambda a: a.update(layers=[1] * 4),
        models.DenseNet: lambda a: a.update(block_config=(2,) * 4),
        models.VisionTransformer: lambda a: a.update(num_layers=2, num_heads=2, hidden_dim=64, mlp_dim=64),
        models.SwinTransformer: lambda a: a.update(depths=[2] * 4, embed_dim=a["embed_dim"] // 4),
        models.MaxVit: lambda a: a.update(block_layers=[1] * 4),
        models.EfficientNet: lambda a: one_block_a_stage(a, "inverted_residual_setting"),
        models.RegNet: regnet,
        models.ConvNeXt: convnext,
        models.VGG: lambda a: None,
        models.AlexNet: lambda a: None,
    }
    home = models.get_model_builder(name).__module__
    if not (kind := next((kind for kind in cuts if kind.__module__ == home), None)):
        return nullcontext()
    build, linear = kind.__init__, nn.Linear.__init__

    def narrow(self, inputs, outputs, *args, **kwargs):
        linear(self, *(64 if width == 4096 else width for width in (inputs, outputs)), *args, **kwargs)

    def shallow(*args, **kwargs):
        call = inspect.signature(build).bind(*args, **kwargs)
        cuts[kind](call.arguments)
        with patch.object(nn.Linear, "__init__", narrow) if kind in (models.VGG, models.AlexNet) else nullcontext():
            build(*call.args, **call.kwargs)

    return patch.object(kind, "__init__", shallow)


def _state_writer(name, module, folder):
    def write():
        torch.save(module.state_dict(), folder / "weights.pt")
        return name, folder / "weights.pt"

    return write


def _timm(name, folder):
    module = timm.create_model(name, num_classes=CLASSES)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    config = module.pretrained_cfg
    any_size = not config.get("fixed_input_size") and (config.get("min_input_size") or [0])[-1] <= SIDE
    any_size &= not name.startswith(("csat", "inception_v", "inception_resnet", "efficientvim", "shvit"))
    return Original(module, transform, _state_writer(f"timm:{name}", module, folder), any_size)


def _torchvision(name, folder):
    weights = torchvision.models.get_model_weights(name).DEFAULT
    # The pretrained builder, without its download.
    with patch.object(type(weights), "get_state_dict", lambda *_, **__: {}), patch.object(nn.Module, "load_state_dict"):
        module = torchvision.models.get_model(name, weights=weights)
    place, head = [(place, part) for place, part in module.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)][
        -1
    ]
    width = head.weight.shape[1]
    fresh = nn.Linear(width, CLASSES, head.bias is not None) if head.weight.ndim == 2 else nn.Conv2d(width, CLASSES, 1)
    module.set_submodule(place, fresh)
    any_size = not name.startswith(("vit", "maxvit", "alexnet", "inception"))
    return Original(module, weights.transforms(), _state_writer(f"torchvision:{name}", module, folder), any_size)


def _transformers(name, folder):
    kind = getattr(transformers, name)
    model_type = kind.config_class.model_type
    config = kind.config_class(**_hf_settings(model_type, name), num_labels=CLASSES, architectures=[name])
    module = kind(config)
    config.save_pretrained(folder)
    # The folder describes the model before fine-tuning.
    stored = json.loads((folder / "config.json").read_text())
    stored = {k: v for k, v in stored.items() if k not in ("id2label", "label2id", "label_names", "num_classes")}
    if model_type == "timm_wrapper":
        stored |= {"pretrained_cfg": module.timm_model.pretrained_cfg, "num_classes": 1000}
    else:
        processors = IMAGE_PROCESSOR_MAPPING_NAMES[HF_PROCESSORS.get(model_type, model_type)]
        processor = processors["torchvision"] if isinstance(processors, dict) else processors[0]
        size = {"size": {"height": 224, "width": 224}} if model_type == "donut-swin" else {}
        getattr(transformers, processor)(**size).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(stored))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)

    def write():
        module.save_pretrained(folder / "tuned")
        return f"hf:{folder}", folder / "tuned/model.safetensors"

    any_size = model_type in (
        "convnext",
        "convnextv2",
        "cvt",
        "efficientnet",
        "regnet",
        "resnet",
        "segformer",
        "hgnet_v2",
    )
    return Original(module, lambda picture: processor(picture, return_tensors="pt").pixel_values[0], write, any_size)


def _hf_settings(model_type, name):
    tokens = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    stages = {"depths": [1] * 4, "hidden_sizes": [32, 32, 64, 128]}
    windows = {"depths": [2] * 4, "embed_dim": 24}
    groups = {
        "beit data2vec-vision deit dinov2 dinov2_with_registers ijepa vit vit_msn": tokens,
        "clip metaclip_2 siglip siglip2": {"vision_config": tokens},
        "convnext convnextv2 poolformer resnet regnet": stages,
        "bit": stages | {"num_groups": 4},
        "pvt pvt_v2 segformer": stages | {"num_attention_heads": [1, 2, 2, 2]},
        "dinat donut-swin swin swinv2": windows,
        "hiera": windows | {"embed_dim": 16},
        "focalnet": windows | {"hidden_sizes": [48, 96, 192, 192]},
        "cvt": {"depth": [1, 2, 3], "embed_dim": [16, 48, 96]},
        "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
        "hgnet_v2": {"stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4},
        "levit": {"depths": [1] * 3},
        "mobilenet_v1 mobilenet_v2": {"depth_multiplier": 0.5},
        "mobilevitv2": {"width_multiplier": 0.5},
        "swiftformer": {"depths": [2] * 4},
        "imagegpt": {"n_embd": 32, "n_layer": 2},
        "shieldgemma2": {"vision_config": tokens, "text_config": tokens | {"vocab_size": 64, "num_key_value_heads": 1}},
        "timm_wrapper": {"architecture": "resnet10t"},
        "perceiver": {
            "num_latents": 8,
            "d_latents": 32,
            "num_self_attends_per_block": 1,
            "d_model": 261 if "Fourier" in name else 322 if "Conv" in name else 512,
            "image_size": 224 if "Learned" in name else 56,
            "num_cross_attention_heads": 1,
            "qk_channels": 32,
        },
    }
    return next((settings for members, settings in groups.items() if model_type in members.split()), {})
