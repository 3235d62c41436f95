"""The default config of each built-in model: its shape, image sizes and regularisation."""

from __future__ import annotations

import re
from typing import NamedTuple

from hparams.errors import unknown
from hparams.overrides import Overrides

# An EfficientNet stage is: repeats (r), kernel size (k), stride (s), expansion ratio (e),
# input (i) and output (o) channels, then `c1` for fused blocks or the squeeze-and-excitation ratio.
_V1 = (
    "r1_k3_s1_e1_i32_o16_se0.25",
    "r2_k3_s2_e6_i16_o24_se0.25",
    "r2_k5_s2_e6_i24_o40_se0.25",
    "r3_k3_s2_e6_i40_o80_se0.25",
    "r3_k5_s1_e6_i80_o112_se0.25",
    "r4_k5_s2_e6_i112_o192_se0.25",
    "r1_k3_s1_e6_i192_o320_se0.25",
)


def _v2_stages(repeats: tuple[int, ...], widths: tuple[int, ...]) -> tuple[str, ...]:
    """Returns the stages of an EfficientNetV2. `widths` starts with the stem's width."""
    strides = (1, 2, 2, 2, 1, 2, 1)
    expansions = (1, 4, 4, 4, 6, 6, 6)
    stages = []
    for i, count in enumerate(repeats):
        block_type = "c1" if i < 3 else "se0.25"
        channels = f"i{widths[i]}_o{widths[i + 1]}"
        stages.append(f"r{count}_k3_s{strides[i]}_e{expansions[i]}_{channels}_{block_type}")
    return tuple(stages)


_V2 = _v2_stages((1, 2, 2, 3, 5, 8), (32, 16, 32, 48, 96, 112, 192))
_V2_S = _v2_stages((2, 4, 4, 6, 9, 15), (24, 24, 48, 64, 128, 160, 256))
_V2_M = _v2_stages((3, 5, 5, 7, 14, 18, 5), (24, 24, 48, 80, 160, 176, 304, 512))
_V2_L = _v2_stages((4, 7, 7, 10, 19, 25, 7), (32, 32, 64, 96, 192, 224, 384, 640))
_V2_XL = _v2_stages((4, 8, 8, 16, 24, 32, 8), (32, 32, 64, 96, 192, 256, 512, 640))


def _efficientnet_v1(width: float, depth: float, eval_size: int, dropout: float) -> Overrides:
    return {
        "model.blocks_args": _V1,
        "model.width_coefficient": width,
        "model.depth_coefficient": depth,
        "model.dropout_rate": dropout,
        "model.normalization": "torch",
        "train.isize": 0.8,
        "eval.isize": eval_size,
        "data.augname": "effnetv1_autoaug",
    }


def _efficientnet_v2_b(
    width: float, depth: float, train_size: int, eval_size: int, dropout: float
) -> Overrides:
    return {
        **_efficientnet_v1(width, depth, eval_size, dropout),
        "model.blocks_args": _V2,
        "train.isize": train_size,
        "train.stages": 4,
        "train.sched": True,
        "data.ram": 0,
    }


def _efficientnet_v2(
    stages: tuple[str, ...],
    train_size: int,
    eval_size: int,
    dropout: float,
    randaug_magnitude: int,
    mixing_alpha: float,
) -> Overrides:
    return {
        **_efficientnet_v2_b(1.0, 1.0, train_size, eval_size, dropout),
        "model.blocks_args": stages,
        "model.normalization": "centered",
        "data.augname": "randaug",
        "data.ram": randaug_magnitude,
        "data.mixup_alpha": mixing_alpha,
        "data.cutmix_alpha": mixing_alpha,
    }


_CLASSIC_CNN = {
    "model.act_fn": "relu",
    "model.bn_epsilon": 1e-5,
    "model.survival_prob": 1.0,
    "model.normalization": "torch",
}
_MOBILE_CNN = {**_CLASSIC_CNN, "model.bn_epsilon": 1e-3, "model.normalization": "tf"}
_SMALL_IMAGE_CNN = {
    **_CLASSIC_CNN,
    "eval.isize": 32,
    "data.preprocessing": "small",
    "data.augname": None,
}

