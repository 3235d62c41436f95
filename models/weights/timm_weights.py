"""Converts a timm model's config and state dict to our config keys and variables, and back."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from hparams import Config, architectures
from hparams.errors import UserError
from hparams.model_config import ModelConfig
from hparams.overrides import Overrides
from models.weights import timm_architectures, timm_names, torch_weights
from models.weights.torch_weights import ModelInfo, StateDict
from tpu_utils import hub

# Arguments of timm's models that do not change what the weights compute at inference.
_IGNORED_ARGUMENTS = (
    "num_classes",
    "drop_rate",
    "drop_path_rate",
    "bn_momentum",
    "img_size",
    "dynamic_img_size",
)
# Arguments that are supported only with these values.
_FIXED_ARGUMENTS = {"global_pool": "avg", "in_chans": 3}
# For each family, the arguments that have an equivalent in our config.
_KEY_FOR_ARGUMENT = {
    "convnext": {"dims": "model.widths", "depths": "model.depths"},
    "vit": {
        "embed_dim": "model.widths",
        "depth": "model.depths",
        "num_heads": "model.num_heads",
        "patch_size": "model.patch_size",
        "init_values": "model.layer_scale",
    },
}
# The defaults of timm's PretrainedCfg, which are the same for every architecture.
_PRETRAINED_CFG_DEFAULTS = {
    "input_size": [3, 224, 224],
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_VIT_POOLING = {"token": "token", "avg": "mean"}  # From global_pool to model.pooling.
# timm's ConvNeXt has dense layers here, and ours has 1x1 convolutions.
_CONVNEXT_MLP_WEIGHT = re.compile(r"stages_.*_mlp_fc\d\.weight")


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json as timm reads it, with timm's default for each key that it leaves out."""
    if "pretrained_cfg" in config:
        pretrained_cfg = config["pretrained_cfg"]
        label_names = pretrained_cfg.get("label_names")
    else:  # Older versions of timm saved these keys at the top level.
        pretrained_cfg = config
        label_names = config.get("labels")
    config = torch_weights.fill_defaults(config, {"model_args": {}, "label_names": label_names})
    config["pretrained_cfg"] = torch_weights.fill_defaults(pretrained_cfg, _PRETRAINED_CFG_DEFAULTS)
    return config


def model_info(config: dict[str, Any], folder: str) -> ModelInfo:
    """Reads config.json. `folder` is unused, since timm keeps the preprocessing in that file."""
    overrides = {
        **architecture_overrides(config),
        **_preprocessing_overrides(config["pretrained_cfg"]),
    }
    multi_label = config.get("problem_type") == torch_weights.MULTI_LABEL
    return ModelInfo(overrides, torch_weights.class_names(config["label_names"]), multi_label)


def architecture_overrides(config: dict[str, Any]) -> Overrides:
    """Returns the model.* keys for a timm config, or raises an error if it is not supported."""
    timm_name = config["architecture"]
    supported = timm_architectures.supported()
    if timm_name not in supported:
        raise UserError(
            f"These weights are for timm's {timm_name}, which tputrain does not support. "
            f"Use weights for one of: {', '.join(supported)}.",
            code="unsupported_architecture",
        )
    family = architectures.family(supported[timm_name]["model.model_name"])
    overrides = {**supported[timm_name], **_argument_overrides(config, family)}
    pretrained_cfg = config["pretrained_cfg"]
    overrides["model.normalization"] = torch_weights.normalization(
        pretrained_cfg["mean"], pretrained_cfg["std"]
    )
    if family == "vit":
        overrides["model.position_antialias"] = True
    return overrides


def _argument_overrides(config: dict[str, Any], family: str) -> dict[str, Any]:
    """Translates the arguments that the timm model was created with, and refuses unknown ones."""
    arguments = []
    if "global_pool" in config:
        arguments.append(("global_pool", config["global_pool"]))
    arguments += config["model_args"].items()

    overrides: dict[str, Any] = {}
    unsupported = {}
    for argument, value in arguments:
        key = _KEY_FOR_ARGUMENT.get(family, {}).get(argument)
        if key in ("model.widths", "model.depths"):
            overrides[key] = np.atleast_1d(value).tolist()  # A ViT has one number, not a list.
        elif key:
            overrides[key] = value
        elif family == "vit" and argument == "global_pool" and value in _VIT_POOLING:
            overrides["model.pooling"] = _VIT_POOLING[value]
        elif argument not in _IGNORED_ARGUMENTS and not _has_fixed_value(argument, value):
            unsupported[argument] = value
    torch_weights.check_unmodified(config["architecture"], unsupported)
    return overrides


def _has_fixed_value(argument: str, value: Any) -> bool:
    return argument in _FIXED_ARGUMENTS and value == _FIXED_ARGUMENTS[argument]


