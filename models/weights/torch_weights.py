"""What timm's and transformers' files share: PyTorch's layouts, and the parts of their configs."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors
import tensorflow as tf

from hparams.errors import UserError
from hparams.overrides import Overrides
from tpu_utils import storage

State = dict[str, np.ndarray]
Renames = Sequence[tuple[str, str]]  # Patterns, and what replaces each.

# The mean and deviation, on a scale of 0 to 1, that each of our modes stands for.
_NORMALIZATIONS = {
    (0.485, 0.456, 0.406, 0.229, 0.224, 0.225): "torch",
    (0.5,) * 6: "tf",
}
# safetensors's own reader for NumPy lacks bfloat16.
_TYPES = {"F32": tf.float32, "F16": tf.float16, "BF16": tf.bfloat16, "F64": tf.float64}
_TYPES |= {"I64": tf.int64, "I32": tf.int32}  # Batch norm's count of batches.
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


class Described(NamedTuple):
    """What a model's config files say."""

    overrides: Overrides
    class_names: tuple[str, ...] | None
    multi_label: bool = False


def normalization(mean: Sequence[float], deviation: Sequence[float]) -> str:
    moments = tuple(round(value, 4) for value in (*mean, *deviation))
    if moments not in _NORMALIZATIONS:
        raise UserError(
            f"These weights expect a mean of {mean} and a deviation of {deviation}. "
            "Use weights that expect ImageNet's, or 0.5 and 0.5.",
            code="unsupported_preprocessing",
        )
    return _NORMALIZATIONS[moments]


def class_names(names: list[str] | dict[str, str] | None) -> tuple[str, ...] | None:
    if isinstance(names, dict):
        names = [names[str(index)] for index in range(len(names))]
    return tuple(map(str, names)) if names else None


def refuse_changes(architecture: str, changes: Mapping[str, Any]) -> None:
    """With these, the weights might load, but would compute something else."""
    if changes:
        raise UserError(
            f"These weights are for an altered {architecture} ({changes}). "
            "Use weights of the plain architecture.",
            code="modified_architecture",
        )


def read_state(path: str) -> State:
    try:
        return {
            name: np.frombuffer(x["data"], _TYPES[x["dtype"]].as_numpy_dtype).reshape(x["shape"])
            for name, x in safetensors.deserialize(storage.read_bytes(path))
        }
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {path} ({error}). It is damaged, or holds none of float32, float16 and "
            "bfloat16. Download or save it again.",
            code="damaged_weights",
        ) from error


def renamed(state: State, renames: Renames) -> State:
    """Applies every rule to every key, in order. A key that ends up empty is dropped."""
    result = {}
    for key, value in state.items():
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        if key:
            result[key] = value
    return result


def converted(state: State) -> State:
    """From `LAYER.PARAMETER`, where a layer's name may have dots, to our names and layouts."""
    weights = {}
    for key, value in state.items():
        module, _, kind = key.rpartition(".")
        if kind == "num_batches_tracked":
            continue
        if np.ndim(state.get(f"{module}.weight", 0)) == 1:
            kind = _NORM_WEIGHTS.get(kind, kind)
        elif kind.endswith("weight"):
            depthwise = module.endswith(("depthwise", "conv_dw"))
            order = ((2, 3, 0, 1) if depthwise else (2, 3, 1, 0)) if value.ndim == 4 else None
            kind, value = kind.removesuffix("weight") + "kernel", value.transpose(order)
        weights[f"{module.replace('.', '_')}/{kind}"] = np.ascontiguousarray(value, np.float32)
    return weights


def position_grid(weights: State) -> Overrides:
    """A transformer's, which its weights show more surely than its config does."""
    table = weights.get("tokens/pos_embed", ())
    return {"model.position_grid": math.isqrt(len(table) - 1)} if len(table) > 1 else {}
