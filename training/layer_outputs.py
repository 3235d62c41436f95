"""What each layer gives for a few training images, for TensorBoard's histograms.

A copy of the model computes it on the host, between device calls. So the training step is the same
with histograms and without, and every engine gets them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hparams import Config, overrides
from input_pipeline.datasets import train_dataset
from input_pipeline.normalization import normalize
from input_pipeline.source import Source
from models import context, naming, registry
from training import device_settings
from training.state import model_for

_IMAGES = 8
_ACTIVATIONS = keras.layers.Activation, keras.layers.ReLU, keras.layers.LeakyReLU


class LayerOutputs:
    """Always of the run's first images, so that what changes between two steps is the model."""

    def __init__(self, config: Config, source: Source) -> None:
        config = overrides.apply(config, {"runtime.transpose_input": False})
        self._config, self._source = device_settings.portable(config), source

    @functools.cached_property
    def images(self) -> tf.Tensor:
        features, _ = next(iter(train_dataset(self._config, self._source, batch_size=_IMAGES)))
        return normalize(tf.cast(features["image"], tf.float32), self._config.model.normalization)

    def visit(
        self, weights: Mapping[str, np.ndarray], visitor: Callable[[str, np.ndarray], None]
    ) -> None:
        """Runs the model as in training, and hands over each output as it comes.

        A layer with weights goes by their name, and the activation after it by that name too.
        """
        # Built each time: in Keras 2, Estimator's next graph invalidates every earlier model.
        model, visited = model_for(self._config, self._config.train_size), []
        for name, variable in registry.variables(model).items():
            variable.assign(weights[name])
        owners = {id(w): key.rpartition("/")[0] for key, w in naming.weights_by_name(model).items()}
        owner = "images"

        def tapped(layer: keras.layers.Layer, *arguments: Any, **keywords: Any) -> Any:
            nonlocal owner
            output = type(layer).call(layer, *arguments, **keywords)
            owner = owners[id(layer.weights[0])] if layer.weights else owner
            name = owner if layer.weights else f"{owner}/activation"
            if name not in visited:
                visited.append(name)
                visitor(name, np.asarray(tf.nest.flatten(output)[0]))
            return output

        for layer in naming.all_layers(model):
            if (layer.weights and not naming.children(layer)) or isinstance(layer, _ACTIVATIONS):
                layer.call = functools.partial(tapped, layer)  # Keras has no forward hooks.
        with context.entered(context.Context(self._config.train.seed, 0)):
            model(self.images, training=True)
