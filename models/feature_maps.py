"""A model's last spatial feature map, and a class's gradient there: what Grad-CAM needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hparams.errors import UserError
from models import naming
from models.cloning import is_graph, replace_layers
from models.transformer_layers import SelfAttention, Tokens


def with_gradients(
    model: keras.Model,
) -> Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    """From normalised images and a class for each, to the maps and the gradients of those classes'
    logits. Both are float32 [batch, height, width, channels].

    A transformer's map is the patches that its last attention reads, since those after it have no
    part in the class token.
    """
    reader, as_grid = _reader(model)
    seen: list[tf.Tensor] = []
    tapped = replace_layers(model, lambda x: _Tap(x, seen.append) if x is reader else x)

    def maps_and_gradients(images: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.convert_to_tensor(images, tf.float32)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            logits = tf.gather(tapped(images, training=False), classes, batch_dims=1)
        maps = seen[-1]
        seen.clear()
        gradients = tape.gradient(logits, maps, unconnected_gradients="zero")
        return as_grid(tf.cast(maps, tf.float32)), as_grid(tf.cast(gradients, tf.float32))

    return maps_and_gradients


class _Tap(keras.layers.Layer):
    """Hands on what `layer` reads. A nested model's tensors cannot be reached from outside it."""

    def __init__(self, layer: keras.layers.Layer, receive: Callable[[tf.Tensor], None]) -> None:
        super().__init__(name=layer.name, autocast=False)
        self.layer, self.receive = layer, receive

    @tf.autograph.experimental.do_not_convert
    def call(
        self, x: tf.Tensor, value: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        self.receive(x)
        return self.layer(x) if value is None else self.layer(x, value)  # Attention takes two.


def _reader(model: keras.Model) -> tuple[keras.layers.Layer, Callable[[tf.Tensor], tf.Tensor]]:
    """The last layer to read a map of several places, and how to put its channels last."""
    every = naming.all_layers(model)
    graphs = [model, *filter(is_graph, every)]
    in_graphs = {id(layer) for graph in graphs for layer in graph.layers if not is_graph(layer)}
    readers = [layer for layer in every if id(layer) in in_graphs and _reads_a_map(layer)]
    if not readers:
        raise UserError(
            "No layer of this model reads a feature map. Give it a convolution.",
            code="no_feature_map",
        )
    if isinstance(readers[-1], SelfAttention):
        grid = next(layer for layer in readers if isinstance(layer, Tokens)).item_shape
        return readers[-1], lambda x: tf.reshape(x[:, -grid[0] * grid[1] :], [-1, *grid])
    return readers[-1], lambda x: tf.transpose(x, _channels_last(readers[-1]))


def _reads_a_map(layer: Any) -> bool:
    if isinstance(layer, SelfAttention | Tokens):
        return True
    if isinstance(layer, keras.layers.InputLayer) or not hasattr(layer.input, "shape"):
        return False  # It has no input, or several.
    shape = tuple(layer.input.shape)
    return len(shape) == 4 and any(shape[axis] != 1 for axis in _channels_last(layer)[1:3])


def _channels_last(layer: keras.layers.Layer) -> tuple[int, ...]:
    return (0, 2, 3, 1) if getattr(layer, "data_format", None) == "channels_first" else (0, 1, 2, 3)
