"""What each model's name stands for: its shape, its image sizes and its regularisation."""

from __future__ import annotations

import re
from typing import NamedTuple

from hparams.errors import unknown
from hparams.overrides import Overrides

# A stage is: repeats, kernel, stride, expansion, input and output width, then either `c1` for
# fused blocks or the squeeze-and-excitation ratio.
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
    """The V2 models differ only in repeats and widths. `widths` starts with the stem's."""
    strides, expansions = (1, 2, 2, 2, 1, 2, 1), (1, 4, 4, 4, 6, 6, 6)
    return tuple(
        f"r{count}_k3_s{strides[i]}_e{expansions[i]}_i{widths[i]}_o{widths[i + 1]}_"
        + ("c1" if i < 3 else "se0.25")
        for i, count in enumerate(repeats)
    )


_V2 = _v2_stages((1, 2, 2, 3, 5, 8), (32, 16, 32, 48, 96, 112, 192))
_V2_S = _v2_stages((2, 4, 4, 6, 9, 15), (24, 24, 48, 64, 128, 160, 256))
_V2_M = _v2_stages((3, 5, 5, 7, 14, 18, 5), (24, 24, 48, 80, 160, 176, 304, 512))
_V2_L = _v2_stages((4, 7, 7, 10, 19, 25, 7), (32, 32, 64, 96, 192, 224, 384, 640))
_V2_XL = _v2_stages((4, 8, 8, 16, 24, 32, 8), (32, 32, 64, 96, 192, 256, 512, 640))


def _v1(width: float, depth: float, size: int, dropout: float) -> Overrides:
    return {
        "model.blocks_args": _V1,
        "model.width_coefficient": width,
        "model.depth_coefficient": depth,
        "model.dropout_rate": dropout,
        "model.normalization": "torch",
        "train.isize": 0.8,
        "eval.isize": size,
        "data.augname": "effnetv1_autoaug",
    }


def _v2_b(width: float, depth: float, train_size: int, size: int, dropout: float) -> Overrides:
    return {
        **_v1(width, depth, size, dropout),
        "model.blocks_args": _V2,
        "train.isize": train_size,
        "train.stages": 4,
        "train.sched": True,
        "data.ram": 0,
    }


def _v2(
    stages: tuple[str, ...], train_size: int, size: int, dropout: float, ram: int, alpha: float
) -> Overrides:
    return {
        **_v2_b(1.0, 1.0, train_size, size, dropout),
        "model.blocks_args": stages,
        "model.normalization": "centered",
        "data.augname": "randaug",
        "data.ram": ram,
        "data.mixup_alpha": alpha,
        "data.cutmix_alpha": alpha,
    }


_CLASSIC = {
    "model.act_fn": "relu",
    "model.bn_epsilon": 1e-5,
    "model.survival_prob": 1.0,
    "model.normalization": "torch",
}
_MOBILE = {**_CLASSIC, "model.bn_epsilon": 1e-3, "model.normalization": "tf"}
_SMALL = {**_CLASSIC, "eval.isize": 32, "data.preprocessing": "small", "data.augname": None}

_EFFICIENTNETS = {
    "efficientnetv2-b0": _v2_b(1.0, 1.0, 192, 224, 0.2),
    "efficientnetv2-b1": _v2_b(1.0, 1.1, 192, 240, 0.2),
    "efficientnetv2-b2": _v2_b(1.1, 1.2, 208, 260, 0.3),
    "efficientnetv2-b3": _v2_b(1.2, 1.4, 240, 300, 0.3),
    "efficientnetv2-s": _v2(_V2_S, 300, 384, 0.2, 10, 0.0),
    "efficientnetv2-m": _v2(_V2_M, 384, 480, 0.3, 15, 0.2),
    "efficientnetv2-l": _v2(_V2_L, 384, 480, 0.4, 20, 0.5),
    "efficientnetv2-xl": _v2(_V2_XL, 384, 512, 0.4, 20, 0.5),
    "efficientnet-b0": _v1(1.0, 1.0, 224, 0.2),
    "efficientnet-b1": _v1(1.0, 1.1, 240, 0.2),
    "efficientnet-b2": _v1(1.1, 1.2, 260, 0.3),
    "efficientnet-b3": _v1(1.2, 1.4, 300, 0.3),
    "efficientnet-b4": _v1(1.4, 1.8, 380, 0.4),
    "efficientnet-b5": _v1(1.6, 2.2, 456, 0.4),
    "efficientnet-b6": _v1(1.8, 2.6, 528, 0.5),
    "efficientnet-b7": _v1(2.0, 3.1, 600, 0.5),
    "efficientnet-b8": _v1(2.2, 3.6, 672, 0.5),
    "efficientnet-l2": _v1(4.3, 5.3, 800, 0.5),
}

