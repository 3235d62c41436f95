"""The .keras format. Its input is float32 pixels from 0 to 255.

The file must load without tputrain, so everything in it is built from Keras's own layers.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from hparams.errors import UserError
from input_pipeline.normalization import normalize
from input_pipeline.receiver import IMAGES
from models import cloning, registry
from tputrain.serving.serving_model import (
    BOOLEAN_OUTPUTS,
    Centroids,
    Outputs,
    ServingModel,
    is_backbone,
)
from training import batch_of_one, losses
from training.signatures import EMBED

KerasTensor = Any  # Keras 2 and Keras 3 share no public type for a symbolic tensor.

_NORMALIZATION_LAYER = "normalization"
_STEP_SLOPE = 2.0**40  # A power of two, so that multiplying by it causes no rounding.


class Model:
    def __init__(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.keras")
            path.write_bytes(content)
            self._model = keras.models.load_model(path)

    def predict(self, images: np.ndarray) -> Outputs:
        tensors = tf.nest.flatten(
            batch_of_one.call_with_two_or_more(self._model, images.astype(np.float32))
        )
        outputs = {}
        for name, tensor in zip(self._model.output_names, tensors, strict=True):
            outputs[name] = np.asarray(tensor, bool if name in BOOLEAN_OUTPUTS else np.float32)
        return outputs

    def embed(self, images: np.ndarray) -> np.ndarray:
        normalization = self._model.get_layer(_NORMALIZATION_LAYER)
        pixels = batch_of_one.call_with_two_or_more(normalization, images.astype(np.float32))
        _, embeddings = batch_of_one.call_with_two_or_more(self._network_with_embeddings, pixels)
        return np.asarray(embeddings)

    @functools.cached_property
    def _network_with_embeddings(self) -> keras.Model:
        network = self._model.layers[2]  # It follows the input and the normalisation.
        return network if len(network.outputs) > 1 else registry.with_embeddings(network)


def convert(served: ServingModel, description: Mapping[str, Any]) -> bytes:
    images = keras.Input(tuple(served.config.eval_shape), name=IMAGES)
    outputs = _outputs(served, _normalize(images, served.config.model.normalization))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.keras")
        _functional_model(images, outputs).save(path)
        try:
            keras.models.load_model(path)
        except (TypeError, ValueError) as error:
            raise UserError(
                "This model has a Lambda or a custom layer, so Keras cannot load it without its "
                "Python code. Use only Keras's own layers, or --export_format=saved_model.",
                code="custom_layer",
            ) from error
        return path.read_bytes()


def _normalize(images: KerasTensor, mode: str) -> KerasTensor:
    """Normalises pixels with a 1x1 convolution, which every converter supports.

    Every mode is an affine map of a pixel, so black and each channel at 255 determine it.
    """
    channels = images.shape[-1]
    black_and_brightest = np.vstack([np.zeros(channels), 255 * np.eye(channels)])
    normalized = normalize(tf.constant(black_and_brightest, tf.float32), mode).numpy()
    bias = normalized[0]
    kernel = (normalized[1:] - bias) / 255
    convolution = layers.Conv2D(channels, 1, name=_NORMALIZATION_LAYER)
    pixels = convolution(images)
    convolution.set_weights([kernel[None, None], bias])
    return pixels


def _outputs(served: ServingModel, pixels: KerasTensor) -> list[KerasTensor]:
    """Runs the network on normalised pixels, and does `Postprocessing.outputs` in Keras layers."""
    with_embeddings = served.with_embeddings
    if is_backbone(served.config):
        backbone = keras.Model(
            with_embeddings.inputs[0], with_embeddings.outputs[1], name=with_embeddings.name
        )
        return [layers.Activation("linear", name=EMBED)(_network(served, backbone)(pixels))]

    postprocessing = served.postprocessing
    # With TTA the embeddings must be an output too, since `Model.embed` could not add them later.
    if postprocessing.centroids is not None or served.config.eval.tta:
        logits, embeddings = _network(served, with_embeddings)(pixels)
    else:
        logits = _network(served, served.model)(pixels)
    if postprocessing.temperature:
        logits = layers.Rescaling(1 / postprocessing.temperature)(logits)
    activation = "sigmoid" if losses.uses_sigmoid(served.config) else "softmax"
    probabilities = layers.Activation(activation, name="probabilities")(logits)

    decisions = []
    distances = []
    if postprocessing.thresholds is not None:
        decisions.append(_at_least(probabilities, postprocessing.thresholds, "labels"))
    if postprocessing.centroids is not None:
        distance = _distance(embeddings, postprocessing.centroids)
        decisions.append(_greater_than(distance, postprocessing.max_distance, "unknown"))
        distances.append(distance)
    if postprocessing.flag_rule is not None:
        class_mask, threshold = postprocessing.flag_rule
        scores = layers.Reshape(())(_matmul(probabilities, class_mask[:, None]))
        decisions.append(_at_least(scores, threshold, "flagged"))
    return [probabilities, *decisions, *distances]


def _network(served: ServingModel, model: keras.Model) -> keras.Model:
    """Rebuilds `model` from Keras's own layers, with test-time augmentation if that is on."""
    network = cloning.with_builtin_layers(model)
    if not served.config.eval.tta:
        return network
    pixels = keras.Input(tuple(served.config.eval_shape))
    flipped = _flip_left_right(pixels)
    plain_outputs = tf.nest.flatten(network(pixels))
    flipped_outputs = tf.nest.flatten(network(flipped))
    means = []
    for pair in zip(plain_outputs, flipped_outputs, strict=True):
        means.append(layers.Average()(list(pair)))
    return _functional_model(pixels, means)


