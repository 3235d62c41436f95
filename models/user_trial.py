"""Runs a user's model on made-up images, to learn what its layers do not declare."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from models import context, custom, naming


def takes_grey_levels(model: keras.Model) -> bool:
    """Whether the model scales pixels from 0 to 255 itself, with a layer or with arithmetic.

    Its first kernel would then see nearly the same for all images that lie between -1 and 1.
    """
    noise = np.random.default_rng(0).random((1, *model.input_shape[1:]), np.float32)
    dark_and_bright = np.concatenate([noise - 1, noise[:, ::-1]])
    if not _are_alike(_first_kernels_input(model, dark_and_bright)):
        return False
    return not _are_alike(_first_kernels_input(model, (dark_and_bright + 1) * 127.5))


def layers_that_add_losses(model: keras.Model) -> list[str]:
    """The kinds of layer that give terms to `add_loss`, other than through Keras's regularizers."""
    with context.entered(context.Context(seed=0, step=0)):
        model(np.ones((2, *model.input_shape[1:]), np.float32), training=True)
    found = []
    for layer in naming.all_layers(model):
        inner = sum(len(child.losses) for child in naming.children(layer))
        if len(layer.losses) > inner and not custom.has_regularizer(layer):
            found.append(type(layer).__name__)
    return found


def _first_kernels_input(model: keras.Model, images: np.ndarray) -> np.ndarray:
    layer = next(each for each in naming.all_layers(model) if custom.has_kernel(each))
    call, seen = layer.call, []

    def record(inputs: Any, *args: Any, **kwargs: Any) -> Any:
        seen.append(np.asarray(tf.nest.flatten(inputs)[0], np.float32))
        return call(inputs, *args, **kwargs)

    # Keras has no hooks, and a nested model's tensors cannot be made outputs of the outer one.
    layer.call = record
    try:
        model(images, training=False)
    finally:
        del layer.call
    return seen[0] if seen else images


def _are_alike(pair: np.ndarray) -> bool:
    return bool(np.ptp(pair, axis=0).max() < 0.1 * max(1.0, np.abs(pair).max()))
