"""Builds any model from its config, and names its variables."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hparams import architectures
from hparams.model_config import ModelConfig
from models import (
    airbench,
    convnext,
    custom,
    densenet,
    efficientnet,
    mobilenet,
    naming,
    nasnet,
    resnet,
    small,
    vit,
)
from models.layers import tf_variable
from models.parts import CLASSIFIER, Parts, Tensor

# Each maps images, in the config's layout, to logits.
_FAMILIES: dict[str, Callable[[Parts, Tensor], Tensor]] = {
    "airbench": airbench.airbench,
    "convnext": convnext.convnext,
    "custom": custom.custom,
    "densenet": densenet.densenet,
    "efficientnet": efficientnet.efficientnet,
    "mobilenet": mobilenet.mobilenet,
    "nasnetmobile": nasnet.nasnetmobile,
    "resnet": resnet.resnet,
    "resnet9": small.resnet9,
    "toy": small.toy,
    "vit": vit.vit,
}


def build_model(
    config: ModelConfig, image_size: int, *, seed: int = 0, bfloat16: bool = False
) -> keras.Model:
    """A model from normalised float32 images, [batch, size, size, 3], to float32 logits.

    The initial weights follow from `seed`, and fit every image size. `bfloat16` is for the
    activations only.
    """
    family = architectures.family(config.model_name)
    with _keras_defaults(config, seed, bfloat16):
        x = images = keras.Input((image_size, image_size, 3), dtype="float32", name="images")
        if config.data_format == "channels_first":
            x = keras.layers.Permute((3, 1, 2))(x)
        return keras.Model(images, _FAMILIES[family](Parts(config, seed), x), name=family)


def variables(model: keras.Model) -> dict[str, tf.Variable]:
    """The model's variables, under the names that checkpoints use."""
    return {name: tf_variable(weight) for name, weight in naming.weights_by_name(model).items()}


def trainable_names(model: keras.Model) -> list[str]:
    trainable = {id(weight) for weight in model.trainable_weights}
    return [name for name, each in naming.weights_by_name(model).items() if id(each) in trainable]


def depths(model: keras.Model) -> dict[str, int]:
    """Each variable's block: 0 is the stem, and the classifier alone has the largest number."""
    layers = naming.all_layers(model)
    found = {id(weight): each.block_depth for each in layers for weight in naming.own_weights(each)}
    return {name: found[id(weight)] for name, weight in naming.weights_by_name(model).items()}


def with_embeddings(model: keras.Model) -> keras.Model:
    """The same model, giving its logits and the pooled features that the classifier reads."""
    features = model.get_layer(CLASSIFIER).input
    # Under bfloat16 the features are not float32 until a layer casts them.
    features = keras.layers.Activation("linear", dtype="float32", name="embeddings")(features)
    return keras.Model(model.inputs[0], (model.outputs[0], features), name=model.name)


@contextlib.contextmanager
def _keras_defaults(config: ModelConfig, seed: int, bfloat16: bool) -> Iterator[None]:
    """Sets, for one build, the global state that layers read when they are not told otherwise."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        random.seed(seed)  # Keras draws the seeds of unseeded initialisers from it.
        policies = keras.mixed_precision
        undo.callback(policies.set_global_policy, policies.global_policy())
        policies.set_global_policy("mixed_bfloat16" if bfloat16 else "float32")
        undo.callback(keras.backend.set_image_data_format, keras.backend.image_data_format())
        keras.backend.set_image_data_format(config.data_format)
        yield
