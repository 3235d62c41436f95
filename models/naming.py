"""Names for a model's weights that are the same in every build, and in Keras 2 and 3.

Keras's names are not stable: it numbers unnamed layers with a counter for the whole process, and
the two versions name some weights differently.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

_NOT_NUMBERED = -1  # Sorts the layers with explicit names before those that Keras named.


@tf.autograph.experimental.do_not_convert
def weights_by_name(model: keras.Model) -> dict[str, Any]:
    """Returns each Keras weight under the name `LAYER/WEIGHT`. Nested models add no prefix."""
    layers = [layer for layer in all_layers(model) if own_weights(layer)]
    layer_names = _unique_layer_names(layers)
    weights = {}
    for layer in layers:
        for name, weight in _named_weights(layer):
            weights[f"{layer_names[id(layer)]}/{name}"] = weight
    return weights


def all_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """Returns every layer at any depth, once, with each container before its contents."""

    def walk(layer: keras.layers.Layer) -> Iterator[keras.layers.Layer]:
        for child in children(layer):
            yield child
            yield from walk(child)

    unique = {id(layer): layer for layer in walk(model)}
    return list(unique.values())


def children(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    """Returns the layers directly inside this one."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    # Only models have a public list of their layers.
    return list(layer._flatten_layers(include_self=False, recursive=False))


def has_default_name(layer: keras.layers.Layer) -> bool:
    """Whether the layer's name is one that Keras generates, such as `conv2d_7`."""
    _, number = _split_name(layer)
    return number != _NOT_NUMBERED


def own_weights(layer: keras.layers.Layer) -> list[Any]:
    """Returns the layer's weights, without those of the layers inside it."""
    nested = set()
    for child in children(layer):
        nested |= {id(weight) for weight in child.weights}
    return [weight for weight in layer.weights if id(weight) not in nested]


def _named_weights(layer: keras.layers.Layer) -> Iterator[tuple[str, Any]]:
    """Yields each of the layer's own weights, named after the attribute that holds it."""
    attribute_names = {id(value): name.lstrip("_") for name, value in vars(layer).items()}
    for index, weight in enumerate(own_weights(layer)):
        name = attribute_names.get(id(weight), f"weight_{index}")
        if isinstance(layer, keras.layers.DepthwiseConv2D):
            name = name.removeprefix("depthwise_")  # Keras 2 has this prefix, and Keras 3 does not.
        yield name, weight


def _unique_layer_names(layers: list[keras.layers.Layer]) -> dict[int, str]:
    """Returns a name for each `id(layer)`.

    Unnamed layers are renumbered from zero, in the order in which they were created. Layers that
    share a name are numbered too.
    """
    *others, classifier = layers
    others.sort(key=lambda layer: _split_name(layer)[1])
    names = {}
    uses = collections.Counter[str]()
    # The classifier goes first, so that it keeps its name even if another layer has the same.
    for layer in [classifier, *others]:
        base_name, _ = _split_name(layer)
        name = base_name
        while uses[name]:
            name = f"{base_name}_{uses[base_name]}"
            uses[base_name] += 1
        uses[name] += 1
        names[id(layer)] = name
    return names


def _split_name(layer: keras.layers.Layer) -> tuple[str, int]:
    """Splits a generated name such as `conv2d_7` into ("conv2d", 7).

    An explicit name is not split, and comes with `_NOT_NUMBERED`.
    """
    # Keras 3 changed the layer names in keras.applications in this way.
    name = layer.name.lower().replace("/", "_")
    class_name = type(layer).__name__.lower().replace("_", "")
    match = re.fullmatch(r"(?P<base>.*?)(?:_(?P<number>\d+))?", name)
    if match and match["base"].replace("_", "") == class_name:
        return match["base"], int(match["number"] or 0)
    return name, _NOT_NUMBERED
