"""Converts a Hugging Face transformers model to our config keys and variables, and back.

The state dict is renamed to and from timm's names, and timm_weights.py does the rest.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hparams import Config, architectures
from hparams.errors import UserError
from hparams.model_config import ModelConfig
from hparams.overrides import Overrides
from models import resnet
from models.weights import timm_weights, torch_weights, transformers_processors
from models.weights.torch_weights import ModelInfo, NameTable, StateDict
from tpu_utils import hub

_TRANSFORMER_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
}
# For each model_type, the defaults of its config class in transformers. Left out are those that
# are the only value that we implement, such as hidden_act.
_CONFIG_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {**_TRANSFORMER_DEFAULTS, "intermediate_size": 3072, "layer_norm_eps": 1e-12},
    "dinov2": {**_TRANSFORMER_DEFAULTS, "patch_size": 14},
    "dinov2_with_registers": {**_TRANSFORMER_DEFAULTS, "num_register_tokens": 4},
    "convnext": {
        "hidden_sizes": [96, 192, 384, 768],
        "depths": [3, 3, 9, 3],
        "layer_scale_init_value": 1e-6,
    },
    "resnet": {
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
    },
}
# The library's class with a classifier, for each model_type.
_CLASSIFIERS = {
    "vit": "ViTForImageClassification",
    "dinov2": "Dinov2ForImageClassification",
    "dinov2_with_registers": "Dinov2WithRegistersForImageClassification",
    "convnext": "ConvNextForImageClassification",
    "resnet": "ResNetForImageClassification",
}
_UNUSED_WEIGHTS = ("pooler.", "embeddings.mask_token")  # Classification does not use them.
_QKV_ROLES = ("query", "key", "value")
# Each pair is the name in transformers, without the model_type before it, and timm's name.
_TRANSFORMER_NAMES = (
    ("embeddings.patch_embeddings.projection.", "patch_embed.proj."),
    ("embeddings.cls_token", "cls_token"),
    ("embeddings.register_tokens", "reg_token"),
    ("embeddings.position_embeddings", "pos_embed"),
    ("encoder.layer.*.attention.output.dense.", "blocks.*.attn.proj."),
    ("encoder.layer.*.attention.attention.", "blocks.*.attn."),
    ("layernorm.", "norm."),
    ("classifier.", "head."),
)
_VIT_NAMES = (
    *_TRANSFORMER_NAMES,
    ("encoder.layer.*.layernorm_before.", "blocks.*.norm1."),
    ("encoder.layer.*.layernorm_after.", "blocks.*.norm2."),
    ("encoder.layer.*.intermediate.dense.", "blocks.*.mlp.fc1."),
    ("encoder.layer.*.output.dense.", "blocks.*.mlp.fc2."),
)
_DINOV2_NAMES = (
    *_TRANSFORMER_NAMES,
    ("encoder.layer.*.layer_scale*.lambda1", "blocks.*.ls*.gamma"),
    ("encoder.layer.*.", "blocks.*."),
)
_CONVNEXT_NAMES = (
    ("embeddings.patch_embeddings.", "stem.0."),
    ("embeddings.layernorm.", "stem.1."),
    ("encoder.stages.*.downsampling_layer.", "stages.*.downsample."),
    ("encoder.stages.*.layers.*.dwconv.", "stages.*.blocks.*.conv_dw."),
    ("encoder.stages.*.layers.*.layernorm.", "stages.*.blocks.*.norm."),
    ("encoder.stages.*.layers.*.pwconv*.", "stages.*.blocks.*.mlp.fc*."),
    ("encoder.stages.*.layers.*.layer_scale_parameter", "stages.*.blocks.*.gamma"),
    ("layernorm.", "head.norm."),
    ("classifier.", "head.fc."),
)


def _resnet_names() -> NameTable:
    """transformers counts stages and convolutions from 0, and timm counts them from 1."""
    names = [
        ("embedder.embedder.convolution.", "conv1."),
        ("embedder.embedder.normalization.", "bn1."),
        ("classifier.1.", "fc."),
    ]
    for stage in range(4):
        block = f"encoder.stages.{stage}.layers.*"
        timm_block = f"layer{stage + 1}.*"
        names.append((f"{block}.shortcut.convolution.", f"{timm_block}.downsample.0."))
        names.append((f"{block}.shortcut.normalization.", f"{timm_block}.downsample.1."))
        for conv in range(3):
            names.append((f"{block}.layer.{conv}.convolution.", f"{timm_block}.conv{conv + 1}."))
            names.append((f"{block}.layer.{conv}.normalization.", f"{timm_block}.bn{conv + 1}."))
    return names


_NAMES: dict[str, NameTable] = {
    "vit": _VIT_NAMES,
    "dinov2": _DINOV2_NAMES,
    "dinov2_with_registers": _DINOV2_NAMES,
    "convnext": _CONVNEXT_NAMES,
    "resnet": _resnet_names(),
}


class _Translation(NamedTuple):
    """A transformers config in our terms."""

    overrides: dict[str, Any]
    # Settings of the transformers config that we have no key for, and the value that we implement.
    fixed_settings: dict[str, Any]


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json with the library's default for each key that it leaves out."""
    return torch_weights.fill_defaults(config, _CONFIG_DEFAULTS.get(config["model_type"], {}))


