"""A user's own Keras model, refitted with our batch norm, dropout and classifier."""

from __future__ import annotations

import itertools
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from hparams.errors import UserError, warn
from models import naming, user_file
from models.cloning import is_graph, replace_layers
from models.layers import Dropout, tf_variable
from models.parts import CLASSIFIER, Parts, Tensor

_SPATIAL_DROPOUT = {"channels_last": (None, 1, 1, None), "channels_first": (None, None, 1, 1)}
# The loss takes logits, so these are left off the end of a model.
_SQUASHING = ("softmax", "log_softmax", "sigmoid", "linear")


def custom(parts: Parts, x: Tensor) -> Tensor:
    config = parts.config
    model = user_file.call(config.model_name, config.num_classes, parts.side(x))
    _check(model, tuple(x.shape[1:]), config.model_name)
    tail = _tail(model, config.model_name)
    shape = tuple(model.outputs[0].shape[1:])
    if shape != (config.num_classes,):
        raise UserError(
            f"{config.model_name} gives an output of shape {shape} for each image, but the data "
            f"has {config.num_classes} classes. Pool the features, and end in Dense(num_classes).",
            code="model_output_shape",
        )
    dropout_numbers = itertools.count()
    replaced: list[tuple[layers.Layer, layers.Layer]] = []

    def refit(layer: layers.Layer) -> layers.Layer:
        if any(layer is each for each in tail):
            return layers.Activation("linear")
        if isinstance(layer, layers.Dropout):
            return _dropout(layer, f"stateless_dropout_{next(dropout_numbers)}")
        if isinstance(layer, layers.BatchNormalization):
            replaced.append((layer, _norm(parts, layer)))
            return replaced[-1][1]
        return layer

    options = {"name": CLASSIFIER, "activation": None, "dtype": "float32"}
    classifier = layers.Dense.from_config({**tail[0].get_config(), **options})
    body = replace_layers(model, refit)
    _place(parts, [*naming.all_layers(body), classifier])
    logits = classifier(body(x))
    for old, new in [*replaced, (tail[0], classifier)]:
        _hand_over(old, new)
    return logits


def has_kernel(layer: layers.Layer) -> bool:
    return any(len(weight.shape) > 1 for weight in naming.own_weights(layer))


def has_regularizer(layer: layers.Layer) -> bool:
    return any(value for name, value in vars(layer).items() if name.endswith("_regularizer"))


def _place(parts: Parts, in_order: list[layers.Layer]) -> None:
    """A user's model declares no blocks, so each layer with a kernel, but the first, begins one."""
    has_stem = False
    for layer in in_order:
        if layer is in_order[-1] or has_kernel(layer):
            if has_stem:
                parts.begin_block()
            has_stem = True
        parts.placed(layer)


def _check(model: Any, image_shape: tuple[int, ...], origin: str) -> None:
    if not is_graph(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        raise UserError(
            f"{origin} returned {type(model).__name__}, not a model with one input and one output. "
            "Return keras.Model(images, logits), or a Sequential that starts with keras.Input.",
            code="not_a_functional_model",
        )
    shape = tuple(model.inputs[0].shape[1:])
    if not tf.TensorShape(shape).is_compatible_with(image_shape):
        raise UserError(
            f"{origin} takes images of shape {shape}, not {image_shape}. Make its keras.Input "
            "from the image_size argument.",
            code="model_input_shape",
        )
    for layer in naming.all_layers(model):
        inner = [] if is_graph(layer) else naming.children(layer)
        if hidden := [each for each in inner if isinstance(each, layers.BatchNormalization)]:
            raise UserError(
                f"{origin} has batch norm ({hidden[0].name}) inside a {type(layer).__name__}, "
                "where it cannot be made to share statistics between cores. Write that block as "
                "a function of tensors, or as a nested functional model.",
                code="hidden_batch_norm",
            )
        kind = type(layer).__name__
        if kind.startswith(("Random", "Gaussian", "AlphaDropout")) or any(
            isinstance(each, layers.Dropout) and each.rate for each in inner
        ):
            warn(
                f"{kind} draws its own random numbers, so runs will not repeat.",
                code="unseeded_layer",
            )
        if has_regularizer(layer):
            warn(
                f"The regularizers of {kind} have no effect; see train.weight_decay.",
                code="regularizer_ignored",
            )


def _tail(model: keras.Model, origin: str) -> list[layers.Layer]:
    """The last Dense layer, and the softmax or the like that follows it."""
    tail: list[layers.Layer] = []
    for layer in reversed(_leaves(model)):
        tail.insert(0, layer)
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        if type(layer) is layers.Dense and activation in _SQUASHING:
            return tail
        squashes = isinstance(layer, layers.Activation) and activation in _SQUASHING
        if not squashes and not isinstance(layer, layers.Softmax):
            break
    raise UserError(
        f"{origin} does not end in its classifier. End it in Dense(num_classes), with at most a "
        "softmax after that. Give a Keras application include_top=False and pooling='avg'.",
        code="no_classifier_layer",
    )


def _leaves(layer: layers.Layer) -> list[layers.Layer]:
    if not is_graph(layer):
        return [layer]
    return [leaf for child in layer.layers for leaf in _leaves(child)]


def _dropout(layer: layers.Dropout, name: str) -> Dropout:
    spatial = isinstance(layer, layers.SpatialDropout2D)
    shape = _SPATIAL_DROPOUT[layer.data_format] if spatial else layer.noise_shape
    return Dropout(layer.rate, shape, name=name)


def _norm(parts: Parts, layer: layers.BatchNormalization) -> layers.Layer:
    """The layer keeps its epsilon. Its momentum is the config's, which suits the run's length."""
    kept = ("center", "scale", "epsilon", "gamma_initializer", "trainable")
    options = {option: getattr(layer, option) for option in kept}
    axis = tf.nest.flatten(layer.axis)[0]  # Keras 2 keeps a list.
    name = None if naming.is_automatic(layer) else layer.name
    width = layer.moving_mean.shape[0]
    return parts.norm_layer(name, width, axis=axis, **options)


def _hand_over(old: layers.Layer, new: layers.Layer) -> None:
    """Keeps the weights that the user's function gave `old`, which may be trained ones."""
    if tf.executing_eagerly():
        new.set_weights(old.get_weights()[: len(new.weights)])  # Group norm has no statistics.
        return
    # A session would wait for variables that no checkpoint restores.
    unused = {id(tf_variable(weight)) for weight in old.weights}
    for key in (
        tf.compat.v1.GraphKeys.GLOBAL_VARIABLES,
        tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES,
    ):
        collection = tf.compat.v1.get_collection_ref(key)
        collection[:] = [variable for variable in collection if id(variable) not in unused]
