"""timm's names for each family's weights, beside ours. Reading and saving use the same tables."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from hparams import architectures
from hparams.model_config import ModelConfig
from models import efficientnet, mobilenetv3
from models.builder import CLASSIFIER
from models.weights.torch_weights import NameTable

_RESNET = (
    ("layer*.*.downsample.*.", "layer*_*_downsample_*."),
    ("layer*.*.*.", "layer*_*_*."),
    ("fc.", f"{CLASSIFIER}."),
)
_DENSENET = (
    ("features.denseblock*.denselayer*.*.", "denseblock*_denselayer*_*."),
    ("features.transition*.*.", "transition*_*."),
    ("features.conv*.", "conv*."),
    ("features.norm*.", "norm*."),
)
_CONVNEXT = (
    ("stem.*.", "stem_*."),
    ("stages.*.downsample.*.", "stages_*_downsample_*."),
    ("stages.*.blocks.*.conv_dw.", "stages_*_blocks_*_conv_dw."),
    ("stages.*.blocks.*.norm.", "stages_*_blocks_*_norm."),
    ("stages.*.blocks.*.mlp.*.", "stages_*_blocks_*_mlp_*."),
    ("stages.*.blocks.*.gamma", "stages_*_blocks_*_ls.gamma"),
    ("head.norm.", "head_norm."),
    ("head.fc.", f"{CLASSIFIER}."),
)
_VIT = (
    ("patch_embed.proj.", "patch_embed_proj."),
    ("*_token", "tokens.*_token"),
    ("pos_embed", "tokens.pos_embed"),
    ("blocks.*.attn.*.", "blocks_*_attn.*_"),
    ("blocks.*.mlp.*.", "blocks_*_mlp_*."),
    ("blocks.*.*.", "blocks_*_*."),
    ("head.", f"{CLASSIFIER}."),
)
_EFFICIENTNET_STEM_AND_HEAD = (
    ("conv_stem.", "stem."),
    ("bn1.", "stem_bn."),
    ("conv_head.", "head."),
    ("bn2.", "head_bn."),
)
# For each of timm's block types, its convolutions and our names for them. `bn1`, `bn2` and `bn3`
# follow the convolutions in this order.
_INVERTED_RESIDUAL = {"conv_pw": "expand", "conv_dw": "depthwise", "conv_pwl": "project"}
_DEPTHWISE_SEPARABLE = {"conv_dw": "depthwise", "conv_pw": "project"}
_EDGE_RESIDUAL = {"conv_exp": "expand", "conv_pwl": "project"}
_CONV_BN_ACT = {"conv": "project"}

_Block = tuple[int, dict[str, str]]  # A block's output filters, and its type.


def table(model: ModelConfig) -> NameTable:
    """Returns the pairs of (timm's name, our name). Names that are the same are left out."""
    match architectures.family(model.model_name):
        case "resnet":
            return _RESNET
        case "densenet":
            return _DENSENET
        case "convnext":
            return _CONVNEXT
        case "efficientnet":
            return _table_of_blocks(_efficientnet_blocks(model))
        case "mobilenetv3":
            return _table_of_blocks(_mobilenet_blocks(model))
        case _:
            last_norm = "fc_norm." if model.pooling == "mean" else "norm."
            return (*_VIT, (last_norm, "norm."))


def _efficientnet_blocks(model: ModelConfig) -> list[_Block]:
    blocks = []
    for block in efficientnet.block_args(model):
        if block.fused:
            block_type = _EDGE_RESIDUAL if block.expand_ratio > 1 else _CONV_BN_ACT
        else:
            block_type = _INVERTED_RESIDUAL if block.expand_ratio > 1 else _DEPTHWISE_SEPARABLE
        blocks.append((block.output_filters, block_type))
    return blocks


def _mobilenet_blocks(model: ModelConfig) -> list[_Block]:
    variant = mobilenetv3.VARIANTS[model.model_name]
    blocks = []
    for block in variant.blocks:
        block_type = _INVERTED_RESIDUAL if block.expand_ratio > 1 else _DEPTHWISE_SEPARABLE
        blocks.append((block.filters, block_type))
    return [*blocks, (variant.last_conv_filters, _CONV_BN_ACT)]


def _table_of_blocks(blocks: Sequence[_Block]) -> NameTable:
    """timm numbers the blocks within each stage, and we number them through the whole model."""
    timm_blocks = []
    # A stage is a run of blocks with the same output filters.
    for stage, (_, stage_blocks) in enumerate(itertools.groupby(filters for filters, _ in blocks)):
        timm_blocks += [f"blocks.{stage}.{index}" for index, _ in enumerate(stage_blocks)]

    names = list(_EFFICIENTNET_STEM_AND_HEAD)
    for number, (_, block_type) in enumerate(blocks):
        theirs = timm_blocks[number]
        ours = f"block{number}"
        for position, (timm_conv, our_conv) in enumerate(block_type.items(), start=1):
            names.append((f"{theirs}.{timm_conv}.", f"{ours}_{our_conv}."))
            names.append((f"{theirs}.bn{position}.", f"{ours}_{our_conv}_bn."))
        names.append((f"{theirs}.se.conv_*.", f"{ours}_se_*."))
    return names