_EFFICIENTNETS = {
    # Width, depth, training size, evaluation size, dropout.
    "efficientnetv2-b0": _efficientnet_v2_b(1.0, 1.0, 192, 224, 0.2),
    "efficientnetv2-b1": _efficientnet_v2_b(1.0, 1.1, 192, 240, 0.2),
    "efficientnetv2-b2": _efficientnet_v2_b(1.1, 1.2, 208, 260, 0.3),
    "efficientnetv2-b3": _efficientnet_v2_b(1.2, 1.4, 240, 300, 0.3),
    # Stages, training size, evaluation size, dropout, RandAugment magnitude, mixing alpha.
    "efficientnetv2-s": _efficientnet_v2(_V2_S, 300, 384, 0.2, 10, 0.0),
    "efficientnetv2-m": _efficientnet_v2(_V2_M, 384, 480, 0.3, 15, 0.2),
    "efficientnetv2-l": _efficientnet_v2(_V2_L, 384, 480, 0.4, 20, 0.5),
    "efficientnetv2-xl": _efficientnet_v2(_V2_XL, 384, 512, 0.4, 20, 0.5),
    # Width, depth, evaluation size, dropout.
    "efficientnet-b0": _efficientnet_v1(1.0, 1.0, 224, 0.2),
    "efficientnet-b1": _efficientnet_v1(1.0, 1.1, 240, 0.2),
    "efficientnet-b2": _efficientnet_v1(1.1, 1.2, 260, 0.3),
    "efficientnet-b3": _efficientnet_v1(1.2, 1.4, 300, 0.3),
    "efficientnet-b4": _efficientnet_v1(1.4, 1.8, 380, 0.4),
    "efficientnet-b5": _efficientnet_v1(1.6, 2.2, 456, 0.4),
    "efficientnet-b6": _efficientnet_v1(1.8, 2.6, 528, 0.5),
    "efficientnet-b7": _efficientnet_v1(2.0, 3.1, 600, 0.5),
    "efficientnet-b8": _efficientnet_v1(2.2, 3.6, 672, 0.5),
    "efficientnet-l2": _efficientnet_v1(4.3, 5.3, 800, 0.5),
}

_TIMM_PREPROCESSING = {"model.normalization": "torch", "data.preprocessing": "timm"}
_MOBILENET_V3 = {
    **_CLASSIC_CNN,
    **_TIMM_PREPROCESSING,
    "model.act_fn": "hswish",
    "model.padding": "symmetric",
    "model.dropout_rate": 0.2,
}
# Embedding size, number of blocks, and number of attention heads.
VIT_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}
VIT_PATCHES = (14, 16, 32)
DINOV2_SIZES = ("small", "base", "large")
SIGLIP_SIZES = ("base", "large")


def _vit(size: str, patch_size: int) -> Overrides:
    width, depth, heads = VIT_SIZES[size]
    return {
        **_TIMM_PREPROCESSING,
        "model.normalization": "tf",
        "model.widths": (width,),
        "model.depths": (depth,),
        "model.num_heads": heads,
        "model.patch_size": patch_size,
        "model.position_grid": 224 // patch_size,
        "model.survival_prob": 0.9,
        "train.weight_decay_exclude": ".*(bias|gamma|beta|_token|pos_embed).*",
    }


def _dinov2(size: str, registers: int) -> Overrides:
    return {
        **_vit(size, 14),
        **_TIMM_PREPROCESSING,
        "model.position_grid": 37,
        "model.position_antialias": bool(registers),
        "model.num_registers": registers,
        "model.layer_scale": 1e-5,
        "model.survival_prob": 1.0,
    }


def _siglip(size: str) -> Overrides:
    return {**_vit(size, 16), "model.position_antialias": False, "model.survival_prob": 1.0}


def _convnext(width: int, third_stage_depth: int, survival_prob: float) -> Overrides:
    return {
        **_TIMM_PREPROCESSING,
        "model.widths": (width, 2 * width, 4 * width, 8 * width),
        "model.depths": (3, 3, third_stage_depth, 3),
        "model.layer_scale": 1e-6,
        "model.survival_prob": survival_prob,
    }


def _vit_models() -> dict[str, Overrides]:
    models = {}
    for size in VIT_SIZES:
        for patch_size in VIT_PATCHES:
            models[f"vit-{size}-patch{patch_size}"] = _vit(size, patch_size)
    for size in DINOV2_SIZES:
        models[f"dinov2-{size}"] = _dinov2(size, registers=0)
    for size in DINOV2_SIZES:
        models[f"dinov2-{size}-reg"] = _dinov2(size, registers=4)
    return models


class Family(NamedTuple):
    """The models that one function of models/registry.py builds."""

    models: dict[str, Overrides]  # Each model's defaults, by its name.
    keys: set[str]  # The `model` keys that it reads, apart from those that every family reads.
    has_class_token: bool = False


