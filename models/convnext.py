"""ConvNeXt, with timm's layer names."""

from __future__ import annotations

import dataclasses

from keras import layers

from hparams.errors import UserError
from models.parts import NORMAL, Parts, Tensor


def convnext(parts: Parts, x: Tensor) -> Tensor:
    widths, depths = parts.config.widths, parts.config.depths
    if not widths or not depths or len(widths) != len(depths):
        raise UserError(
            f"{parts.config.model_name} needs a number for each stage in both model.widths and "
            "model.depths, as in 96|192|384|768 and 3|3|9|3. Mend those overrides.",
            code="bad_config_value",
        )
    parts = dataclasses.replace(parts, conv_init=NORMAL)
    x = parts.layer_norm(parts.patches(x, "stem_0", widths[0], 4), "stem_1")
    for stage, (width, count) in enumerate(zip(widths, depths, strict=True)):
        for index in range(count):
            parts.begin_block()
            if stage and not index:
                x = parts.layer_norm(x, f"stages_{stage}_downsample_0")
                x = parts.patches(x, f"stages_{stage}_downsample_1", width, 2)
            drop_rate = parts.drop_rate(sum(depths[:stage]) + index, sum(depths))
            x = _block(parts, x, f"stages_{stage}_blocks_{index}", drop_rate)
    return parts.classify(parts.layer_norm(parts.global_mean(x), "head_norm"))


def _block(parts: Parts, x: Tensor, name: str, drop_rate: float) -> Tensor:
    branch = parts.layer_norm(parts.conv(x, f"{name}_conv_dw", None, 7, bias=True), f"{name}_norm")
    branch = parts.conv(branch, f"{name}_mlp_fc1", 4 * parts.width(x), bias=True)
    branch = layers.Activation("gelu")(branch)
    branch = parts.conv(branch, f"{name}_mlp_fc2", parts.width(x), bias=True)
    return parts.residual(x, branch, f"{name}_ls", drop_rate)