_MODERN = {"model.normalization": "torch", "data.preprocessing": "timm"}
# Width, blocks and heads.
VIT_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
}
VIT_PATCHES = (14, 16, 32)
DINOV2_SIZES = ("small", "base", "large")


def _vit(size: str, patch_size: int) -> Overrides:
    width, depth, heads = VIT_SIZES[size]
    return {
        **_MODERN,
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
        **_MODERN,
        "model.position_grid": 37,
        "model.position_antialias": bool(registers),
        "model.num_registers": registers,
        "model.layer_scale": 1e-5,
        "model.survival_prob": 1.0,
    }


def _convnext(width: int, third_depth: int, survival_prob: float) -> Overrides:
    return {
        **_MODERN,
        "model.widths": (width, 2 * width, 4 * width, 8 * width),
        "model.depths": (3, 3, third_depth, 3),
        "model.layer_scale": 1e-6,
        "model.survival_prob": survival_prob,
    }


class Family(NamedTuple):
    """The models that one function of models/registry.py builds."""

    models: dict[str, Overrides]
    keys: str  # Of the `model` keys that some families ignore, those that this one reads.


_BATCH_NORM = "bn_type bn_group_size bn_momentum gn_groups"
_HEAD = "dropout_rate headbias"
_CONVOLUTIONAL = f"{_BATCH_NORM} {_HEAD} bn_epsilon act_fn"
_LAYER_NORM = f"{_HEAD} widths depths layer_scale ln_epsilon survival_prob"
FAMILIES = {
    "efficientnet": Family(
        _EFFICIENTNETS,
        f"{_CONVOLUTIONAL} blocks_args width_coefficient depth_coefficient feature_size "
        "depth_divisor min_depth rounding_guard survival_prob conv_dropout",
    ),
    "resnet": Family({f"resnet{n}": _CLASSIC for n in (18, 34, 50, 101, 152)}, _CONVOLUTIONAL),
    "densenet": Family(
        {f"densenet{n}": _CLASSIC for n in (121, 169, 201)},
        f"{_CONVOLUTIONAL} growth_rate bottleneck conv_dropout",
    ),
    "vit": Family(
        {
            **{f"vit-{size}-patch{p}": _vit(size, p) for size in VIT_SIZES for p in VIT_PATCHES},
            **{
                f"dinov2-{size}{suffix}": _dinov2(size, registers)
                for suffix, registers in (("", 0), ("-reg", 4))
                for size in DINOV2_SIZES
            },
        },
        f"{_LAYER_NORM} num_heads patch_size position_grid position_antialias num_registers "
        "pooling",
    ),
    "convnext": Family(
        {
            "convnext-tiny": _convnext(96, 9, 0.9),
            "convnext-small": _convnext(96, 27, 0.6),
            "convnext-base": _convnext(128, 27, 0.5),
            "convnext-large": _convnext(192, 27, 0.5),
        },
        _LAYER_NORM,
    ),
    "mobilenet": Family(
        {"mobilenet": {**_MOBILE, "model.act_fn": "relu6"}}, f"{_CONVOLUTIONAL} width_coefficient"
    ),
    "nasnetmobile": Family({"nasnetmobile": _MOBILE}, f"{_BATCH_NORM} {_HEAD} bn_epsilon"),
    "resnet9": Family(
        {"resnet9": {**_SMALL, "model.act_fn": "silu"}}, f"{_CONVOLUTIONAL} width_coefficient"
    ),
    "airbench": Family(
        {"airbench": {**_SMALL, "model.act_fn": "gelu", "model.widths": (32, 128, 128)}},
        f"{_CONVOLUTIONAL} widths width_coefficient",
    ),
    "toy": Family({"toy": _SMALL}, _CONVOLUTIONAL),
    "custom": Family({}, _BATCH_NORM),  # A user's Python file.
}
ARCHITECTURES = {name: keys for each in FAMILIES.values() for name, keys in each.models.items()}


def model_file(model_name: str) -> tuple[str, str | None] | None:
    """The path and the function that `FILE.py[:FUNCTION]` names, if the name has that form."""
    match = re.fullmatch(r"(.*\.py)(?::(\w+))?", model_name, re.DOTALL)
    return (match[1], match[2]) if match else None


def family(model_name: str) -> str:
    """A key of `FAMILIES`."""
    if model_file(model_name):
        return "custom"
    for name, each in FAMILIES.items():
        if model_name in each.models:
            return name
    raise unknown("model", model_name, ARCHITECTURES)


def unused_keys(model_name: str) -> list[str]:
    """The keys that other families read, and this model does not."""
    every = {key for each in FAMILIES.values() for key in each.keys.split()}
    return [f"model.{key}" for key in sorted(every - {*FAMILIES[family(model_name)].keys.split()})]


def defaults(model_name: str) -> Overrides:
    known = _MOBILE if family(model_name) == "custom" else ARCHITECTURES[model_name]
    return {**known, "model.model_name": model_name}
