"""Reads pretrained weights from any supported publisher, and assigns them to a model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import keras
import numpy as np

from hparams.errors import UserError
from hparams.overrides import Overrides, convert_types
from models import registry, siglip
from models.builder import CLASSIFIER_BIAS, CLASSIFIER_KERNEL, is_in_classifier
from models.weights import (
    siglip_weights,
    timm_weights,
    torch_weights,
    transformers_weights,
    upstream_weights,
)
from models.weights.assignment import assign
from models.weights.siglip_weights import TextTower
from tpu_utils import hub, storage


@dataclass(frozen=True)
class Pretrained:
    overrides: Overrides  # The architecture and the preprocessing that the weights need.
    weights: dict[str, np.ndarray]  # Under the names of `registry.variables`.
    num_classes: int  # 0 if there is no classifier.
    class_names: tuple[str, ...] | None = None
    multi_label: bool = False  # The classifier's outputs take a sigmoid, not a softmax.
    normalization_is_guessed: bool = False  # The files do not record the pixel normalisation.
    text_tower: TextTower | None = None  # With one, there is no classifier until classes are named.

    def for_classes(self, names: Sequence[str]) -> Pretrained:
        """Returns the weights with a zero-shot classifier, or as they are without a text tower."""
        if self.text_tower is None or not names:
            return self
        kernel, bias = self.text_tower.classifier(names)
        weights = {**self.weights, CLASSIFIER_KERNEL: kernel, CLASSIFIER_BIAS: bias}
        return dataclasses.replace(
            self, weights=weights, num_classes=len(names), class_names=tuple(names), text_tower=None
        )


def load(location: str, prefer_ema: bool = True) -> Pretrained:
    """Reads a timm or transformers model (a folder or `hf://...`), or an upstream checkpoint."""
    path = storage.absolute(hub.fetch(location, _check_architecture))
    path = path.removesuffix(f"/{hub.WEIGHTS}")
    if storage.exists(storage.join(path, hub.WEIGHTS)):
        return _load_torch(path, location)
    prefix = upstream_weights.find_checkpoint(path)
    if prefix is None:
        version = _newest_version(path)
        if version:
            return _load_torch(version, location)
        hub.check_format(path)
        raise hub.no_weights(location)
    return _load_upstream(prefix, prefer_ema)


def _newest_version(export_dir: str) -> str | None:
    """Returns the highest numbered folder with safetensors weights, as `tputrain export` writes."""
    names = storage.names_in(export_dir) if storage.is_folder(export_dir) else []
    for number in sorted((name for name in names if name.isdecimal()), key=int, reverse=True):
        if storage.exists(storage.join(export_dir, number, hub.WEIGHTS)):
            return storage.join(export_dir, number)
    return None


def _check_architecture(folder: str) -> None:
    """Raises an error if the model is not supported, before its weights are downloaded."""
    with _open_config(folder) as (reader, config):
        convert_types(reader.architecture_overrides(config))


def _load_torch(folder: str, location: str) -> Pretrained:
    """Reads a model that timm or transformers saved. `location` is the name for error messages."""
    with _open_config(folder) as (reader, config):
        info = reader.model_info(config, folder)
    state_dict = torch_weights.read_state_dict(storage.join(folder, hub.WEIGHTS))
    overrides = convert_types(info.overrides)
    weights = reader.from_state_dict(state_dict, torch_weights.model_config(overrides))
    overrides = {**overrides, **torch_weights.position_grid_override(weights)}
    if overrides.get("model.pooling") == "token_and_mean" and CLASSIFIER_KERNEL in weights:
        token_kernel, mean_kernel = np.array_split(weights[CLASSIFIER_KERNEL], 2)
        if not mean_kernel.any():  # This is how we save a DINOv2 that reads only its class token.
            weights[CLASSIFIER_KERNEL] = token_kernel
            overrides["model.pooling"] = "token"

    num_classes = _num_classes(weights)
    # A backbone's config may still name the classes of a classifier that was removed.
    class_names = info.class_names if num_classes else None
    if class_names and len(class_names) != num_classes:
        raise UserError(
            f"{location} names {len(class_names)} classes, but its classifier has {num_classes}. "
            f"Correct label_names or id2label in its {hub.CONFIG}.",
            code="class_names_mismatch",
        )
    text_tower = None
    if reader is siglip_weights:
        text_tower = siglip_weights.text_tower(config, folder, state_dict)
    has_processor_config = storage.exists(storage.join(folder, hub.PROCESSOR))
    return Pretrained(
        overrides,
        weights,
        num_classes,
        class_names,
        multi_label=info.multi_label or num_classes == 1,
        normalization_is_guessed=hub.is_transformers(config) and not has_processor_config,
        text_tower=text_tower,
    )


def _load_upstream(prefix: str, prefer_ema: bool) -> Pretrained:
    overrides, weights = upstream_weights.read(prefix, prefer_ema)
    num_classes = _num_classes(weights)
    # A checkpoint does not record its normalisation. Where the default is `torch`, AdvProp and the
    # `ft` preprocessing use `tf` instead. Where it is `centered`, `tf` is almost the same.
    is_guessed = overrides["model.normalization"] == "torch"
    return Pretrained(
        overrides,
        weights,
        num_classes,
        multi_label=num_classes == 1,
        normalization_is_guessed=is_guessed,
    )


def _num_classes(weights: dict[str, np.ndarray]) -> int:
    return len(weights.get(CLASSIFIER_BIAS, ()))


@contextlib.contextmanager
def _open_config(folder: str) -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """Yields the module that reads this library's models, and the contents of config.json.

    Inside the `with` block, the exception from a missing or malformed key becomes a UserError.
    """
    path = storage.join(folder, hub.CONFIG)
    if not storage.exists(path):
        raise UserError(
            f"{path} is missing. Copy it from the same place as {hub.WEIGHTS}.",
            code="no_weights_config",
        )
    try:
        config = storage.read_json(path)
        reader = _reader_for(config)
        yield reader, reader.with_defaults(config)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not the config of a timm or transformers model, or the {hub.PROCESSOR} "
            f"beside it is damaged ({type(error).__name__}: {error}). Use a model that one of "
            "those libraries saved, such as hf://facebook/dinov2-small.",
            code="bad_weights_config",
        ) from error


def _reader_for(config: dict[str, Any]) -> ModuleType:
    if not hub.is_transformers(config):
        return timm_weights
    if config["model_type"] in siglip_weights.MODEL_TYPES:
        return siglip_weights
    return transformers_weights


def restore(
    model: keras.Model, pretrained: Pretrained, keep_classifier: bool
) -> tuple[list[str], list[str]]:
    """Assigns the weights. Returns the names of the variables that were loaded, and of the rest.

    Only the head may be skipped. Any other mismatch is an error, and nothing is assigned.
    """

    def is_loaded(name: str) -> bool:
        return keep_classifier or not is_in_classifier(name)

    variables = registry.variables(model)
    loaded = [name for name in variables if is_loaded(name)]
    skipped = [name for name in variables if not is_loaded(name)]
    weights = {}
    for name, weight in pretrained.weights.items():
        is_unused = siglip.is_in_attention_pooling(name) and name not in variables
        if is_loaded(name) and not is_unused:
            weights[name] = weight
    assign({name: variables[name] for name in loaded}, weights)
    return loaded, skipped
