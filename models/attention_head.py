"""`model.pooling=attention`: each class looks at the patches that show it.

A patch is a position of the last feature map, or a ViT's patch token. For each class, the head adds
`sum over patches x of softmax(query . x) * (value . x)` to the classifier's logit. It starts at
zero, so a pretrained classifier gives the same answers with it as without it.

It uses only built-in Keras layers, so that the model can be exported as a Keras file.
"""

from __future__ import annotations

import keras
from keras import layers

from hparams import architectures
from hparams.model_config import ModelConfig
from models.builder import (
    ATTENTION_QUERIES,
    ATTENTION_VALUES,
    CLASSIFIER,
    FEATURE_MAP,
    Builder,
    Tensor,
)
from models.transformer_layers import Tokens

_ATTENTION = f"{CLASSIFIER}_attention"
# Both are [channels, classes].
QUERIES_KERNEL = f"{ATTENTION_QUERIES}/kernel"
VALUES_KERNEL = f"{ATTENTION_VALUES}/kernel"


def add_to_logits(builder: Builder, logits: Tensor, feature_map: Tensor) -> Tensor:
    """Applies the head. Its layers are float32, and belong to the classifier's block."""
    x = patches(builder.config, feature_map)

    def for_each_class(name: str) -> Tensor:
        dense = layers.Dense(
            builder.config.num_classes,
            use_bias=False,
            kernel_initializer="zeros",
            dtype="float32",
            name=name,
        )
        return builder.apply(dense, x)

    scores = for_each_class(ATTENTION_QUERIES)
    values = for_each_class(ATTENTION_VALUES)
    attention = layers.Softmax(axis=1, dtype="float32", name=_ATTENTION)(scores)
    weighted = layers.Multiply(dtype="float32", name=f"{CLASSIFIER}_weighted")([attention, values])
    # Keras has no layer that sums over an axis.
    mean = layers.GlobalAveragePooling1D(
        data_format="channels_last", dtype="float32", name=f"{CLASSIFIER}_mean"
    )(weighted)
    total = layers.Rescaling(float(x.shape[1]), dtype="float32", name=f"{CLASSIFIER}_sum")(mean)
    return layers.Add(dtype="float32", name=f"{CLASSIFIER}_logits")([logits, total])


def patches(config: ModelConfig, feature_map: Tensor) -> Tensor:
    """Returns what the head reads, as [batch, patches, channels]. This takes no weights."""
    if len(feature_map.shape) == 3:
        tokens = feature_map
        if architectures.has_class_token(config.model_name):  # It and the registers come first.
            tokens = layers.Cropping1D((1 + config.num_registers, 0))(feature_map)
        norm = layers.LayerNormalization(epsilon=config.ln_epsilon, center=False, scale=False)
        return norm(tokens)
    if config.data_format == "channels_first":
        feature_map = layers.Permute((2, 3, 1))(feature_map)
    _, height, width, channels = feature_map.shape
    return layers.Reshape((height * width, channels))(feature_map)


def attention_maps(config: ModelConfig, model: keras.Model) -> keras.Model:
    """Returns a model from normalised images to the attention, [batch, height, width, classes]."""
    attention = model.get_layer(_ATTENTION).output
    tokens = [layer for layer in model.layers if isinstance(layer, Tokens)]
    if tokens:
        height, width, _ = tokens[0].example_shape
    else:
        height, width = Builder(config, seed=0).spatial_shape(model.get_layer(FEATURE_MAP).output)
    return keras.Model(model.inputs[0], layers.Reshape((height, width, -1))(attention))