def model_info(config: dict[str, Any], folder: str) -> ModelInfo:
    """Describes the model from its config.json, and the image processor's config in `folder`."""
    return describe(config, folder, architecture_overrides(config))


def describe(config: dict[str, Any], folder: str, architecture: Overrides) -> ModelInfo:
    """Adds the preprocessing and the classes to the model.* keys in `architecture`."""
    overrides = {**architecture, **transformers_processors.preprocessing_overrides(folder, config)}
    class_names = torch_weights.class_names(config.get("id2label"))
    if class_names and all(name == f"LABEL_{index}" for index, name in enumerate(class_names)):
        class_names = None  # These are the library's placeholders.
    multi_label = config.get("problem_type") == torch_weights.MULTI_LABEL
    return ModelInfo(overrides, class_names, multi_label)


def architecture_overrides(config: dict[str, Any]) -> Overrides:
    """Returns the model.* keys for a config, or raises an error if it is not supported."""
    model_type = config["model_type"]
    if model_type not in _TRANSLATORS:
        raise UserError(
            f"These weights have the model_type {model_type}, which tputrain does not support. Use "
            f"weights whose model_type is one of: {', '.join(_TRANSLATORS)}, siglip.",
            code="unsupported_architecture",
        )
    translation = _TRANSLATORS[model_type](config)
    fixed_settings = translation.fixed_settings | {"num_channels": 3}
    unsupported = {}
    for name, fixed_value in fixed_settings.items():
        if name in config and config[name] != fixed_value:
            unsupported[name] = config[name]
    torch_weights.check_unmodified(model_type, unsupported)
    return translation.overrides


def from_state_dict(state_dict: StateDict, model: ModelConfig) -> dict[str, np.ndarray]:
    """Returns the weights of a transformers state dict, with our variable names and layouts."""
    used = {}
    for key, value in state_dict.items():
        prefix, _, rest = key.partition(".")
        if prefix in _NAMES:  # A model with a classifier has its backbone under its model_type.
            key = rest
        if value.size and not key.startswith(_UNUSED_WEIGHTS):
            used[key] = value
    state_dict = torch_weights.rename(used, _NAMES[_model_type(model)])
    _fuse_qkv(state_dict)
    return timm_weights.from_state_dict(state_dict, model)


