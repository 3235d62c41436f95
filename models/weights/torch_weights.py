"""What timm and transformers share: PyTorch state dicts, and the checks of a config."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors
import tensorflow as tf

from hparams import Config, architectures, overrides
from hparams.errors import UserError
from hparams.model_config import ModelConfig
from hparams.overrides import Overrides
from tpu_utils import storage

StateDict = dict[str, np.ndarray]
# Pairs of prefixes that name the same weights. A `*` stands for the same word or number in both.
NameTable = Sequence[tuple[str, str]]

MULTI_LABEL = "multi_label_classification"  # The `problem_type` of a model with a sigmoid.
# The value of model.normalization for each (mean, standard deviation) of pixels from 0 to 1.
_NORMALIZATIONS = {
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)): "torch",
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)): "tf",
    ((128 / 255,) * 3, (128 / 255,) * 3): "centered",
}
# safetensors's own reader for NumPy does not support bfloat16.
_DTYPES = {
    "F16": tf.float16,
    "BF16": tf.bfloat16,
    "F32": tf.float32,
    "F64": tf.float64,
    # Batch norm's num_batches_tracked is an integer.
    "I32": tf.int32,
    "I64": tf.int64,
}
_GIT_LFS_POINTER = b"version https://git-lfs"
_NUM_BATCHES = "num_batches_tracked"  # Batch norm's counter, which Keras does not have.
_NORM_PARAMETER_NAMES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


class ModelInfo(NamedTuple):
    """What a model's config files say about it."""

    overrides: Overrides
    class_names: tuple[str, ...] | None
    multi_label: bool = False


def normalization(mean: float | Sequence[float], std: float | Sequence[float]) -> str:
    """Returns the value of model.normalization that has this mean and standard deviation.

    A single number stands for all three channels.
    """
    given = [np.broadcast_to(mean, 3), np.broadcast_to(std, 3)]
    for moments, name in _NORMALIZATIONS.items():
        if np.allclose(given, moments, rtol=0, atol=5e-5):
            return name
    raise UserError(
        f"These weights normalise pixels with mean {mean} and standard deviation {std}, which is "
        "not supported. Use weights with ImageNet's mean and deviation, or with 0.5 for both.",
        code="unsupported_preprocessing",
    )


def mean_and_std(normalization_name: str) -> tuple[Sequence[float], Sequence[float]]:
    """The inverse of `normalization`."""
    for moments, name in _NORMALIZATIONS.items():
        if name == normalization_name:
            return moments
    raise UserError(
        f"A model with model.normalization={normalization_name} cannot be saved as safetensors. "
        "Train with --hparam_str=model.normalization=torch, or use --export_format=onnx.",
        code="library_lacks_preprocessing",
    )


def model_config(settings: Overrides) -> ModelConfig:
    """Returns the model that these settings of published weights describe."""
    defaults = architectures.defaults(settings["model.model_name"])
    return overrides.apply(Config(), defaults, settings).model


