"""Copies of a model with some of its layers replaced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from models.initializers import OwnInitializer
from models.layers import BatchNorm, Dropout
from models.transformer_layers import OwnLayer


def is_graph(layer: Any) -> bool:
    """Whether this is a functional or a built Sequential model, whose layers can be replaced."""
    return isinstance(layer, keras.Model) and bool(getattr(layer, "inputs", None))


def replace_layers(
    model: keras.Model, replace: Callable[[layers.Layer], layers.Layer]
) -> keras.Model:
    """The same graph with `replace(layer)` for each layer, in nested models too."""

    def visit(layer: layers.Layer) -> layers.Layer:
        return replace_layers(layer, replace) if is_graph(layer) else replace(layer)

    return keras.models.clone_model(model, clone_function=visit)


def with_stock_layers(model: keras.Model) -> keras.Model:
    """A float32 model with Keras's layers for ours, whose file loads without this project."""
    twins = []

    def stock(layer: layers.Layer) -> layers.Layer:
        if isinstance(layer, OwnLayer):
            return layer.stock()
        if isinstance(layer, Dropout):
            return layers.Dropout(layer.rate, layer.noise_shape, name=layer.name)
        if isinstance(layer, BatchNorm):
            options = ("name", "axis", "momentum", "epsilon", "center", "scale", "trainable")
            twin = layers.BatchNormalization(**{name: getattr(layer, name) for name in options})
        elif isinstance(getattr(layer, "kernel_initializer", None), OwnInitializer):
            twin = layer.from_config({**layer.get_config(), "kernel_initializer": "zeros"})
        else:
            return layer
        twins.append((layer, twin))
        return twin

    copy = replace_layers(model, stock)
    for layer, twin in twins:
        twin.set_weights(layer.get_weights())
    return copy
