"""A model's last spatial feature map, and the gradient of a class's logit there, for Grad-CAM."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hparams.errors import UserError
from models import naming
from models.cloning import is_functional, replace_layers
from models.transformer_layers import SelfAttention, Tokens


def with_gradients(
    model: keras.Model,
) -> Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]:
    """Returns a function from (normalised images, a class for each) to (feature maps, gradients).

    The gradients are those of each image's class logit with respect to its feature map. Both
    results are float32 [batch, height, width, channels].

    A transformer's feature map is the patch tokens that enter its last attention layer, since
    later patch tokens do not affect the class token.
    """
    consumers = _feature_map_consumers(model)
    target = consumers[-1]
    recorded_inputs: list[tf.Tensor] = []

    def hook_target(layer: keras.layers.Layer) -> keras.layers.Layer:
        return _InputHook(layer, recorded_inputs.append) if layer is target else layer

    hooked_model = replace_layers(model, hook_target)

    def as_grid(x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.float32)
        if not isinstance(target, SelfAttention):
            return tf.transpose(x, _channels_last_order(target))
        tokens = next(layer for layer in consumers if isinstance(layer, Tokens))
        height, width, channels = tokens.example_shape
        patch_tokens = x[:, -height * width :]  # They follow the class token and the registers.
        return tf.reshape(patch_tokens, [-1, height, width, channels])

    def maps_and_gradients(images: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.convert_to_tensor(images, tf.float32)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(images)
            logits = hooked_model(images, training=False)
            class_logits = tf.gather(logits, classes, batch_dims=1)
        maps = recorded_inputs[-1]
        recorded_inputs.clear()
        gradients = tape.gradient(class_logits, maps, unconnected_gradients="zero")
        return as_grid(maps), as_grid(gradients)

    return maps_and_gradients


class _InputHook(keras.layers.Layer):
    """Wraps a layer, and passes its input to `hook`, like a forward pre-hook in PyTorch.

    Keras has no other way to reach a tensor inside a nested model.
    """

    def __init__(self, layer: keras.layers.Layer, hook: Callable[[tf.Tensor], None]) -> None:
        super().__init__(name=layer.name, autocast=False)
        self.layer = layer
        self.hook = hook

    @tf.autograph.experimental.do_not_convert
    def call(
        self, x: tf.Tensor, value: tf.Tensor | None = None, training: bool | None = None
    ) -> tf.Tensor:
        if value is None:
            self.hook(x)
            return self.layer(x)
        self.hook(value)  # Attention takes two inputs, and `value` has the tokens it attends to.
        return self.layer(x, value)


def _feature_map_consumers(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns the replaceable layers whose input is a spatial feature map, in order."""
    all_layers = naming.all_layers(model)
    replaceable = set()
    for container in [model, *all_layers]:
        if is_functional(container):
            replaceable |= {id(layer) for layer in container.layers if not is_functional(layer)}
    consumers = [
        layer for layer in all_layers if id(layer) in replaceable and _takes_feature_map(layer)
    ]
    if not consumers:
        raise UserError(
            "Grad-CAM needs a spatial feature map, and this model has none. Add a convolution.",
            code="no_feature_map",
        )
    return consumers


def _takes_feature_map(layer: Any) -> bool:
    """Whether the layer's input is patch tokens, or a feature map larger than 1x1."""
    if isinstance(layer, SelfAttention | Tokens):
        return True
    if isinstance(layer, keras.layers.InputLayer) or not hasattr(layer.input, "shape"):
        return False  # It has no input, or several.
    shape = tuple(layer.input.shape)
    if len(shape) != 4:
        return False
    _, height_axis, width_axis, _ = _channels_last_order(layer)
    return (shape[height_axis], shape[width_axis]) != (1, 1)


def _channels_last_order(layer: keras.layers.Layer) -> tuple[int, int, int, int]:
    """The permutation that puts the layer's input in [batch, height, width, channels] order."""
    if getattr(layer, "data_format", None) == "channels_first":
        return (0, 2, 3, 1)
    return (0, 1, 2, 3)
