"""Reads a timm model's config.json and model.safetensors into our keys, names and layouts."""

from __future__ import annotations

import logging
import re
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from hparams import architectures
from hparams.errors import UserError
from hparams.overrides import Overrides, typed
from models.parts import CLASSIFIER
from tpu_utils import hub, storage

_log = logging.getLogger(__name__)
# The mean and deviation, on a scale of 0 to 1, that each of our modes stands for.
_NORMALIZATIONS = {
    (0.485, 0.456, 0.406, 0.229, 0.224, 0.225): "torch",
    (0.5,) * 6: "tf",
}
_HARMLESS_ARGUMENTS = ("num_classes", "drop_rate", "drop_path_rate", "bn_momentum")
_PLAIN_ARGUMENTS = (("global_pool", "avg"), ("in_chans", 3))
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_EFFICIENTNET_ENDS = {"conv_stem": "stem", "bn1": "stem_bn", "conv_head": "head", "bn2": "head_bn"}
# The convolutions of each kind of EfficientNet block. `bn1`, `bn2` and `bn3` follow them in order.
_EFFICIENTNET_BLOCKS = (
    {"conv_pw": "expand", "conv_dw": "depthwise", "conv_pwl": "project"},
    {"conv_dw": "depthwise", "conv_pw": "project"},
    {"conv_exp": "expand", "conv_pwl": "project"},
    {"conv": "project"},
)


def read(folder: str) -> tuple[Overrides, dict[str, np.ndarray], tuple[str, ...] | None]:
    """The model's config keys, its weights, and its class names if it has any."""
    overrides, class_names, settings = read_config(folder)
    for key, ours in (("interpolation", "bicubic"), ("crop_mode", "center")):
        if settings.get(key, ours) != ours:
            _log.warning("These weights ask for the %s %s, and get %s.", key, settings[key], ours)
    return overrides, _converted(_state_dict(storage.join(folder, hub.WEIGHTS))), class_names


def read_config(folder: str) -> tuple[Overrides, tuple[str, ...] | None, dict[str, Any]]:
    """Our keys, the class names and timm's `pretrained_cfg`. Refuses a model that we lack."""
    path = storage.join(folder, hub.CONFIG)
    if not storage.exists(path):
        raise UserError(f"{path} is missing. Copy it there from where {hub.WEIGHTS} came from.")
    try:
        config = storage.read_json(path)
        overrides = {**_architecture(config), **_preprocessing(config["pretrained_cfg"])}
        class_names = _class_names(config.get("label_names"))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not the config of a timm model ({type(error).__name__}: {error}). "
            "Use a model that timm saved, such as hf://timm/resnet18.a1_in1k."
        ) from error
    return typed(overrides), class_names, config["pretrained_cfg"]


def _architecture(config: dict[str, Any]) -> Overrides:
    known = {
        ("tf_" if name.startswith("efficientnet") else "") + name.replace("-", "_"): name
        for name in architectures.ARCHITECTURES
        if architectures.family(name) in ("resnet", "densenet", "efficientnet")
    }
    name = known.get(config["architecture"])
    if name is None:
        raise UserError(
            f"These weights are for timm's {config['architecture']}, which is not built here. "
            f"Use weights of one of: {', '.join(known)}."
        )
    # The weights would load, but compute something else.
    arguments = [("global_pool", config.get("global_pool", "avg"))]
    arguments += config.get("model_args", {}).items()
    changes = {
        key: value
        for key, value in arguments
        if key not in _HARMLESS_ARGUMENTS and (key, value) not in _PLAIN_ARGUMENTS
    }
    if changes:
        raise UserError(
            f"These weights are for an altered {config['architecture']} ({changes}). "
            "Use weights of the plain architecture."
        )
    # The first EfficientNets were published with the guard, and the second without.
    guard = {"model.rounding_guard": True} if name.startswith("efficientnet-") else {}
    return {"model.model_name": name, **guard}


def _preprocessing(settings: dict[str, Any]) -> Overrides:
    moments = tuple(round(value, 4) for value in (*settings["mean"], *settings["std"]))
    if moments not in _NORMALIZATIONS:
        raise UserError(
            f"These weights expect a mean of {settings['mean']} and a deviation of "
            f"{settings['std']}. Use weights that expect ImageNet's, or 0.5 and 0.5."
        )
    return {
        "model.normalization": _NORMALIZATIONS[moments],
        "eval.isize": settings["input_size"][-1],
        "data.preprocessing": "timm",
        "data.crop_pct": settings.get("crop_pct", 0.875),
    }


def _class_names(names: list[str] | dict[str, str] | None) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        names = [names[str(index)] for index in range(len(names))]
    return tuple(map(str, names)) if names else None


def _state_dict(path: str) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load(storage.read_bytes(path))
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). It is damaged, or holds neither float32 nor float16. "
            "Download or save it again."
        ) from error


def _converted(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    renamed = _efficientnet_layers(state) if "conv_stem.weight" in state else {}
    weights = {}
    for key, value in state.items():
        module, _, kind = key.rpartition(".")
        if kind == "num_batches_tracked":
            continue
        layer = renamed.get(module) or module.removeprefix("features.").replace(".", "_")
        if f"{module}.running_mean" in state:
            kind = _NORM_WEIGHTS.get(kind, kind)
        elif kind == "weight" and value.ndim == 4:
            depthwise = layer.endswith("depthwise")
            kind, value = "kernel", value.transpose((2, 3, 0, 1) if depthwise else (2, 3, 1, 0))
        elif kind == "weight":
            kind, value = "kernel", value.T
        name = f"{CLASSIFIER if layer == 'fc' else layer}/{kind}"
        weights[name] = np.ascontiguousarray(value, np.float32)
    return weights


def _efficientnet_layers(state: dict[str, np.ndarray]) -> dict[str, str]:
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
