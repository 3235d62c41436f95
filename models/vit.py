"""The vision transformer, with timm's layer names. DINOv2 is a ViT with layer scale."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import keras
from keras import layers

from hparams.errors import UserError
from models.builder import TRANSFORMER_INIT, Builder, Tensor
from models.transformer_layers import InitializerFactory, SelfAttention, TokenDense, Tokens

MLP_RATIO = 4
Mlp = Callable[[Builder, Tensor, str], Tensor]  # Its last argument starts the names of its layers.


def vit(builder: Builder, x: Tensor) -> Tensor:
    x = encoder(builder, embed_patches(builder, x, has_class_token=True), _mlp)
    x = builder.last_feature_map(x)
    return builder.classifier(_pool_tokens(builder, x))


def embed_patches(builder: Builder, x: Tensor, has_class_token: bool) -> Tensor:
    """Turns images into tokens, with their position embeddings."""
    config = builder.config
    widths = config.widths or ()
    depths = config.depths or ()
    has_one_stage = len(widths) == 1 and len(depths) == 1
    if not has_one_stage or widths[0] % config.num_heads != 0 or not config.patch_size:
        raise UserError(
            f"{config.model_name} needs a model.patch_size, one number in each of model.widths "
            "and model.depths, and a width that is a multiple of model.num_heads. Correct those "
            "overrides.",
            code="bad_config_value",
        )

    builder = dataclasses.replace(builder, conv_init=TRANSFORMER_INIT)
    x = builder.patch_embed(x, "patch_embed_proj", widths[0], config.patch_size)
    if config.data_format == "channels_first":
        x = layers.Permute((2, 3, 1))(x)
    tokens = Tokens(
        grid_size=config.position_grid,
        antialias=config.position_antialias,
        has_class_token=has_class_token,
        num_registers=config.num_registers if has_class_token else 0,
        initializer_for=initializers(builder, "tokens"),
        name="tokens",
    )
    return builder.apply(tokens, x)


def encoder(builder: Builder, x: Tensor, mlp: Mlp) -> Tensor:
    """Applies the transformer's blocks to tokens."""
    [num_blocks] = builder.config.depths or ()
    for index in range(num_blocks):
        x = _block(builder, x, f"blocks_{index}", mlp, builder.drop_path_rate(index, num_blocks))
    return x


def _block(builder: Builder, x: Tensor, name: str, mlp: Mlp, drop_path_rate: float) -> Tensor:
    """A pre-norm transformer block: self-attention, then an MLP."""
    builder.begin_block()
    attention_name = f"{name}_attn"
    attention = SelfAttention(
        builder.config.num_heads, initializers(builder, attention_name), attention_name
    )
    branch = builder.layer_norm(x, f"{name}_norm1")
    branch = builder.register(attention)(branch, value=branch)
    x = builder.residual(x, branch, f"{name}_ls1", drop_path_rate)

    branch = mlp(builder, builder.layer_norm(x, f"{name}_norm2"), f"{name}_mlp")
    return builder.residual(x, branch, f"{name}_ls2", drop_path_rate)


def _mlp(builder: Builder, x: Tensor, name: str) -> Tensor:
    width = x.shape[-1]
    x = dense(builder, x, f"{name}_fc1", MLP_RATIO * width, "gelu")
    return dense(builder, x, f"{name}_fc2", width)


def dense(
    builder: Builder, x: Tensor, name: str, units: int, activation: str | None = None
) -> Tensor:
    return builder.apply(TokenDense(units, activation, initializers(builder, name), name), x)


def _pool_tokens(builder: Builder, x: Tensor) -> Tensor:
    """Returns the class token, the mean patch token or both, as model.pooling says, normalised."""
    config = builder.config
    if config.pooling in ("token", "attention"):
        return builder.layer_norm(_class_token(x), "norm")
    if config.pooling == "token_and_mean":
        x = builder.layer_norm(x, "norm")
        return layers.Concatenate()([_class_token(x), _mean_patch_token(x, config.num_registers)])
    return builder.layer_norm(_mean_patch_token(x, config.num_registers), "norm")


def _class_token(x: Tensor) -> Tensor:
    """`x[:, 0]`, written with built-in layers so that the model can be exported as a Keras file."""
    _, num_tokens, width = x.shape
    first_token = layers.Cropping1D((0, num_tokens - 1))(x)
    return layers.Reshape((width,))(first_token)


def _mean_patch_token(x: Tensor, num_registers: int) -> Tensor:
    patch_tokens = layers.Cropping1D((1 + num_registers, 0))(x)
    return layers.GlobalAveragePooling1D(data_format="channels_last")(patch_tokens)


def initializers(builder: Builder, layer_name: str) -> InitializerFactory:
    """Returns a function that gives each weight of this layer a differently seeded initializer."""

    def initializer_for(weight_name: str) -> keras.initializers.Initializer:
        return builder.initializer(f"{layer_name}/{weight_name}", TRANSFORMER_INIT)

    return initializer_for