def _preprocessing_overrides(pretrained_cfg: dict[str, Any]) -> Overrides:
    """Returns the config keys that reproduce timm's evaluation transform."""
    interpolation = pretrained_cfg["interpolation"]
    crop_pct = pretrained_cfg["crop_pct"]
    crop_mode = pretrained_cfg["crop_mode"]
    height, width = pretrained_cfg["input_size"][-2:]
    if interpolation not in ("bicubic", "bilinear"):
        raise _unsupported_setting("interpolation", interpolation, "bicubic or bilinear")
    if crop_mode not in ("center", "squash"):
        raise _unsupported_setting("crop_mode", crop_mode, "center or squash")
    if height != width:
        raise _unsupported_setting("input_size", pretrained_cfg["input_size"], "a square size")
    overrides = {"eval.isize": width, "data.preprocessing": "timm", "data.crop_pct": crop_pct}
    if interpolation != "bicubic":
        overrides["data.interpolation"] = interpolation
    if crop_mode == "squash" and crop_pct == 1:
        overrides["data.whole_image"] = True
    elif crop_mode == "squash":
        overrides["data.crop_mode"] = crop_mode
    return overrides


def _unsupported_setting(name: str, value: object, supported_values: str) -> UserError:
    return UserError(
        f"These weights are preprocessed with {name}={value}, which tputrain does not support. Use "
        f"other weights, or copy these and set {name} to {supported_values} in their {hub.CONFIG}.",
        code="unsupported_preprocessing",
    )


def from_state_dict(state_dict: StateDict, model: ModelConfig) -> dict[str, np.ndarray]:
    """Returns the weights of a timm state dict, with our variable names and layouts."""
    state_dict = torch_weights.rename(state_dict, timm_names.table(model))
    for key, value in state_dict.items():
        if key.startswith("tokens."):
            state_dict[key] = value.reshape(-1, value.shape[-1])  # Drops the batch axis.
        elif _CONVNEXT_MLP_WEIGHT.fullmatch(key) and value.ndim == 2:
            state_dict[key] = value[..., None, None]
    positions = state_dict.get("tokens.pos_embed")
    if positions is not None and math.isqrt(len(positions)) ** 2 == len(positions):
        # There are embeddings only for the square grid of patches, so the class token gets zeros.
        state_dict["tokens.pos_embed"] = np.pad(positions, [(1, 0), (0, 0)])
    return torch_weights.to_keras(state_dict)


def to_state_dict(weights: dict[str, np.ndarray], model: ModelConfig) -> StateDict:
    """The inverse of `from_state_dict`. The class token's position embedding must be zeros."""
    state_dict = torch_weights.from_keras(weights)
    if model.num_registers:  # timm's models with registers have positions only for the patches.
        state_dict["tokens.pos_embed"] = state_dict["tokens.pos_embed"][1:]
    for key, value in state_dict.items():
        if key.startswith("tokens."):
            state_dict[key] = value[None]
        elif _CONVNEXT_MLP_WEIGHT.fullmatch(key):
            state_dict[key] = value[..., 0, 0]
    return torch_weights.rename_back(state_dict, timm_names.table(model))


def architecture_configs(config: Config) -> list[dict[str, Any]]:
    """Returns a config for each of timm's architectures that may be this model, likeliest first."""
    model = config.model
    family = architectures.family(model.model_name)
    if family == "convnext" and len(model.depths or ()) != 4:  # timm's always has four stages.
        return []
    arguments = {}
    for argument, key in _KEY_FOR_ARGUMENT.get(family, {}).items():
        arguments[argument] = getattr(model, key.removeprefix("model."))
    if family == "vit":
        (arguments["embed_dim"],) = arguments["embed_dim"]
        (arguments["depth"],) = arguments["depth"]
        arguments["global_pool"] = "avg" if model.pooling == "mean" else "token"
        arguments["img_size"] = config.eval_shape.width

    same_model = []
    same_family = []
    for timm_name, settings in timm_architectures.supported().items():
        candidate = {"architecture": timm_name, "model_args": arguments, "pretrained_cfg": {}}
        if settings["model.model_name"] == model.model_name:
            same_model.append(candidate)
        elif architectures.family(settings["model.model_name"]) == family:
            same_family.append(candidate)
    return same_model + same_family


def config_files(
    config: Config, architecture: dict[str, Any], state_dict: StateDict
) -> dict[str, dict[str, Any]]:
    """Returns the content of config.json, by that name. It holds the preprocessing too."""
    data = config.data
    size = config.eval_shape.width
    mean, std = torch_weights.mean_and_std(config.model.normalization)
    # timm needs these two names to replace the classifier, or to take other channels.
    first_conv = next(key for key, value in state_dict.items() if value.ndim == 4)
    classifier = list(state_dict)[-1]
    pretrained_cfg = {
        "input_size": [3, size, size],
        "fixed_input_size": "img_size" in architecture["model_args"],
        "interpolation": data.interpolation,
        "crop_pct": 1.0 if data.whole_image else data.crop_pct,
        "crop_mode": "squash" if data.whole_image else data.crop_mode,
        "mean": mean,
        "std": std,
        "num_classes": config.model.num_classes,
        "first_conv": first_conv.removesuffix(".weight"),
        "classifier": classifier.removesuffix(".bias"),
    }
    content = {
        **architecture,
        "num_classes": config.model.num_classes,
        "label_names": data.class_names,
        "pretrained_cfg": pretrained_cfg,
    }
    return {hub.CONFIG: content}
