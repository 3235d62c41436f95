"""Published weights: reading them, and putting them into a model."""

from __future__ import annotations

from dataclasses import dataclass

import keras
import numpy as np

from hparams.errors import UserError
from hparams.overrides import Overrides
from models import registry, timm_weights, upstream_weights
from models.parts import CLASSIFIER
from tpu_utils import hub, storage
from tpu_utils.hub import fetch


@dataclass(frozen=True)
class Pretrained:
    overrides: Overrides  # The architecture and the preprocessing that the weights need.
    weights: dict[str, np.ndarray]  # Under the names of `registry.variables`.
    num_classes: int  # 0 if there is no classifier.
    class_names: tuple[str, ...] | None = None


def load(location: str, prefer_ema: bool = True) -> Pretrained:
    """Reads a timm model, as a folder or as `hf://...`, or upstream's EfficientNet checkpoint."""
    path = storage.absolute(fetch(location, timm_weights.read_config))
    if path.endswith(f"/{hub.WEIGHTS}"):
        path = path.removesuffix(f"/{hub.WEIGHTS}")
    class_names = None
    if storage.exists(storage.join(path, hub.WEIGHTS)):
        overrides, weights, class_names = timm_weights.read(path)
    elif prefix := upstream_weights.find(path):
        overrides, weights = upstream_weights.read(prefix, prefer_ema)
    else:
        raise UserError(
            f"Found no weights at {location}. Give --init_from a run's model_dir, an EfficientNet "
            f"checkpoint, a folder with timm's {' and '.join(hub.FILES)}, or hf://timm/NAME."
        )
    num_classes = len(weights.get(f"{CLASSIFIER}/bias", ()))
    if class_names and len(class_names) != num_classes:
        raise UserError(
            f"{location} names {len(class_names)} classes, but its classifier has {num_classes}. "
            f"Mend label_names in its {hub.CONFIG}."
        )
    return Pretrained(overrides, weights, num_classes, class_names)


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
            "the architecture, or give other weights."
        )
    for name in ours:
        variables[name].assign(pretrained.weights[name])
    return list(ours), [name for name in variables if name not in ours]
