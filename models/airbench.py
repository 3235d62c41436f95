"""A network for small images that learns in few epochs, after Keller Jordan's CIFAR-10 airbench."""

from __future__ import annotations

from typing import Any

from keras import layers

from hparams.errors import UserError
from models.initializers import Dirac, Whitening
from models.parts import SMALL, Parts, Tensor

WHITENING_KERNEL = "whitening/kernel"
_PATCH = 2


def airbench(parts: Parts, x: Tensor) -> Tensor:
    if not parts.config.widths:
        raise UserError(
            "airbench needs a number for each stage in model.widths, as 32|128|128.",
            code="bad_config_value",
        )
    filters = 2 * _PATCH**2 * parts.width(x)
    x = _conv(parts, x, "whitening", filters, _PATCH, Whitening(), trainable=False)
    x = parts.act(x)
    for stage, width in enumerate(parts.config.widths, start=1):
        parts.begin_block()
        width = max(1, round(width * (parts.config.width_coefficient or 1)))
        x = _unit(parts, x, f"stage{stage}_1", width, pools=parts.side(x) > 1)
        x = _unit(parts, x, f"stage{stage}_2", width, pools=False)
    x = layers.GlobalMaxPooling2D(data_format=parts.config.data_format)(x)
    return parts.classify(layers.Rescaling(1 / 8)(x), SMALL)


def _unit(parts: Parts, x: Tensor, name: str, width: int, pools: bool) -> Tensor:
    padding = "same"
    if pools and parts.side(x) % 2:  # Spares the last row and column, which pooling would drop.
        x, padding = parts.pad(x, ((1, 0), (1, 0))), "valid"
    x = _conv(parts, x, name, width, 3, Dirac(parts.initializer(name, SMALL)), padding=padding)
    if pools:  # Before the normalisation and the activation, which then have a quarter of the work.
        x = parts.max_pool(x, 2, 2, "valid")
    return parts.act(parts.norm_layer(f"{name}_bn", width, axis=parts.axis, scale=False)(x))


def _conv(
    parts: Parts, x: Tensor, name: str, width: int, size: int, initializer: Any, **options: Any
) -> Tensor:
    options |= {"use_bias": False, "data_format": parts.config.data_format, "name": name}
    return parts.apply(layers.Conv2D(width, size, kernel_initializer=initializer, **options), x)
