"""Builds the network and the post-processing that every export format computes."""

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
from models.builder import CLASSIFIER
from training import losses
from training.evaluation import metrics
from training.signatures import EMBED

Outputs = dict[str, np.ndarray]  # A batch's outputs, by name.
BOOLEAN_OUTPUTS = ("labels", "unknown", "flagged")  # Keras and TFLite files give ones and zeros.


def is_backbone(config: Config) -> bool:
    """Whether the export has no classifier, and gives only embeddings.

    An exported classifier always has class names, even if they are only numbers.
    """
    return not config.data.class_names


class Centroids(NamedTuple):
    """The mean embedding of each class, for detecting out-of-distribution images."""

    directions: np.ndarray  # [centroids, embedding size]: whitened, and of unit length.
    whitening: np.ndarray  # [components, embedding size]: see `whiten`.

    def distance(self, embeddings: tf.Tensor) -> tf.Tensor:
        """Returns each embedding's cosine distance to the nearest centroid."""
        normalized = tf.math.l2_normalize(whiten(embeddings, self.whitening), -1)
        return 1 - tf.reduce_max(tf.matmul(normalized, self.directions.T), -1)


def whiten(embeddings: tf.Tensor, whitening: np.ndarray) -> tf.Tensor:
    """Shrinks embeddings along the directions in which the images of one class vary most.

    Each row of `whitening` is such a direction. Its squared length is the share that is removed.
    """
    return embeddings - tf.matmul(tf.matmul(embeddings, whitening.T), whitening)


class FlagRule(NamedTuple):
    """An image is flagged if some classes' probabilities add up to the threshold, or more."""

    class_mask: np.ndarray  # float32 [classes]: 1 for each of those classes, and 0 for the others.
    threshold: float


def flag_scores(probabilities: tf.Tensor, class_mask: np.ndarray) -> tf.Tensor:
    """Returns what a `FlagRule` compares with its threshold."""
    return tf.reduce_sum(probabilities * class_mask, -1)


@dataclass(frozen=True, eq=False)
class Postprocessing:
    """Turns logits and embeddings into outputs, with the settings that were fitted at export."""

    temperature: float | None = None
    thresholds: np.ndarray | None = None  # The probability at which each class counts as a label.
    centroids: Centroids | None = None
    max_distance: float | None = None  # An image further from every centroid is "unknown".
    flag_rule: FlagRule | None = None

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in vars(self).values())

    def outputs(
        self, config: Config, logits: tf.Tensor, embeddings: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Returns `probabilities`, then any `decisions`, then `distance` if there are centroids."""
        with tf.name_scope(f"{CLASSIFIER}_head"):  # `stays_float` recognises these ops by name.
            if self.temperature:
                logits = logits / self.temperature
            probabilities = {"probabilities": losses.probabilities(config, logits)}
            distance = {}
            if self.centroids is not None:
                distance["distance"] = self.centroids.distance(embeddings)
            # The order matters, since TFLite and Keras clients take outputs by position.
            return probabilities | self.decisions(probabilities | distance) | distance

    def decisions(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Computes the boolean outputs from the float ones, which may be tensors or arrays."""
        decisions = {}
        if self.thresholds is not None:
            decisions["labels"] = outputs["probabilities"] >= self.thresholds
        if self.max_distance is not None:
            decisions["unknown"] = outputs["distance"] > np.float32(self.max_distance)
        if self.flag_rule is not None:
            scores = flag_scores(outputs["probabilities"], self.flag_rule.class_mask)
            decisions["flagged"] = scores >= np.float32(self.flag_rule.threshold)
        return decisions


def stays_float(op_name: str) -> bool:
    """Whether int8 quantisation must skip an op: those of the classifier and what follows it.

    In 8 bits, logits would tie, and probabilities and distances would move in coarse steps.
    """
    return CLASSIFIER in op_name


class FrozenGraph(NamedTuple):
    function: tf.types.experimental.ConcreteFunction
    output_names: list[str]


@dataclass(frozen=True)
class ServingModel:
    """A model with its weights and post-processing, ready to be converted to any format."""

    config: Config
    model: keras.Model  # It gives logits. A backbone also has a classifier, which is not used.
    postprocessing: Postprocessing = field(default_factory=Postprocessing)

    @functools.cached_property
    def with_embeddings(self) -> keras.Model:
        """The same model, giving logits and embeddings."""
        return registry.with_embeddings(self.model)

    @property
    def has_layer_norm(self) -> bool:
        """Whether the model has layer or group normalisation.

        Unlike batch norm, these cannot be folded into the weights, and lose too much in int8.
        """
        kinds = (keras.layers.LayerNormalization, keras.layers.GroupNormalization)
        return any(isinstance(layer, kinds) for layer in naming.all_layers(self.model))

    def outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns every output for preprocessed uint8 images. The embeddings come last."""
        logits, embeddings = metrics.forward(self.config, self.with_embeddings, images)
        if is_backbone(self.config):
            return {EMBED: embeddings}
        return {**self.postprocessing.outputs(self.config, logits, embeddings), EMBED: embeddings}

    @functools.cached_property
    def forward(self) -> Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
        """A traced function from preprocessed uint8 images to logits and embeddings."""
        model = self.with_embeddings
        return tf.function(
            lambda images: metrics.forward(self.config, model, images),
            [self._input_spec],
            autograph=False,
        )

    @functools.cached_property
    def frozen_graph(self) -> FrozenGraph:
        """`outputs` with the weights as constants, since converters miss Keras 3's variables."""
        return self._freeze(lambda output: output)

    @functools.cached_property
    def frozen_float_graph(self) -> FrozenGraph:
        """`frozen_graph` with every output as float32 [batch, n], which MediaPipe requires."""

        def as_float_rows(output: tf.Tensor) -> tf.Tensor:
            floats = tf.cast(output, tf.float32)
            return floats if floats.shape.rank == 2 else tf.expand_dims(floats, 1)

        return self._freeze(as_float_rows)

    def _freeze(self, convert_output: Callable[[tf.Tensor], tf.Tensor]) -> FrozenGraph:
        from tensorflow.python.framework.convert_to_constants import (
            convert_variables_to_constants_v2,
        )

        output_names: list[str] = []

        def answer(images: tf.Tensor) -> list[tf.Tensor]:
            outputs = self.outputs(images)
            output_names[:] = outputs.keys()  # Freezing keeps the outputs' order, not their names.
            return [convert_output(output) for output in outputs.values()]

        traced = tf.function(answer, autograph=False).get_concrete_function(self._input_spec)
        return FrozenGraph(convert_variables_to_constants_v2(traced), output_names)

    @property
    def _input_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, *self.config.eval_shape], tf.uint8, IMAGES)