def fill_defaults(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config, with the default for each key that it leaves out or sets to null."""
    given = {key: value for key, value in config.items() if value is not None}
    return {**defaults, **given}


def class_names(names: list[str] | dict[str, str] | None) -> tuple[str, ...] | None:
    """Returns the class names in order, from a list or from a dictionary such as {"0": "cat"}."""
    if not names:
        return None
    if isinstance(names, dict):
        names = [names[str(index)] for index in range(len(names))]
    return tuple(str(name) for name in names)


def check_unmodified(architecture: str, unsupported_settings: Mapping[str, Any]) -> None:
    """Raises an error if there are any such settings: the model would compute something else."""
    if unsupported_settings:
        raise UserError(
            f"These weights are for a modified {architecture}, with settings that are not "
            f"supported: {unsupported_settings}. Use weights for the standard architecture.",
            code="modified_architecture",
        )


def read_state_dict(path: str) -> StateDict:
    """Reads a safetensors file."""
    content = storage.read_bytes(path)
    if content.startswith(_GIT_LFS_POINTER):
        raise UserError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder. If "
            "the model is gated, first accept its terms on its page, and sign in.",
            code="weights_not_downloaded",
        )
    state_dict = {}
    try:
        for name, tensor in safetensors.deserialize(content):
            dtype = _DTYPES[tensor["dtype"]].as_numpy_dtype
            state_dict[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). It is damaged, or its weights are not float32, float16 "
            "or bfloat16. Download it again, or save it in one of these types.",
            code="damaged_weights",
        ) from error
    return state_dict


def rename(state_dict: StateDict, table: NameTable) -> StateDict:
    """Renames each key by the first pair whose left side it starts with. Other keys stay."""
    rules = []
    for old, new in table:
        pattern = re.compile(re.escape(old).replace(r"\*", "([a-z0-9]+)"))
        rules.append((pattern, new.replace("*", "{}")))

    renamed = {}
    for key, value in state_dict.items():
        for pattern, template in rules:
            if match := pattern.match(key):
                key = template.format(*match.groups()) + key[match.end() :]
                break
        renamed[key] = value
    return renamed


def rename_back(state_dict: StateDict, table: NameTable) -> StateDict:
    """The inverse of `rename`."""
    return rename(state_dict, [(new, old) for old, new in table])


def to_keras(state_dict: StateDict) -> dict[str, np.ndarray]:
    """Converts parameters' names and layouts to Keras: `conv1.weight` to `conv1/kernel`."""
    weights = {}
    for key, value in state_dict.items():
        layer, _, parameter = key.rpartition(".")
        if parameter == _NUM_BATCHES:
            continue
        layer_weight = state_dict.get(f"{layer}.weight")
        is_norm_layer = layer_weight is not None and layer_weight.ndim == 1
        if is_norm_layer:
            parameter = _NORM_PARAMETER_NAMES.get(parameter, parameter)
        elif parameter.endswith("weight"):
            parameter = parameter.removesuffix("weight") + "kernel"
            value = value.transpose(_keras_axes(layer, value.ndim))
        weights[f"{layer}/{parameter}"] = np.ascontiguousarray(value, np.float32)
    return weights


def from_keras(weights: dict[str, np.ndarray]) -> StateDict:
    """The inverse of `to_keras`."""
    torch_names = {ours: theirs for theirs, ours in _NORM_PARAMETER_NAMES.items()}
    state_dict = {}
    for name, value in weights.items():
        layer, _, parameter = name.rpartition("/")
        is_norm_layer = f"{layer}/beta" in weights
        if is_norm_layer:
            parameter = torch_names[parameter]
        elif parameter.endswith("kernel"):
            parameter = parameter.removesuffix("kernel") + "weight"
            value = value.transpose(np.argsort(_keras_axes(layer, value.ndim)))
        state_dict[f"{layer}.{parameter}"] = value
        if parameter == "running_mean":
            state_dict[f"{layer}.{_NUM_BATCHES}"] = np.zeros((), np.int64)
    return state_dict


def _keras_axes(layer: str, rank: int) -> tuple[int, ...]:
    """Returns the transpose from PyTorch's layout of this layer's kernel to Keras's."""
    if rank != 4:
        return tuple(reversed(range(rank)))  # From [out, in] to [in, out].
    if layer.endswith(("depthwise", "conv_dw")):
        return 2, 3, 0, 1  # From [channels, 1, h, w] to [h, w, channels, 1].
    return 2, 3, 1, 0  # From [out, in, h, w] to [h, w, in, out].


def position_grid_override(weights: dict[str, np.ndarray]) -> Overrides:
    """Returns model.position_grid for a transformer, and nothing for other models.

    The shape of the position embeddings is more reliable than the image size in the config.
    """
    num_positions = len(weights.get("tokens/pos_embed", ()))
    if not num_positions:
        return {}
    return {"model.position_grid": math.isqrt(num_positions)}  # It rounds off a class token's.
