"""Reads a timm model's config and state into our keys, names and layouts."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from hparams import architectures
from hparams.errors import UserError
from hparams.overrides import Overrides
from models.parts import CLASSIFIER
from models.weights import torch_weights
from models.weights.torch_weights import Described, State
from tpu_utils import hub

_HARMLESS_ARGUMENTS = (
    *("num_classes", "drop_rate", "drop_path_rate", "bn_momentum"),
    *("img_size", "dynamic_img_size"),
)
_PLAIN_ARGUMENTS = (("global_pool", "avg"), ("in_chans", 3))
# By family, the arguments that one of our keys stands for.
_ARGUMENTS = {
    "convnext": {"dims": "widths", "depths": "depths"},
    "vit": {
        "embed_dim": "widths",
        "depth": "depths",
        "num_heads": "num_heads",
        "patch_size": "patch_size",
        "init_values": "layer_scale",
        "global_pool": "pooling",
    },
}
_POOLING = {"token": "token", "avg": "mean"}
_RENAMES = (
    (r"^features\.", ""),
    (r"^(fc|head|head\.fc)\.(weight|bias)$", rf"{CLASSIFIER}.\2"),
    (r"^(cls_token|reg_token|pos_embed)$", r"tokens.\1"),
    (r"\.attn\.(qkv|proj)\.", r".attn.\1_"),
    (r"^fc_norm\.", "norm."),
    (r"^(stages\.\d+\.blocks\.\d+)\.gamma$", r"\1.ls.gamma"),
)
_EFFICIENTNET_ENDS = {"conv_stem": "stem", "bn1": "stem_bn", "conv_head": "head", "bn2": "head_bn"}
# The convolutions of each kind of EfficientNet block. `bn1`, `bn2` and `bn3` follow them in order.
_EFFICIENTNET_BLOCKS = (
    {"conv_pw": "expand", "conv_dw": "depthwise", "conv_pwl": "project"},
    {"conv_dw": "depthwise", "conv_pw": "project"},
    {"conv_exp": "expand", "conv_pwl": "project"},
    {"conv": "project"},
)


def our_names() -> dict[str, str]:
    """Our model for each of timm's architectures."""
    families = architectures.FAMILIES
    known = {name: name for name in (*families["resnet"].models, *families["densenet"].models)}
    known |= {f"tf_{name}": name for name in families["efficientnet"].models}
    known |= {name: name for name in families["convnext"].models}
    for size in architectures.VIT_SIZES:
        for name in (f"vit-{size}-patch{patch}" for patch in architectures.VIT_PATCHES):
            known |= {f"{name}-224": name, f"{name}-384": name}
    for size in architectures.DINOV2_SIZES:
        known[f"vit-{size}-patch14-dinov2"] = f"dinov2-{size}"
        known[f"vit-{size}-patch14-reg4-dinov2"] = f"dinov2-{size}-reg"
    return {theirs.replace("-", "_"): ours for theirs, ours in known.items()}


def architecture(config: dict[str, Any]) -> Overrides:
    """Refuses a model that we lack."""
    theirs, known = config["architecture"], our_names()
    if theirs not in known:
        raise UserError(
            f"These weights are for timm's {theirs}, which is not built here. "
            f"Use weights of one of: {', '.join(known)}.",
            code="unsupported_architecture",
        )
    name, family = known[theirs], architectures.family(known[theirs])
    arguments = {key: config[key] for key in ("global_pool",) if key in config}
    keys: dict[str, Any] = {"model.model_name": name}
    changes = {}
    for key, value in (*arguments.items(), *config.get("model_args", {}).items()):
        ours = _ARGUMENTS.get(family, {}).get(key)
        if ours == "pooling" and value in _POOLING:
            keys["model.pooling"] = _POOLING[value]
        elif ours in ("widths", "depths"):
            keys[f"model.{ours}"] = np.atleast_1d(value).tolist()
        elif ours and ours != "pooling":
            keys[f"model.{ours}"] = value
        elif key not in _HARMLESS_ARGUMENTS and (key, value) not in _PLAIN_ARGUMENTS:
            changes[key] = value
    torch_weights.refuse_changes(theirs, changes)
    settings = config["pretrained_cfg"]
    keys["model.normalization"] = torch_weights.normalization(settings["mean"], settings["std"])
    if family == "vit":
        keys["model.position_antialias"] = True
    if name.startswith("efficientnet-"):  # The first were published with it, the second without.
        keys["model.rounding_guard"] = True
    return keys


