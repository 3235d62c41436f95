"""From an EfficientNet's stages and coefficients to the list of its blocks."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from hparams.errors import UserError
from hparams.model_config import ModelConfig

_COUNT = r"([1-9]\d*)"
# Upstream's older tables write a stride for each axis: `s22`.
_STAGE = re.compile(
    rf"r{_COUNT}_k{_COUNT}_s([12])\3?_e{_COUNT}_i{_COUNT}_o{_COUNT}"
    r"(?:_c(?P<fused>[01])|_se(?P<se>0?\.\d+|[01](?:\.0*)?))*"
)


class Block(NamedTuple):
    kernel: int
    stride: int
    expansion: int
    input_width: int
    width: int
    fused: bool
    se_ratio: float


def expand(config: ModelConfig) -> list[Block]:
    if not config.blocks_args:
        raise UserError(
            f"{config.model_name} needs model.blocks_args. Remove that override.",
            code="bad_config_value",
        )
    blocks = []
    for stage in config.blocks_args:
        repeats, first = _parse(stage, config)
        later = first._replace(stride=1, input_width=first.width)
        blocks += [first] + [later] * (math.ceil(repeats * (config.depth_coefficient or 1)) - 1)
    return blocks


def scaled_width(width: int, config: ModelConfig) -> int:
    if not config.width_coefficient:
        return width
    exact, divisor = width * config.width_coefficient, config.depth_divisor
    rounded = max(config.min_depth, int(exact + divisor / 2) // divisor * divisor)
    return rounded + divisor if config.rounding_guard and rounded < 0.9 * exact else rounded


def _parse(stage: str, config: ModelConfig) -> tuple[int, Block]:
    """A stage's repeats, and its first block."""
    match = _STAGE.fullmatch(stage)
    if not match:
        raise UserError(
            f"{stage!r} in model.blocks_args is not a stage. Give repeats, kernel, stride (1 or "
            "2), expansion and widths, as in r2_k3_s2_e4_i16_o32, then _c1 or _se0.25 if wanted.",
            code="bad_config_value",
        )
    repeats, kernel, stride, expansion, *widths = map(int, match.groups()[:6])
    input_width, width = (scaled_width(width, config) for width in widths)
    fused, se_ratio = match["fused"] == "1", float(match["se"] or 0)
    return repeats, Block(kernel, stride, expansion, input_width, width, fused, se_ratio)
