"""The weights that a run starts from: pretrained, or random with a fitted whitening layer."""

from __future__ import annotations

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from hparams import Config, architectures, auto, overrides
from hparams.keys import Affects
from hparams.model_config import ModelConfig
from input_pipeline.datasets import train_dataset
from input_pipeline.normalization import normalize
from input_pipeline.source import Source
from input_pipeline.sources import identity
from models import registry
from models.airbench import WHITENING_KERNEL
from models.builder import CLASSIFIER_BIAS
from models.initializers import whitening_kernel
from models.weights import pretrained
from models.weights.pretrained import Pretrained
from tpu_utils import checkpoints
from training import grey_weights
from training.run import history
from training.run.folder import Run, run_at
from training.state import TrainState

_log = logging.getLogger(__name__)
_WHITENING_IMAGES = 1024
_WHITENING_BATCH_SIZE = 16
# Reads no more images than the sample needs, and leaves their colours unchanged.
_WHITENING_INPUT = {
    "data.cache": False,
    "data.shuffle_mb": 1,
    "data.augname": None,
    "data.erase_prob": 0,
    "runtime.transpose_input": False,
}


def state(config: Config, weights: Pretrained | None, source: Source | None = None) -> TrainState:
    """Builds the training state of step 0.

    The trainer saves it as a checkpoint, so every engine and worker starts by restoring it.
    Without `weights`, a model's whitening layer is fitted to the training images of `source`.
    """
    train_state = TrainState(config)
    if weights:
        restore(config, train_state.model, weights)
    elif source and architectures.family(config.model.model_name) == "airbench":
        _fit_whitening_layer(train_state.weights[WHITENING_KERNEL], config, source)
    else:
        return train_state
    # The moving averages were copied from the random weights that have just been replaced.
    for name, average in train_state.averages.items():
        average.assign(train_state.weights[name])
    return train_state


def load(location: str, prefer_ema: bool = True) -> Pretrained:
    """Reads what --init_from names: one of our runs, one of its checkpoints, or others' weights."""
    run_and_checkpoint = run_at(location)
    if run_and_checkpoint is None:
        return pretrained.load(location, prefer_ema)
    run, which = run_and_checkpoint
    return _load_from_run(run, which, prefer_ema)


def _load_from_run(run: Run, which: str | None, prefer_ema: bool) -> Pretrained:
    config = run.read().config
    weights = checkpoints.model_weights(run.checkpoint(which), prefer_ema)
    inherited_keys = [key for key in overrides.KEYS if key.startswith("model.")]
    inherited_keys += overrides.keys_affecting(Affects.EXPORT)
    inherited_keys.append("train.isize")
    settings = {key: overrides.get(config, key) for key in inherited_keys}
    settings["data.preprocessing"] = config.preprocessing
    return Pretrained(
        overrides=settings,
        weights=weights,
        num_classes=config.model.num_classes,
        class_names=config.data.class_names,
    )


def hash_weights(weights: Pretrained) -> str:
    """Returns an id of the weights' values, classes and settings, but not of their location."""
    # Defaults are left out, so that a new key does not change the ids that runs have stored.
    settings = {
        name: value
        for name, value in overrides.convert_types(weights.overrides).items()
        if value != overrides.get(Config(), name) and name != "model.model_name"
    }
    names = sorted(weights.weights)
    header = repr((names, weights.class_names, sorted(settings.items()))).encode()
    arrays = [weights.weights[name].tobytes() for name in names]
    if weights.text_tower:
        arrays += weights.text_tower.content()
    return identity.short_hash([header, *arrays])


def inherited_history(location: str | None) -> history.History:
    """Returns the images that the weights at `location` were trained on.

    Only our own runs record them. For other weights, the history is empty.
    """
    run_and_checkpoint = run_at(location) if location else None
    if run_and_checkpoint is None:
        return history.History()
    run, which = run_and_checkpoint
    step = checkpoints.step_of(run.checkpoint(which))
    return history.read(run.folder).before(step).inherited()


def restore(config: Config, model: keras.Model, weights: Pretrained) -> None:
    """Loads pretrained weights. The classifier keeps its values for the classes in common."""
    num_classes = config.model.num_classes
    weights = with_named_classes(weights, config.data.class_names or ())
    shared = shared_classes(config, weights)
    same_order = {index: index for index in range(num_classes)}
    has_same_classes = weights.num_classes == num_classes and shared == same_order
    keeps_classifier = has_same_classes and config.model.pooling == pooling_of(weights)
    weights = grey_weights.adapted(weights, config, model)
    loaded, reset = pretrained.restore(model, weights, keeps_classifier)

    what_was_reset = ", ".join(reset) or "none"
    if shared and not keeps_classifier:
        variables = registry.variables(model)
        for name in set(reset) & weights.weights.keys():  # A new attention head stays at zero.
            _copy_shared_classes(variables[name], weights, name, shared)
        what_was_reset = (
            f"the classifier for {num_classes - len(shared):,} of the {num_classes:,} classes, "
            f"and kept it for the {len(shared):,} whose names the weights also have"
        )
    _log.info(
        "Loaded %d variables (%s to %s) from %s; reset %s.",
        len(loaded),
        loaded[0],
        loaded[-1],
        config.train.ft_init_ckpt,
        what_was_reset,
    )