def describe(config: dict[str, Any], folder: str) -> Described:
    keys = {**architecture(config), **_preprocessing(config["pretrained_cfg"])}
    return Described(keys, torch_weights.class_names(config.get("label_names")))


def _preprocessing(settings: dict[str, Any]) -> Overrides:
    """timm's evaluation transform. Like timm, it takes a null for the default."""
    interpolation = settings.get("interpolation") or "bicubic"
    crop_pct, crop_mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
    height, width = settings["input_size"][-2:]
    if interpolation not in ("bicubic", "bilinear"):
        raise _not_built("interpolation", interpolation, "bicubic or bilinear")
    if crop_mode not in ("center", "squash"):
        raise _not_built("crop_mode", crop_mode, "center or squash")
    if height != width:
        raise _not_built("input_size", settings["input_size"], "a square")
    keys = {"eval.isize": width, "data.preprocessing": "timm", "data.crop_pct": crop_pct}
    if interpolation != "bicubic":
        keys["data.interpolation"] = interpolation
    if crop_mode == "squash" and crop_pct == 1:
        keys["data.whole_image"] = True
    elif crop_mode == "squash":
        keys["data.crop_mode"] = crop_mode
    return keys


def _not_built(name: str, value: object, built: str) -> UserError:
    return UserError(
        f"These weights ask for the {name} {value}, which is not built here. Use other weights, "
        f"or a copy of these with {built} as the {name} in its {hub.CONFIG}.",
        code="unsupported_preprocessing",
    )


def weights(state: State) -> State:
    if "conv_stem.weight" in state:
        layers = _efficientnet_layers(state)
        parts = (key.rpartition(".") for key in state)
        keys = [f"{layers.get(module, module)}.{kind}" for module, _, kind in parts]
        state = dict(zip(keys, state.values(), strict=True))
    state = torch_weights.renamed(state, _RENAMES)
    for key, value in state.items():
        if key.startswith("tokens."):
            state[key] = value.reshape(-1, value.shape[-1])
        elif re.fullmatch(r"stages\..*\.mlp\.fc\d\.weight", key) and value.ndim == 2:
            state[key] = value[..., None, None]  # We build ConvNeXt's as 1x1 convolutions.
    table = state.get("tokens.pos_embed")
    if table is not None and math.isqrt(len(table)) ** 2 == len(table):  # None for the class token.
        state["tokens.pos_embed"] = np.pad(table, [(1, 0), (0, 0)])
    return torch_weights.converted(state)


def _efficientnet_layers(state: State) -> dict[str, str]:
    """Our name for each of timm's modules. timm numbers blocks by stage, and we straight on."""
    found = filter(None, (re.match(r"blocks\.(\d+)\.(\d+)\.", key) for key in state))
    names = dict(_EFFICIENTNET_ENDS)
    for number, (stage, index) in enumerate(sorted({(int(m[1]), int(m[2])) for m in found})):
        theirs, ours = f"blocks.{stage}.{index}.", f"block{number}_"
        kinds = (k for k in _EFFICIENTNET_BLOCKS if all(f"{theirs}{c}.weight" in state for c in k))
        for position, (conv, role) in enumerate(next(kinds, {}).items(), start=1):
            names[theirs + conv] = ours + role
            names[f"{theirs}bn{position}"] = f"{ours}{role}_bn"
        for role in ("reduce", "expand"):
            names[f"{theirs}se.conv_{role}"] = f"{ours}se_{role}"
    return names
