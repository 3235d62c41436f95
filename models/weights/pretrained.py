"""Published weights: reading them, and putting them into a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import keras
import numpy as np

from hparams.errors import UserError
from hparams.overrides import Overrides, typed
from models import registry
from models.parts import CLASSIFIER, CLASSIFIER_BIAS
from models.weights import timm_weights, torch_weights, transformers_weights, upstream_weights
from tpu_utils import hub, storage
from tpu_utils.hub import fetch


@dataclass(frozen=True)
class Pretrained:
    overrides: Overrides  # The architecture and the preprocessing that the weights need.
    weights: dict[str, np.ndarray]  # Under the names of `registry.variables`.
    num_classes: int  # 0 if there is no classifier.
    class_names: tuple[str, ...] | None = None
    multi_label: bool = False  # Each of the classifier's outputs has a sigmoid of its own.
    normalization_is_guessed: bool = False  # The files do not record it, and it could be another.


def load(location: str, prefer_ema: bool = True) -> Pretrained:
    """Reads timm's or transformers' model, as a folder or `hf://...`, or upstream's checkpoint."""
    path = storage.absolute(fetch(location, _refuse_unknown))
    if path.endswith(f"/{hub.WEIGHTS}"):
        path = path.removesuffix(f"/{hub.WEIGHTS}")
    class_names, multi_label = None, False
    if storage.exists(storage.join(path, hub.WEIGHTS)):
        weights, (overrides, class_names, multi_label) = _read_torch(path)
        is_transformers = hub.is_transformers(storage.read_json(storage.join(path, hub.CONFIG)))
        is_guessed = is_transformers and not storage.exists(storage.join(path, hub.PROCESSOR))
    elif prefix := upstream_weights.find(path):
        overrides, weights = upstream_weights.read(prefix, prefer_ema)
        # AdvProp and the `ft` preprocessing use `tf`, which is within a grey level of `centered`.
        is_guessed = overrides["model.normalization"] == "torch"
    else:
        raise hub.no_weights(location)
    num_classes = len(weights.get(CLASSIFIER_BIAS, ()))
    if not num_classes:  # A backbone may keep the config of the classifier that it came from.
        class_names = None
    if class_names and len(class_names) != num_classes:
        raise UserError(
            f"{location} names {len(class_names)} classes, but its classifier has {num_classes}. "
            f"Mend label_names or id2label in its {hub.CONFIG}.",
            code="class_names_mismatch",
        )
    multi_label = multi_label or num_classes == 1
    return Pretrained(overrides, weights, num_classes, class_names, multi_label, is_guessed)


def _refuse_unknown(folder: str) -> None:
    with _config(folder) as (library, config):
        typed(library.architecture(config))


def _read_torch(folder: str) -> tuple[torch_weights.State, torch_weights.Described]:
    with _config(folder) as (library, config):
        described = library.describe(config, folder)
    weights = library.weights(torch_weights.read_state(storage.join(folder, hub.WEIGHTS)))
    keys = typed({**described.overrides, **torch_weights.position_grid(weights)})
    return weights, described._replace(overrides=keys)


@contextlib.contextmanager
def _config(folder: str) -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """The reader for the library that saved the model, and its config, whose faults it explains."""
    path = storage.join(folder, hub.CONFIG)
    if not storage.exists(path):
        raise UserError(
            f"{path} is missing. Copy it there from where {hub.WEIGHTS} came from.",
            code="no_weights_config",
        )
    try:
        config = storage.read_json(path)
        yield transformers_weights if hub.is_transformers(config) else timm_weights, config
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not the config of a timm model or of a transformers model, or the "
            f"preprocessor's beside it is damaged ({type(error).__name__}: {error}). Use a model "
            "that one of them saved, such as hf://facebook/dinov2-small.",
            code="bad_weights_config",
        ) from error


def restore(
    model: keras.Model, pretrained: Pretrained, keep_classifier: bool
) -> tuple[list[str], list[str]]:
    """Assigns the weights, and returns the names of the variables loaded and of those left new.

    Only the classifier may be left. Any other difference is an error, and changes nothing.
    """

    def wanted(name: str) -> bool:
        return keep_classifier or not name.startswith(f"{CLASSIFIER}/")

    variables = registry.variables(model)
    ours = {name: tuple(each.shape) for name, each in variables.items() if wanted(name)}
    theirs = {name: each.shape for name, each in pretrained.weights.items() if wanted(name)}
    if misfits := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
        first = misfits[0]
        raise UserError(
            f"The weights of --init_from do not fit the model: {len(misfits)} variable(s) differ. "
            f"{first} is {theirs.get(first, 'absent')} in the weights and "
            f"{ours.get(first, 'absent')} in the model. Remove the model.* overrides that change "
            "the architecture, or give other weights.",
            code="weights_do_not_fit",
        )
    for name in ours:
        variables[name].assign(pretrained.weights[name])
    return list(ours), [name for name in variables if name not in ours]
