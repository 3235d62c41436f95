"""The vision transformer, with timm's layer names. DINOv2 is one with layer scale."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from keras import layers

from hparams.errors import UserError
from models.parts import NORMAL, Parts, Tensor
from models.transformer_layers import SelfAttention, TokenDense, Tokens

_MLP_RATIO = 4


def vit(parts: Parts, x: Tensor) -> Tensor:
    config = parts.config
    widths, depths = config.widths or (), config.depths or ()
    if (
        len(widths) != 1
        or len(depths) != 1
        or widths[0] % config.num_heads
        or not config.patch_size
    ):
        raise UserError(
            f"{config.model_name} needs a model.patch_size, one number in each of model.widths "
            "and model.depths, and a width that model.num_heads divides. Mend those overrides.",
            code="bad_config_value",
        )
    parts = dataclasses.replace(parts, conv_init=NORMAL)
    x = parts.patches(x, "patch_embed_proj", widths[0], config.patch_size)
    if config.data_format == "channels_first":
        x = layers.Permute((2, 3, 1))(x)
    layout = config.position_grid, config.position_antialias, config.num_registers
    x = parts.apply(Tokens(*layout, _initializers(parts, "tokens"), "tokens"), x)
    for index in range(depths[0]):
        x = _block(parts, x, f"blocks_{index}", parts.drop_rate(index, depths[0]))
    return parts.classify(_pooled(parts, x))


def _block(parts: Parts, x: Tensor, name: str, drop_rate: float) -> Tensor:
    def dense(x: Tensor, name: str, width: int, activation: str | None = None) -> Tensor:
        return parts.apply(TokenDense(width, activation, _initializers(parts, name), name), x)

    parts.begin_block()
    heads, width = parts.config.num_heads, x.shape[-1]
    attention = SelfAttention(heads, _initializers(parts, f"{name}_attn"), f"{name}_attn")
    branch = parts.layer_norm(x, f"{name}_norm1")
    branch = parts.placed(attention)(branch, value=branch)
    x = parts.residual(x, branch, f"{name}_ls1", drop_rate)
    branch = parts.layer_norm(x, f"{name}_norm2")
    branch = dense(branch, f"{name}_mlp_fc1", _MLP_RATIO * width, "gelu")
    return parts.residual(x, dense(branch, f"{name}_mlp_fc2", width), f"{name}_ls2", drop_rate)


def _pooled(parts: Parts, x: Tensor) -> Tensor:
    def token(x: Tensor) -> Tensor:
        return layers.Reshape((x.shape[-1],))(layers.Cropping1D((0, x.shape[1] - 1))(x))

    def mean(x: Tensor) -> Tensor:
        patches = layers.Cropping1D((1 + parts.config.num_registers, 0))(x)
        return layers.GlobalAveragePooling1D(data_format="channels_last")(patches)

    if parts.config.pooling == "token_and_mean":
        x = parts.layer_norm(x, "norm")
        return layers.Concatenate()([token(x), mean(x)])
    return parts.layer_norm(token(x) if parts.config.pooling == "token" else mean(x), "norm")


def _initializers(parts: Parts, layer_name: str) -> Callable[[str], object]:
    return lambda weight_name: parts.initializer(f"{layer_name}/{weight_name}", NORMAL)
