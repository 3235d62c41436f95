"""Copies of a model with some of its layers replaced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from models.initializers import CustomInitializer
from models.layers import BatchNorm, Dropout
from models.transformer_layers import ConvertibleLayer


def is_functional(layer: Any) -> bool:
    """Whether this is a functional or a built Sequential model, whose layers can be replaced."""
    return isinstance(layer, keras.Model) and bool(getattr(layer, "inputs", None))


def replace_layers(
    model: keras.Model, replace: Callable[[layers.Layer], layers.Layer]
) -> keras.Model:
    """Returns a clone of the model with `replace(layer)` for each layer, in nested models too.

    A layer that `replace` returns unchanged is shared with the original, and so are its weights.
    """

    def visit(layer: layers.Layer) -> layers.Layer:
        if is_functional(layer):
            return replace_layers(layer, replace)
        return replace(layer)

    return keras.models.clone_model(model, clone_function=visit)


def with_builtin_layers(model: keras.Model) -> keras.Model:
    """Returns a copy of a float32 model that has built-in Keras layers in place of tputrain's.

    Its saved file loads without this project.
    """
    # A new layer has no weights to set until the clone has been built.
    weights_to_copy = []

    def to_builtin(layer: layers.Layer) -> layers.Layer:
        if isinstance(layer, ConvertibleLayer):
            return layer.to_builtin()
        if isinstance(layer, Dropout):
            return layers.Dropout(layer.rate, layer.noise_shape, name=layer.name)
        if isinstance(layer, BatchNorm):
            replacement = _builtin_batch_norm(layer)
        elif isinstance(getattr(layer, "kernel_initializer", None), CustomInitializer):
            replacement = layer.from_config({**layer.get_config(), "kernel_initializer": "zeros"})
        else:
            return layer
        weights_to_copy.append((layer, replacement))
        return replacement

    clone = replace_layers(model, to_builtin)
    for layer, replacement in weights_to_copy:
        replacement.set_weights(layer.get_weights())
    return clone


def _builtin_batch_norm(layer: BatchNorm) -> layers.BatchNormalization:
    return layers.BatchNormalization(
        axis=layer.axis,
        momentum=layer.momentum,
        epsilon=layer.epsilon,
        center=layer.center,
        scale=layer.scale,
        trainable=layer.trainable,
        name=layer.name,
    )