def _flip_left_right(pixels: KerasTensor) -> KerasTensor:
    # Keras has no layer that flips at inference, but a matrix product can reverse the last axis.
    swap_width_and_channels = (1, 3, 2)
    width_last = layers.Permute(swap_width_and_channels)(pixels)
    flipped = _matmul(width_last, np.eye(pixels.shape[2])[::-1])
    return layers.Permute(swap_width_and_channels)(flipped)


def _distance(embeddings: KerasTensor, centroids: Centroids) -> KerasTensor:
    """Does `Centroids.distance` in Keras layers."""
    removed = _matmul(_matmul(embeddings, centroids.whitening.T), centroids.whitening)
    whitened = layers.Subtract()([embeddings, removed])
    cosines = _matmul(layers.UnitNormalization()(whitened), centroids.directions.T)
    # Pooling is the only way to take a maximum with a built-in layer.
    highest = layers.GlobalMaxPooling1D()(layers.Reshape((-1, 1))(cosines))
    return layers.Rescaling(-1.0, 1.0, name="distance")(layers.Reshape(())(highest))


def _matmul(values: KerasTensor, matrix: np.ndarray) -> KerasTensor:
    dense = layers.Dense(matrix.shape[1], use_bias=False)
    product = dense(values)
    dense.set_weights([matrix])
    return product


def _greater_than(values: KerasTensor, limit: Any, name: str) -> KerasTensor:
    """Gives 1 where a value is over the limit and 0 elsewhere, as a very steep clipped ReLU."""
    offset = (-_STEP_SLOPE * np.float32(limit)).tolist()
    return layers.ReLU(max_value=1.0, name=name)(layers.Rescaling(_STEP_SLOPE, offset)(values))


def _at_least(values: KerasTensor, limit: Any, name: str) -> KerasTensor:
    just_below = np.nextafter(np.float32(limit), np.float32(-1))
    return _greater_than(values, just_below, name)


def _functional_model(inputs: KerasTensor, outputs: list[KerasTensor]) -> keras.Model:
    """Builds a model that returns a single output as it is, and not in a list."""
    return keras.Model(inputs, outputs if len(outputs) > 1 else outputs[0])
