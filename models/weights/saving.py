"""Saves a model as a folder that timm or transformers loads. pretrained.py reads it back."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from hparams import Config, architectures, overrides
from hparams.errors import UserError, abbreviate
from hparams.keys import Affects
from hparams.model_config import ModelConfig
from models import efficientnet, registry
from models.transformer_layers import Tokens
from models.weights import siglip_weights, timm_weights, torch_weights, transformers_weights
from tpu_utils import hub, storage

# These do not change what the saved weights compute, or `_settings` compares their effect.
_IGNORED_KEYS = (
    "model.normalization",
    "model.headbias",
    "model.gn_groups",
    "model.position_grid",
    "model.position_antialias",
    "model.rounding_guard",
)
# In these families, the name only chooses the defaults of other keys.
_DEFINED_BY_KEYS = ("vit", "siglip", "convnext", "efficientnet")
# Our models pad a feature map that has become too small to downsample. The libraries' do not.
_MIN_IMAGE_SIZES = {"convnext": 32, "densenet": 32}


def library_for(config: Config) -> str:
    """Returns the library to save for. The two crop differently, so the preprocessing decides."""
    return "transformers" if config.preprocessing == "transformers" else "timm"


def check(config: Config) -> None:
    """Raises UserError unless the library can build this model, and run it at its image size."""
    _architecture_config(config)
    torch_weights.mean_and_std(config.model.normalization)
    family = architectures.family(config.model.model_name)
    min_size = _MIN_IMAGE_SIZES.get(family) or config.model.patch_size or 1
    if config.eval_shape.short_side < min_size:
        raise UserError(
            f"In {library_for(config)}, {config.model.model_name} needs images of at least "
            f"{min_size} pixels. Give --image_size={min_size}, or use --export_format=onnx.",
            code="library_lacks_architecture",
        )


def weights_at_input_size(model: keras.Model) -> dict[str, np.ndarray]:
    """Returns the model's weights, with a ViT's position embeddings resized to its input.

    The libraries then have nothing to resize, which each does in its own way. The class token's
    position is added to that token, since some of timm's models have no place for it.
    """
    weights = {name: variable.numpy() for name, variable in registry.variables(model).items()}
    for layer in model.layers:
        if isinstance(layer, Tokens):
            rows, columns, width = layer.example_shape
            embeddings = layer(tf.zeros([1, rows, columns, width]))[0].numpy()
            positions = embeddings[layer.num_prefix_tokens :]
            weights["tokens/pos_embed"] = np.pad(positions, [(layer.num_class_tokens, 0), (0, 0)])
            if layer.num_class_tokens:
                weights["tokens/cls_token"] = embeddings[:1]
    return weights


def save(folder: str, config: Config, weights: dict[str, np.ndarray], sigmoid: bool) -> None:
    """Writes the weights from `weights_at_input_size`, and the library's config files."""
    library = _library_module(config)
    state_dict = library.to_state_dict(weights, config.model)
    files = library.config_files(config, _architecture_config(config), state_dict)
    # transformers's pipeline reads this, also for timm's models.
    problem_type = torch_weights.MULTI_LABEL if sigmoid else "single_label_classification"
    files[hub.CONFIG]["problem_type"] = problem_type
    for name, content in files.items():
        storage.write_json(storage.join(folder, name), content)
    # safetensors writes an array's memory as it is, and ignores its strides.
    contiguous = {key: value.copy(order="C") for key, value in state_dict.items()}
    serialized = safetensors.numpy.save(contiguous, metadata={"format": "pt"})
    storage.write_bytes(storage.join(folder, hub.WEIGHTS), serialized)


def _library_module(config: Config) -> ModuleType:
    if library_for(config) == "timm":
        return timm_weights
    is_siglip = architectures.family(config.model.model_name) == "siglip"
    return siglip_weights if is_siglip else transformers_weights


def _architecture_config(config: Config) -> dict[str, Any]:
    """Returns the library's config that, when we read it, gives this architecture."""
    library = _library_module(config)
    model = config.model
    ours = _settings(model)
    differences = []
    for candidate in library.architecture_configs(config):
        read_back = library.architecture_overrides(library.with_defaults(candidate))
        theirs = _settings(torch_weights.model_config(read_back))
        different_keys = [key for key in ours if ours[key] != theirs[key]]
        if not different_keys:
            return candidate
        differences.append(different_keys)

    if differences:
        different_keys = min(differences, key=len)
        what = f"with this {abbreviate(different_keys)}"
        fix = "Train without those overrides in --hparam_str"
    else:
        what = "architecture"
        fix = "Train from weights that `tputrain models` lists, with --init_from"
    raise UserError(
        f"{library_for(config)} has no {hub.base_name(model.model_name)} {what}, so it cannot be "
        f"saved as safetensors. {fix}, or use --export_format=onnx.",
        code="library_lacks_architecture",
    )


def _settings(model: ModelConfig) -> dict[str, Any]:
    """Returns the keys that define an architecture. Values that mean the same are made equal."""
    family = architectures.family(model.model_name)
    settings = {}
    for key in overrides.keys_affecting(Affects.VARIABLES):
        if key.startswith("model."):
            settings[key] = getattr(model, key.removeprefix("model."))
    settings["model.bn_type"] = model.bn_type == "gn"
    settings["model.layer_scale"] = bool(model.layer_scale)  # Its number is only an initial value.
    settings["model.width_coefficient"] = model.width_coefficient or 1
    settings["model.depth_coefficient"] = model.depth_coefficient or 1
    if model.act_fn in ("swish", "silu_native"):
        settings["model.act_fn"] = "silu"
    if family == "efficientnet":
        settings["model.blocks_args"] = efficientnet.block_args(model)
    if family in _DEFINED_BY_KEYS:
        settings["model.model_name"] = family
    if not model.patch_size and model.pooling == "mean":  # A CNN always takes the mean.
        settings["model.pooling"] = ModelConfig.pooling
    for key in (*_IGNORED_KEYS, *architectures.unused_keys(model.model_name)):
        settings.pop(key, None)
    return settings
