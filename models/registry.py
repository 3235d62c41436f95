"""Builds any model from its config, and names its variables."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hparams import architectures
from hparams.image_shape import ImageShape, ImageSize
from hparams.model_config import ModelConfig
from models import (
    airbench,
    attention_head,
    convnext,
    custom,
    densenet,
    efficientnet,
    mobilenet,
    mobilenetv3,
    naming,
    nasnet,
    resnet,
    resnet9,
    siglip,
    toy,
    vit,
)
from models.builder import CLASSIFIER, FEATURE_MAP, Builder, Tensor
from models.layers import tf_variable

# Each function maps images, in the config's data format, to logits.
_FAMILIES: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "airbench": airbench.airbench,
    "convnext": convnext.convnext,
    "custom": custom.custom,
    "densenet": densenet.densenet,
    "efficientnet": efficientnet.efficientnet,
    "mobilenet": mobilenet.mobilenet,
    "mobilenetv3": mobilenetv3.mobilenetv3,
    "nasnetmobile": nasnet.nasnetmobile,
    "resnet": resnet.resnet,
    "resnet9": resnet9.resnet9,
    "siglip": siglip.siglip,
    "toy": toy.toy,
    "vit": vit.vit,
}


def build_model(
    config: ModelConfig, image_size: ImageSize, *, seed: int = 0, bfloat16: bool = False
) -> keras.Model:
    """Returns a model from normalised float32 images, channels last, to float32 logits.

    The initial weights depend on `seed`, and not on the image size. `bfloat16` applies to the
    activations only.
    """
    family = architectures.family(config.model_name)
    shape = ImageShape.from_size(image_size, config.in_channels)
    with _keras_defaults(config, seed, bfloat16):
        images = keras.Input(tuple(shape), dtype="float32", name="images")
        x = images
        if config.data_format == "channels_first":
            x = keras.layers.Permute((3, 1, 2))(x)
        builder = Builder(config, seed)
        model = keras.Model(images, _FAMILIES[family](builder, x), name=family)
        if config.pooling != "attention":
            return model
        feature_map = model.get_layer(FEATURE_MAP).output
        logits = attention_head.add_to_logits(builder, model.outputs[0], feature_map)
        return keras.Model(images, logits, name=family)


def variables(model: keras.Model) -> dict[str, tf.Variable]:
    """Returns the model's variables, under the names that checkpoints use."""
    return {name: tf_variable(weight) for name, weight in naming.weights_by_name(model).items()}


def trainable_names(model: keras.Model) -> list[str]:
    trainable = {id(weight) for weight in model.trainable_weights}
    weights = naming.weights_by_name(model)
    return [name for name, weight in weights.items() if id(weight) in trainable]


def block_depths(model: keras.Model) -> dict[str, int]:
    """Returns the index of each variable's block. The stem is 0, and the classifier is the last."""
    depth_by_weight = {}
    for layer in naming.all_layers(model):
        for weight in naming.own_weights(layer):
            depth_by_weight[id(weight)] = layer.block_depth
    weights = naming.weights_by_name(model)
    return {name: depth_by_weight[id(weight)] for name, weight in weights.items()}


def with_embeddings(model: keras.Model) -> keras.Model:
    """Returns the same model with two outputs: the logits, and the classifier's input features."""
    features = model.get_layer(CLASSIFIER).input
    # Under bfloat16 the features are not float32 until a layer casts them.
    features = keras.layers.Activation("linear", dtype="float32", name="embeddings")(features)
    return keras.Model(model.inputs[0], (model.outputs[0], features), name=model.name)


def feature_extractor(config: ModelConfig, model: keras.Model, with_patches: bool) -> keras.Model:
    """Returns the same model with the outputs `values` (the embeddings) and maybe `patches`."""
    outputs = {"values": model.get_layer(CLASSIFIER).input}
    if with_patches:
        outputs["patches"] = attention_head.patches(config, model.get_layer(FEATURE_MAP).output)
    return keras.Model(model.inputs[0], outputs, name=model.name)


@contextlib.contextmanager
def _keras_defaults(config: ModelConfig, seed: int, bfloat16: bool) -> Iterator[None]:
    """Sets Keras's global seed, dtype policy and data format, and restores them afterwards."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        random.seed(seed)  # Keras takes the seeds of unseeded initializers from `random`.
        cleanup.callback(
            keras.mixed_precision.set_global_policy, keras.mixed_precision.global_policy()
        )
        keras.mixed_precision.set_global_policy("mixed_bfloat16" if bfloat16 else "float32")
        cleanup.callback(keras.backend.set_image_data_format, keras.backend.image_data_format())
        keras.backend.set_image_data_format(config.data_format)
        yield