_BATCH_NORM_KEYS = {"bn_type", "bn_group_size", "bn_momentum", "gn_groups"}
_HEAD_KEYS = {"dropout_rate", "headbias", "pooling"}
_CNN_KEYS = _BATCH_NORM_KEYS | _HEAD_KEYS | {"bn_epsilon", "act_fn"}
_EFFICIENTNET_KEYS = _CNN_KEYS | {
    "blocks_args",
    "width_coefficient",
    "depth_coefficient",
    "feature_size",
    "depth_divisor",
    "min_depth",
    "rounding_guard",
    "survival_prob",
    "conv_dropout",
    "padding",
}
_CONVNEXT_KEYS = _HEAD_KEYS | {"widths", "depths", "layer_scale", "ln_epsilon", "survival_prob"}
_VIT_KEYS = _CONVNEXT_KEYS | {
    "num_heads",
    "patch_size",
    "position_grid",
    "position_antialias",
}

FAMILIES = {
    "efficientnet": Family(_EFFICIENTNETS, _EFFICIENTNET_KEYS),
    "resnet": Family({f"resnet{n}": _CLASSIC_CNN for n in (18, 34, 50, 101, 152)}, _CNN_KEYS),
    "densenet": Family(
        {f"densenet{n}": _CLASSIC_CNN for n in (121, 169, 201)},
        _CNN_KEYS | {"growth_rate", "bottleneck", "conv_dropout"},
    ),
    "vit": Family(_vit_models(), _VIT_KEYS | {"num_registers"}, has_class_token=True),
    "siglip": Family({f"siglip-{size}-patch16": _siglip(size) for size in SIGLIP_SIZES}, _VIT_KEYS),
    "convnext": Family(
        {
            "convnext-tiny": _convnext(96, 9, 0.9),
            "convnext-small": _convnext(96, 27, 0.6),
            "convnext-base": _convnext(128, 27, 0.5),
            "convnext-large": _convnext(192, 27, 0.5),
        },
        _CONVNEXT_KEYS,
    ),
    "mobilenet": Family(
        {"mobilenet": {**_MOBILE_CNN, "model.act_fn": "relu6"}}, _CNN_KEYS | {"width_coefficient"}
    ),
    "mobilenetv3": Family(
        {"mobilenetv3-small": _MOBILENET_V3, "mobilenetv3-large": _MOBILENET_V3},
        _CNN_KEYS | {"width_coefficient", "survival_prob", "padding"},
    ),
    "nasnetmobile": Family({"nasnetmobile": _MOBILE_CNN}, _CNN_KEYS - {"act_fn"}),
    "resnet9": Family(
        {"resnet9": {**_SMALL_IMAGE_CNN, "model.act_fn": "silu"}}, _CNN_KEYS | {"width_coefficient"}
    ),
    "airbench": Family(
        {"airbench": {**_SMALL_IMAGE_CNN, "model.act_fn": "gelu", "model.widths": (32, 128, 128)}},
        _CNN_KEYS | {"widths", "width_coefficient"},
    ),
    "toy": Family({"toy": _SMALL_IMAGE_CNN}, _CNN_KEYS),
    "custom": Family({}, _BATCH_NORM_KEYS),  # A user's Python file.
}
# The defaults of every built-in model, by its name.
ARCHITECTURES = {
    name: values for entry in FAMILIES.values() for name, values in entry.models.items()
}


def model_file(model_name: str) -> tuple[str, str | None] | None:
    """Splits `FILE.py[:FUNCTION]` into the path and the function. None for a built-in model."""
    match = re.fullmatch(r"(.*\.py)(?::(\w+))?", model_name, re.DOTALL)
    return (match[1], match[2]) if match else None


def family(model_name: str) -> str:
    """Returns the name of the model's family, which is a key of `FAMILIES`."""
    if model_file(model_name):
        return "custom"
    for name, entry in FAMILIES.items():
        if model_name in entry.models:
            return name
    raise unknown("model", model_name, ARCHITECTURES)


def has_class_token(model_name: str) -> bool:
    return FAMILIES[family(model_name)].has_class_token


def unused_keys(model_name: str) -> list[str]:
    """Returns the config keys that other families read, but this model does not."""
    all_keys = {key for entry in FAMILIES.values() for key in entry.keys}
    used_keys = FAMILIES[family(model_name)].keys
    return [f"model.{key}" for key in sorted(all_keys - used_keys)]


def defaults(model_name: str) -> Overrides:
    """Returns the overrides that turn the default config into this model's."""
    values = _MOBILE_CNN if family(model_name) == "custom" else ARCHITECTURES[model_name]
    return {**values, "model.model_name": model_name}