def with_named_classes(weights: Pretrained, names: Sequence[str]) -> Pretrained:
    """Weights with a text tower know every class that has a name, and not only a number."""
    return weights.for_classes([name for name in names if not name.isdecimal()])


def pooling_of(weights: Pretrained) -> str:
    return weights.overrides.get("model.pooling", ModelConfig.pooling)


def shared_classes(config: Config, weights: Pretrained) -> dict[int, int]:
    """Maps the index of each class that the pretrained classifier also has to its index there.

    Pretrained classes without names count as the data's classes if there are equally many. A
    classifier that read other features, because its pooling differs, has no class in common.
    """
    pooling = config.model.pooling
    if pooling_of(weights) not in (pooling, auto.without_attention(pooling)):
        return {}
    weights = with_named_classes(weights, config.data.class_names or ())
    if weights.class_names is not None:
        return match_class_names(config.data.class_names or (), weights.class_names)
    if weights.num_classes == config.model.num_classes:
        return {index: index for index in range(config.model.num_classes)}
    return {}


def match_class_names(names: Sequence[str], pretrained_names: Sequence[str]) -> dict[int, int]:
    """Maps indexes of `names` to indexes of `pretrained_names`.

    It tries an exact match, then one that ignores case and separators, then one of the
    comma-separated synonyms of a pretrained class. A name that matches several classes is left out.
    """
    if tuple(names) == tuple(pretrained_names):  # Even if a name repeats, as ImageNet's "crane".
        return {index: index for index in range(len(names))}

    by_exact_name = collections.defaultdict(set)
    by_normalized_name = collections.defaultdict(set)
    by_synonym = collections.defaultdict(set)
    for index, name in enumerate(pretrained_names):
        by_exact_name[name].add(index)
        by_normalized_name[_normalize_name(name)].add(index)
        for synonym in name.split(","):
            by_synonym[_normalize_name(synonym)].add(index)

    matches = {}
    for index, name in enumerate(names):
        candidates = by_exact_name[name]
        if not candidates:
            candidates = by_normalized_name[_normalize_name(name)]
        if not candidates:
            candidates = by_synonym[_normalize_name(name)]
        if len(candidates) == 1:
            matches[index] = min(candidates)
    return matches


def _normalize_name(name: str) -> str:
    lower_case = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]+", " ", lower_case).strip()


def _copy_shared_classes(
    variable: tf.Variable, weights: Pretrained, name: str, shared: dict[int, int]
) -> None:
    """Copies the pretrained values of the shared classes into a new classifier's kernel or bias."""
    pretrained_values = weights.weights[name][..., list(shared.values())]
    values = variable.numpy().copy()
    if name == CLASSIFIER_BIAS:
        # Trained biases may all be far below 0, and a new class would then always win.
        values[:] = pretrained_values.mean()
    values[..., list(shared)] = pretrained_values
    variable.assign(values)


def _fit_whitening_layer(kernel: tf.Variable, config: Config, source: Source) -> None:
    """Sets the kernel of a frozen first convolution so that it whitens the training patches."""
    assert source.train is not None
    config = overrides.apply(config, _WHITENING_INPUT, {"data.preprocessing": config.preprocessing})
    num_images = min(_WHITENING_IMAGES, source.train.num_examples)
    num_batches = math.ceil(num_images / _WHITENING_BATCH_SIZE)
    dataset = train_dataset(config, source, batch_size=_WHITENING_BATCH_SIZE)
    patch_size = kernel.shape[0]

    second_moments = []
    for features, _ in dataset.take(num_batches):
        images = normalize(tf.cast(features["image"], tf.float32), config.model.normalization)
        patches = tf.image.extract_patches(
            images,
            sizes=[1, patch_size, patch_size, 1],
            strides=[1, 1, 1, 1],
            rates=[1, 1, 1, 1],
            padding="VALID",
        )
        vectors = patches.numpy().reshape(-1, patches.shape[-1]).astype(np.float64)
        second_moments.append(vectors.T @ vectors / len(vectors))
    kernel.assign(whitening_kernel(np.mean(second_moments, axis=0), kernel.shape))