def to_state_dict(weights: dict[str, np.ndarray], model: ModelConfig) -> StateDict:
    """The inverse of `from_state_dict`."""
    model_type = _model_type(model)
    state_dict = timm_weights.to_state_dict(weights, model)
    _split_qkv(state_dict)
    state_dict = torch_weights.rename_back(state_dict, _NAMES[model_type])
    if model_type.startswith("dinov2"):
        # Unlike timm's, it always has a position for the class token.
        state_dict["embeddings.position_embeddings"] = weights["tokens/pos_embed"][None]
        state_dict["embeddings.mask_token"] = np.zeros_like(weights["tokens/cls_token"])
        if model.pooling == "token":  # Its classifier also reads the mean patch token.
            kernel = state_dict["classifier.weight"]
            state_dict["classifier.weight"] = np.hstack([kernel, np.zeros_like(kernel)])
    return {
        key if key.startswith("classifier.") else f"{model_type}.{key}": value
        for key, value in state_dict.items()
    }


def _model_type(model: ModelConfig) -> str:
    family = architectures.family(model.model_name)
    if family == "vit" and model.num_registers:
        return "dinov2_with_registers"
    if family == "vit" and model.layer_scale:
        return "dinov2"
    return family


def _fuse_qkv(state_dict: StateDict) -> None:
    """Concatenates each attention layer's query, key and value projections, in place."""
    for key in list(state_dict):
        if match := re.fullmatch(r"(.*\.attn)\.query\.(\w+)", key):
            module, parameter = match.groups()
            names = [f"{module}.{role}.{parameter}" for role in _QKV_ROLES]
            projections = [state_dict.pop(name) for name in names if name in state_dict]
            state_dict[f"{module}.qkv.{parameter}"] = np.concatenate(projections)


def _split_qkv(state_dict: StateDict) -> None:
    """The inverse of `_fuse_qkv`."""
    for key in list(state_dict):
        if ".attn.qkv." in key:
            projections = np.split(state_dict.pop(key), len(_QKV_ROLES))
            for role, projection in zip(_QKV_ROLES, projections, strict=True):
                state_dict[key.replace("qkv", role)] = projection


def architecture_configs(config: Config) -> list[dict[str, Any]]:
    """Returns the config that may be this model's, or none if transformers lacks its family."""
    model = config.model
    model_type = _model_type(model)
    if model_type not in _CLASSIFIERS:
        return []
    if model_type == "resnet":
        settings = _resnet_settings(model.model_name)
    elif model_type == "convnext":
        settings = {
            "hidden_sizes": model.widths,
            "depths": model.depths,
            "num_stages": len(model.depths or ()),
            "layer_norm_eps": model.ln_epsilon,
            "layer_scale_init_value": model.layer_scale or 0.0,
        }
    else:
        settings = transformer_settings(config)
    content = {"model_type": model_type, **settings}
    # For DINOv2, this class means `token_and_mean`. `to_state_dict` makes `token` fit it.
    if model.pooling == "token_and_mean":
        content["architectures"] = [_CLASSIFIERS[model_type]]
    return [content]


def transformer_settings(config: Config) -> dict[str, Any]:
    """The inverse of `transformer_overrides`."""
    model = config.model
    assert model.widths and model.depths
    settings = {
        "hidden_size": model.widths[0],
        "intermediate_size": 4 * model.widths[0],
        "num_hidden_layers": model.depths[0],
        "num_attention_heads": model.num_heads,
        "patch_size": model.patch_size,
        "layer_norm_eps": model.ln_epsilon,
        "image_size": config.eval_shape.width,
    }
    if model.num_registers:
        settings["num_register_tokens"] = model.num_registers
    return settings


def config_files(
    config: Config, architecture: dict[str, Any], state_dict: StateDict
) -> dict[str, dict[str, Any]]:
    """Returns the content of the model's config and of its image processor's, by file name."""
    class_names = config.data.class_names or ()
    content = {
        **architecture,
        "id2label": {str(index): name for index, name in enumerate(class_names)},
        "label2id": {name: index for index, name in enumerate(class_names)},
    }
    if "architectures" not in content:
        content["architectures"] = [_CLASSIFIERS[content["model_type"]]]
    return {hub.CONFIG: content, hub.PROCESSOR: transformers_processors.settings_for(config)}


