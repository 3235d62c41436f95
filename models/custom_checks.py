"""Runs a user's model on synthetic images, to detect behaviour that its layers do not declare."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from models import context, custom, naming


def expects_raw_pixels(model: keras.Model) -> bool:
    """Whether the model expects pixels from 0 to 255, and rescales them itself.

    If it does, a dark and a bright image look almost the same to its first convolution or dense
    layer when their pixels are between -1 and 1, and different when they are between 0 and 255.
    """
    noise = np.random.default_rng(0).random((1, *model.input_shape[1:]), np.float32)
    dark = noise - 1
    bright = noise[:, ::-1]
    normalized_pair = np.concatenate([dark, bright])
    if not _are_similar(_input_of_first_kernel_layer(model, normalized_pair)):
        return False
    raw_pair = (normalized_pair + 1) * 127.5
    return not _are_similar(_input_of_first_kernel_layer(model, raw_pair))


def layers_that_add_losses(model: keras.Model) -> list[str]:
    """Returns the class names of the layers that call `add_loss`, other than for a regularizer."""
    with context.entered(context.Context(seed=0, step=0)):
        model(np.ones((2, *model.input_shape[1:]), np.float32), training=True)
    class_names = []
    for layer in naming.all_layers(model):
        # A layer's `losses` include those of the layers inside it.
        num_nested_losses = sum(len(child.losses) for child in naming.children(layer))
        if len(layer.losses) > num_nested_losses and not custom.has_regularizer(layer):
            class_names.append(type(layer).__name__)
    return class_names


def _input_of_first_kernel_layer(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """Runs the model, and returns the input of its first layer that has a kernel."""
    first_layer = next(layer for layer in naming.all_layers(model) if custom.has_kernel(layer))
    original_call = first_layer.call
    recorded_inputs = []

    def recording_call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        recorded_inputs.append(np.asarray(tf.nest.flatten(inputs)[0], np.float32))
        return original_call(inputs, *args, **kwargs)

    # Keras has no hooks, and a nested model's tensors cannot be made outputs of the outer one.
    first_layer.call = recording_call
    try:
        model(images, training=False)
    finally:
        del first_layer.call
    return recorded_inputs[0] if recorded_inputs else images


def _are_similar(pair: np.ndarray) -> bool:
    """Whether `pair[0]` and `pair[1]` differ everywhere by less than a tenth of their scale."""
    largest_difference = np.abs(pair[0] - pair[1]).max()
    scale = max(1.0, np.abs(pair).max())
    return bool(largest_difference < 0.1 * scale)
