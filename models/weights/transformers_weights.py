"""Reads the config of a model of transformers, and its state by way of timm's names."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hparams import architectures
from hparams.errors import UserError
from hparams.overrides import Overrides
from models import resnet
from models.weights import timm_weights, torch_weights, transformers_processors
from models.weights.torch_weights import Described, State

_ENDS = (
    (r"^(vit|dinov2|dinov2_with_registers|convnext|resnet)\.", ""),
    (r"^(pooler\.|embeddings\.mask_token).*", ""),  # No classifier reads them.
    (r"^classifier(\.1)?\.", "head."),
)
_VIT = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
)
_CONVNEXT = (
    (r"^embeddings\.patch_embeddings", "stem.0"),
    (r"^embeddings\.layernorm", "stem.1"),
    (r"^encoder\.", ""),
    (r"\.downsampling_layer", ".downsample"),
    (r"\.layers\.", ".blocks."),
    (r"\.dwconv", ".conv_dw"),
    (r"\.layernorm", ".norm"),
    (r"\.pwconv", ".mlp.fc"),
    (r"\.layer_scale_parameter", ".gamma"),
    (r"^layernorm\.", "head.norm."),
)
_RESNET = (
    (r"^embedder\.embedder\.", "layer.0."),
    *((rf"^encoder\.stages\.{n}\.layers\.", f"layer{n + 1}.") for n in range(4)),
    *((rf"\blayer\.{n}\.convolution", f"conv{n + 1}") for n in range(3)),
    *((rf"\blayer\.{n}\.normalization", f"bn{n + 1}") for n in range(3)),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
)


def architecture(config: dict[str, Any]) -> Overrides:
    """Refuses a model that we lack."""
    kind = config["model_type"]
    if kind not in _KINDS:
        raise UserError(
            f"These weights are for transformers' {kind}, which is not built here. Use weights "
            f"whose model_type is one of: {', '.join(_KINDS)}.",
            code="unsupported_architecture",
        )
    keys, plain = _KINDS[kind](config)
    plain |= {"num_channels": 3}
    changes = {key: config[key] for key in plain if config.get(key, plain[key]) != plain[key]}
    torch_weights.refuse_changes(kind, changes)
    return keys


def describe(config: dict[str, Any], folder: str) -> Described:
    keys = {**architecture(config), **transformers_processors.read(folder, config)}
    names = torch_weights.class_names(config.get("id2label"))
    is_numbered = names and all(name == f"LABEL_{i}" for i, name in enumerate(names))
    multi_label = config.get("problem_type") == "multi_label_classification"
    return Described(keys, None if is_numbered else names, multi_label)


def weights(state: State) -> State:
    state = torch_weights.renamed(state, _ENDS)
    is_vit, is_convnext = "embeddings.cls_token" in state, "embeddings.layernorm.bias" in state
    state = torch_weights.renamed(state, _VIT if is_vit else _CONVNEXT if is_convnext else _RESNET)
    for key in list(state):
        if match := re.fullmatch(r"(.*\.attn)\.query\.(\w+)", key):
            keys = [f"{match[1]}.{role}.{match[2]}" for role in ("query", "key", "value")]
            parts = [state.pop(each) for each in keys if each in state]
            state[f"{match[1]}.qkv.{match[2]}"] = np.concatenate(parts)
    if state.get("reg_token", np.ones(1)).size == 0:
        del state["reg_token"]
    return timm_weights.weights(state)


# Each gives our keys, and the values that the config's other keys must have.
_Reading = tuple[dict[str, Any], dict[str, Any]]


def _transformer(config: dict[str, Any], names: list[str], epsilon: float) -> _Reading:
    keys = {
        "model.widths": (config["hidden_size"],),
        "model.depths": (config["num_hidden_layers"],),
        "model.num_heads": config["num_attention_heads"],
        "model.patch_size": config["patch_size"],
        "model.ln_epsilon": config.get("layer_norm_eps", epsilon),
    }
    plain = {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False, "mlp_ratio": 4}
    return _named(keys, names), plain


def _vit(config: dict[str, Any]) -> _Reading:
    sizes, patches = architectures.VIT_SIZES, architectures.VIT_PATCHES
    keys, plain = _transformer(config, [f"vit-{s}-patch{p}" for s in sizes for p in patches], 1e-12)
    plain["intermediate_size"] = 4 * config["hidden_size"]
    return keys | {"model.position_antialias": False}, plain


def _dinov2(config: dict[str, Any], suffix: str = "") -> _Reading:
    names = [f"dinov2-{size}{suffix}" for size in architectures.DINOV2_SIZES]
    keys, plain = _transformer(config, names, 1e-6)
    if any(name.endswith("ForImageClassification") for name in config.get("architectures") or ()):
        keys["model.pooling"] = "token_and_mean"
    return keys, plain


def _dinov2_with_registers(config: dict[str, Any]) -> _Reading:
    keys, plain = _dinov2(config, "-reg")
    return keys | {"model.num_registers": config.get("num_register_tokens", 4)}, plain


def _convnext(config: dict[str, Any]) -> _Reading:
    keys = {"model.widths": tuple(config["hidden_sizes"]), "model.depths": tuple(config["depths"])}
    keys = _named(keys, list(architectures.FAMILIES["convnext"].models))
    if not config.get("layer_scale_init_value", 1):
        keys |= {"model.layer_scale": None}  # type: ignore[dict-item]
    return keys, {"hidden_act": "gelu", "patch_size": 4}


def _resnet(config: dict[str, Any]) -> _Reading:
    shape = config["layer_type"] == "bottleneck", tuple(config["depths"])
    name = next((name for name, each in resnet.SHAPES.items() if each == shape), "resnet50")
    bottleneck, depths = resnet.SHAPES[name]
    return {"model.model_name": name}, {
        "depths": list(depths),
        "layer_type": "bottleneck" if bottleneck else "basic",
        "hidden_sizes": [(256 if bottleneck else 64) * 2**stage for stage in range(4)],
        "embedding_size": 64,
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }


def _named(keys: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Adds the name of the model that shares most of these keys, which then adjust it."""

    def shared(name: str) -> int:
        return sum(architectures.defaults(name).get(key) == value for key, value in keys.items())

    return {"model.model_name": max(names, key=shared), **keys}


_KINDS: dict[str, Callable[[dict[str, Any]], _Reading]] = {
    "vit": _vit,
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2_with_registers,
    "convnext": _convnext,
    "resnet": _resnet,
}