def transformer_overrides(config: dict[str, Any], model_names: list[str]) -> dict[str, Any]:
    """Translates a transformer's shape, and chooses the closest of `model_names`."""
    overrides = {
        "model.widths": (config["hidden_size"],),
        "model.depths": (config["num_hidden_layers"],),
        "model.num_heads": config["num_attention_heads"],
        "model.patch_size": config["patch_size"],
        "model.ln_epsilon": config["layer_norm_eps"],
    }
    return _with_closest_model(overrides, model_names)


def _translate_transformer(config: dict[str, Any], model_names: list[str]) -> _Translation:
    """Translates the settings that ViT and DINOv2 share."""
    fixed_settings = {
        "hidden_act": "gelu",
        "qkv_bias": True,
        "use_swiglu_ffn": False,
        "mlp_ratio": 4,
    }
    return _Translation(transformer_overrides(config, model_names), fixed_settings)


def _translate_vit(config: dict[str, Any]) -> _Translation:
    model_names = []
    for size in architectures.VIT_SIZES:
        for patch_size in architectures.VIT_PATCHES:
            model_names.append(f"vit-{size}-patch{patch_size}")
    translation = _translate_transformer(config, model_names)
    translation.overrides["model.position_antialias"] = False
    translation.fixed_settings["intermediate_size"] = 4 * config["hidden_size"]
    return translation


def _translate_dinov2(config: dict[str, Any], name_suffix: str = "") -> _Translation:
    model_names = [f"dinov2-{size}{name_suffix}" for size in architectures.DINOV2_SIZES]
    translation = _translate_transformer(config, model_names)
    saved_classes = config.get("architectures") or []
    if any(name.endswith("ForImageClassification") for name in saved_classes):
        translation.overrides["model.pooling"] = "token_and_mean"
    return translation


def _translate_dinov2_with_registers(config: dict[str, Any]) -> _Translation:
    translation = _translate_dinov2(config, name_suffix="-reg")
    translation.overrides["model.num_registers"] = config["num_register_tokens"]
    return translation


def _translate_convnext(config: dict[str, Any]) -> _Translation:
    overrides: dict[str, Any] = {
        "model.widths": tuple(config["hidden_sizes"]),
        "model.depths": tuple(config["depths"]),
    }
    overrides = _with_closest_model(overrides, list(architectures.FAMILIES["convnext"].models))
    if not config["layer_scale_init_value"]:
        overrides["model.layer_scale"] = None
    return _Translation(overrides, fixed_settings={"hidden_act": "gelu", "patch_size": 4})


def _translate_resnet(config: dict[str, Any]) -> _Translation:
    saved_variant = resnet.Variant(config["layer_type"] == "bottleneck", tuple(config["depths"]))
    # If no variant matches, the error lists how the config differs from ResNet-50.
    model_name = "resnet50"
    for name, variant in resnet.VARIANTS.items():
        if variant == saved_variant:
            model_name = name
    return _Translation({"model.model_name": model_name}, _resnet_settings(model_name))


def _resnet_settings(model_name: str) -> dict[str, Any]:
    variant = resnet.VARIANTS[model_name]
    return {
        "depths": list(variant.blocks_per_stage),
        "layer_type": "bottleneck" if variant.bottleneck else "basic",
        "hidden_sizes": [256, 512, 1024, 2048] if variant.bottleneck else [64, 128, 256, 512],
        "embedding_size": 64,
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }


def _with_closest_model(overrides: dict[str, Any], model_names: list[str]) -> dict[str, Any]:
    """Adds model.model_name: the model whose defaults agree with the most of these overrides."""

    def num_agreeing(model_name: str) -> int:
        defaults = architectures.defaults(model_name)
        return sum(defaults.get(key) == value for key, value in overrides.items())

    return {"model.model_name": max(model_names, key=num_agreeing), **overrides}


# The supported values of model_type.
_TRANSLATORS: dict[str, Callable[[dict[str, Any]], _Translation]] = {
    "vit": _translate_vit,
    "dinov2": _translate_dinov2,
    "dinov2_with_registers": _translate_dinov2_with_registers,
    "convnext": _translate_convnext,
    "resnet": _translate_resnet,
}
