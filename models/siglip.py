"""SigLIP (Zhai et al., 2023): an image tower and a text tower that embed into the same space.

The image tower is a ViT without a class token. Its embedding has length 1, so a classifier whose
rows are the embeddings of texts gives SigLIP's own logits.
"""

from __future__ import annotations

import math

import keras
from keras import layers

from hparams.model_config import ModelConfig
from models import vit
from models.builder import Builder, Tensor
from models.transformer_layers import AttentionPooling


def siglip(builder: Builder, x: Tensor) -> Tensor:
    x = vit.encoder(builder, vit.embed_patches(builder, x, has_class_token=False), _mlp)
    x = builder.layer_norm(builder.last_feature_map(x), "norm")
    if builder.config.pooling == "mean":  # As in transformers' SiglipForImageClassification.
        return builder.classifier(layers.GlobalAveragePooling1D(data_format="channels_last")(x))
    return builder.classifier(layers.UnitNormalization(dtype="float32")(_pool(builder, x)))


def text_tower(config: ModelConfig, num_tokens: int, embedding_size: int) -> keras.Model:
    """Returns a model from embedded tokens, [batch, tokens, width], to embeddings of length 1."""
    builder = Builder(config, seed=0)
    [width] = config.widths or ()
    tokens = keras.Input((num_tokens, width))
    x = builder.layer_norm(vit.encoder(builder, tokens, _mlp), "norm")
    x = vit.dense(builder, _last_token(x), "head", embedding_size)
    return keras.Model(tokens, layers.UnitNormalization()(layers.Reshape((embedding_size,))(x)))


def is_in_attention_pooling(variable_name: str) -> bool:
    """Whether a variable is one of `_pool`'s, which a model with `pooling=mean` does not have."""
    return variable_name.startswith("pool_")


def _pool(builder: Builder, x: Tensor) -> Tensor:
    """Multi-head attention pooling (MAP), which is a transformer block with a single query."""
    builder.begin_block()
    name = "pool_attn"
    pooling = AttentionPooling(builder.config.num_heads, vit.initializers(builder, name), name)
    x = builder.register(pooling)(_last_token(x), value=x)
    branch = _mlp(builder, builder.layer_norm(x, "pool_norm"), "pool_mlp")
    return layers.Reshape((x.shape[-1],))(layers.Add()([x, branch]))


def _last_token(x: Tensor) -> Tensor:
    """`x[:, -1:]`"""
    return layers.Cropping1D((x.shape[1] - 1, 0))(x)


def _mlp(builder: Builder, x: Tensor, name: str) -> Tensor:
    width = x.shape[-1]
    x = _tanh_gelu(vit.dense(builder, x, f"{name}_fc1", vit.MLP_RATIO * width))
    return vit.dense(builder, x, f"{name}_fc2", width)


def _tanh_gelu(x: Tensor) -> Tensor:
    """GELU's tanh approximation, as `x * sigmoid(c * x * (1 + 0.044715 * x**2))`.

    A Keras file can name only the exact GELU, so this is made of built-in layers.
    """
    c = 2 * math.sqrt(2 / math.pi)
    factor = layers.Rescaling(0.044715 * c, offset=c)(layers.Multiply()([x, x]))
    gate = layers.Activation("sigmoid")(layers.Multiply()([x, factor]))
    return layers.Multiply()([x, gate])
