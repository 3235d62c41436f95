"""What each model's name stands for: its shape, its image sizes and its regularisation."""

from __future__ import annotations

import re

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

ARCHITECTURES: dict[str, Overrides] = {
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
    **{f"resnet{depth}": _CLASSIC for depth in (18, 34, 50, 101, 152)},
    **{f"densenet{depth}": _CLASSIC for depth in (121, 169, 201)},
    "mobilenet": {**_MOBILE, "model.act_fn": "relu6"},
    "nasnetmobile": _MOBILE,
    "resnet9": {**_SMALL, "model.act_fn": "silu"},
    "toy": _SMALL,
}


def model_file(model_name: str) -> tuple[str, str | None] | None:
    """The path and the function that `FILE.py[:FUNCTION]` names, if the name has that form."""
    match = re.fullmatch(r"(.*\.py)(?::(\w+))?", model_name, re.DOTALL)
    return (match[1], match[2]) if match else None


def family(model_name: str) -> str:
    """The builder's name: efficientnet, resnet, resnet9, densenet, mobilenet, nasnetmobile, toy,
    or custom for a user's Python file."""
    if model_file(model_name):
        return "custom"
    if model_name not in ARCHITECTURES:
        raise unknown("model", model_name, ARCHITECTURES)
    return model_name if model_name == "resnet9" else re.split(r"v2|[-\d]", model_name)[0]


def defaults(model_name: str) -> Overrides:
    known = _MOBILE if family(model_name) == "custom" else ARCHITECTURES[model_name]
    return {**known, "model.model_name": model_name}
