"""A .keras file: float32 pixels from 0 to 255 to the outputs, in Keras's own layers."""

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
from tputrain.serving import answers
from tputrain.serving.answers import Outputs, ServingModel
from training import lone_images, losses
from training.outputs import EMBED

_NORMALIZER = "normalization"
_STEEP = 2.0**40  # A power of two, so that scaling by it rounds nothing.


class Model:
    has_embeddings = True

    def __init__(self, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, "model.keras")).write_bytes(content)
            self._model = keras.models.load_model(path)

    def answer(self, images: np.ndarray) -> Outputs:
        found = tf.nest.flatten(lone_images.paired(self._model, images.astype(np.float32)))
        return {
            name: np.asarray(value, bool if name in ("labels", "unknown") else np.float32)
            for name, value in zip(self._model.output_names, found, strict=True)
        }

    def embed(self, images: np.ndarray) -> np.ndarray:
        pixels = lone_images.paired(self._model.get_layer(_NORMALIZER), images.astype(np.float32))
        return np.asarray(lone_images.paired(self._embedder, pixels)[1])

    @functools.cached_property
    def _embedder(self) -> keras.Model:
        inner = self._model.layers[2]
        return inner if len(inner.outputs) > 1 else registry.with_embeddings(inner)


def convert(served: ServingModel, description: Mapping[str, Any]) -> bytes:
    config = served.config
    images = keras.Input((config.eval.isize, config.eval.isize, 3), name=IMAGES)
    # Every mode is an affine map of a pixel, and every converter knows a 1x1 convolution.
    pixels = (normalizer := layers.Conv2D(3, 1, name=_NORMALIZER))(images)
    black, *primaries = normalize(255 * tf.one_hot([-1, 0, 1, 2], 3), config.model.normalization)
    normalizer.set_weights([((np.stack(primaries) - black.numpy()) / 255)[None, None], black])
    found = _outputs(served, pixels)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.keras")
        keras.Model(images, found if len(found) > 1 else found[0]).save(path)
        try:
            keras.models.load_model(path)
        except (TypeError, ValueError) as error:
            raise UserError(
                "Keras cannot load this model without its Python code, which a Lambda or a layer "
                "of your own needs. Use Keras's own layers, or --export_format=saved_model.",
                code="custom_layer",
            ) from error
        return path.read_bytes()


def _outputs(served: ServingModel, pixels: Any) -> list[Any]:
    """`Head.outputs`, with ones and zeros for truth values."""
    head, both = served.head, served.with_embeddings
    if answers.is_backbone(served.config):
        backbone = keras.Model(both.inputs[0], both.outputs[1], name=both.name)
        return [layers.Activation("linear", name=EMBED)(_network(served, backbone)(pixels))]
    model = both if head.centroids is not None or served.config.eval.tta else served.model
    logits, *embeddings = tf.nest.flatten(_network(served, model)(pixels))
    if head.temperature:
        logits = layers.Rescaling(1 / head.temperature)(logits)
    activation = "sigmoid" if losses.uses_sigmoid(served.config) else "softmax"
    found = [layers.Activation(activation, name="probabilities")(logits)]
    if head.thresholds is not None:
        found.append(_above(found[0], np.nextafter(head.thresholds, np.float32(-1)), "labels"))
    if head.centroids is not None:
        directions, damping = head.centroids
        damped = layers.Subtract()(
            [embeddings[0], _times(_times(embeddings[0], damping.T), damping)]
        )
        each = layers.Reshape((-1, 1))(_times(layers.UnitNormalization()(damped), directions.T))
        nearest = layers.Reshape(())(layers.GlobalMaxPooling1D()(each))
        distance = layers.Rescaling(-1.0, 1.0, name="distance")(nearest)
        found += [_above(distance, head.max_distance, "unknown"), distance]
    return found


def _network(served: ServingModel, model: keras.Model) -> keras.Model:
    """`metrics.forward`, from normalised pixels on."""
    stock, size = cloning.with_stock_layers(model), served.config.eval.isize
    if not served.config.eval.tta:
        return stock
    # Keras has no layer that mirrors at inference, but a matrix can reverse the last axis.
    pixels, swap = keras.Input((size, size, 3)), (1, 3, 2)
    mirrored = layers.Permute(swap)(_times(layers.Permute(swap)(pixels), np.eye(size)[::-1]))
    pairs = zip(*(tf.nest.flatten(stock(each)) for each in (pixels, mirrored)), strict=True)
    means = [layers.Average()(list(pair)) for pair in pairs]
    return keras.Model(pixels, means if len(means) > 1 else means[0])


def _times(values: Any, matrix: np.ndarray) -> Any:
    product = (layer := layers.Dense(matrix.shape[1], use_bias=False))(values)
    layer.set_weights([matrix])
    return product


def _above(values: Any, limit: Any, name: str) -> Any:
    steep = layers.Rescaling(_STEEP, (-_STEEP * np.float32(limit)).tolist())(values)
    return layers.ReLU(max_value=1.0, name=name)(steep)
