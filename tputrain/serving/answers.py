"""What an export answers, in any format: probabilities and what was fitted, or embeddings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hparams import Config
from input_pipeline.receiver import IMAGES
from models import naming, registry
from models.parts import CLASSIFIER
from training import losses
from training.evaluation import metrics
from training.outputs import EMBED

Outputs = dict[str, np.ndarray]


def is_backbone(config: Config) -> bool:
    """Exporting names every class of a classifier, if only by its number."""
    return not config.data.class_names


class Centroids(NamedTuple):
    """Where the classes lie among the embeddings."""

    directions: np.ndarray  # [centroids, size], of unit length, after damping.
    damping: np.ndarray  # [few, size]: how the images of one class differ most, which says little.

    def distance(self, embeddings: tf.Tensor) -> tf.Tensor:
        """The cosine distance to the nearest."""
        units = tf.math.l2_normalize(damped(embeddings, self.damping), -1)
        return 1 - tf.reduce_max(tf.matmul(units, self.directions.T), -1)


def damped(embeddings: tf.Tensor, damping: np.ndarray) -> tf.Tensor:
    return embeddings - tf.matmul(tf.matmul(embeddings, damping.T), damping)


@dataclass(frozen=True, eq=False)
class Head:
    """What was fitted after training, and follows the classifier."""

    temperature: float | None = None
    thresholds: np.ndarray | None = None  # Of the probabilities, [classes].
    centroids: Centroids | None = None
    max_distance: float | None = None

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in vars(self).values())

    def outputs(
        self, config: Config, logits: tf.Tensor, embeddings: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        with tf.name_scope(f"{CLASSIFIER}_head"):  # `stays_float` goes by this name.
            if self.temperature:
                logits = logits / self.temperature
            found = {"probabilities": losses.probabilities(config, logits)}
            distance = {"distance": self.centroids.distance(embeddings)} if self.centroids else {}
            return found | self.verdicts(found | distance) | distance

    def verdicts(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs that are true or false, from the others: tensors or arrays."""
        verdicts = {}
        if self.thresholds is not None:
            verdicts["labels"] = found["probabilities"] >= self.thresholds
        if self.max_distance is not None:
            verdicts["unknown"] = found["distance"] > np.float32(self.max_distance)
        return verdicts


def stays_float(op_name: str) -> bool:
    """In 8 bits, logits would tie, and probabilities and distances would move in coarse steps."""
    return CLASSIFIER in op_name


@dataclass(frozen=True)
class ServingModel:
    config: Config
    model: keras.Model  # To logits. A backbone is built with a classifier too, which goes unused.
    head: Head = field(default_factory=Head)

    @functools.cached_property
    def with_embeddings(self) -> keras.Model:
        return registry.with_embeddings(self.model)

    @property
    def has_layer_norm(self) -> bool:
        """Unlike batch norm it does not fold into weights, and does not survive 8 bits."""
        kinds = keras.layers.LayerNormalization, keras.layers.GroupNormalization
        return any(isinstance(layer, kinds) for layer in naming.all_layers(self.model))

    def outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """From uint8 images at the evaluation size. The embeddings come last."""
        config = self.config
        logits, embeddings = metrics.forward(config, self.with_embeddings, images)
        found = {} if is_backbone(config) else self.head.outputs(config, logits, embeddings)
        return {**found, EMBED: embeddings}

    @property
    def _images(self) -> tf.TensorSpec:
        size = self.config.eval.isize
        return tf.TensorSpec([None, size, size, 3], tf.uint8, IMAGES)

    @functools.cached_property
    def traced(self) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        """From uint8 images to logits and embeddings."""
        config, both = self.config, self.with_embeddings
        return tf.function(
            lambda x: metrics.forward(config, both, x), [self._images], autograph=False
        )

    @functools.cached_property
    def frozen(self) -> tuple[tf.types.experimental.ConcreteFunction, list[str]]:
        """`outputs` as a graph that holds its weights, and the names of its outputs, in order.
        The converters cannot find Keras 3's variables."""
        from tensorflow.python.framework.convert_to_constants import (
            convert_variables_to_constants_v2,
        )

        names: list[str] = []

        def answer(images: tf.Tensor) -> list[tf.Tensor]:
            found = self.outputs(images)
            names[:] = found
            return list(found.values())

        traced = tf.function(answer, autograph=False).get_concrete_function(self._images)
        return convert_variables_to_constants_v2(traced), names
