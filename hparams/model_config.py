"""The `model` section of the config: all that building a model needs."""

from __future__ import annotations

from dataclasses import dataclass

from hparams.keys import (
    ARCHITECTURE,
    CLASSES,
    FRACTION,
    LEARNING,
    NOTHING,
    POSITIVE,
    SIZE,
    TRAINING,
    key,
)

_MULTIPLIER = "(0, 100]"
_WIDTH = "(0, 65536]"
ACTIVATIONS = (
    *("silu", "swish", "silu_native", "hswish", "relu", "relu6"),
    *("elu", "leaky_relu", "selu", "mish", "gelu"),
)


@dataclass(frozen=True)
class ModelConfig:
    model_name: str = key(
        "efficientnetv2-b0", "A model's name, or `FILE.py[:FUNCTION]`.", affects=ARCHITECTURE
    )
    num_classes: int = key(1000, "Follows `data.num_classes`.", affects=LEARNING, within=CLASSES)
    normalization: str = key(
        "centered",
        "How pixels become the model's input: `centered` is (x - 128) / 128; "
        "`caffe`, `tf` and `torch` are as in Keras; `none` leaves 0 to 255.",
        affects=ARCHITECTURE,
        choices=("centered", "caffe", "tf", "torch", "none"),
    )
    data_format: str = key(
        "channels_last",
        "Layout inside the model.",
        affects=NOTHING,
        choices=("channels_last", "channels_first"),
    )
    bn_type: str | None = key(
        None,
        "Batch norm over a group of replicas (unset, or `tpu_bn`), over each replica alone "
        "(`local`), or group norm (`gn`).",
        affects=ARCHITECTURE,
        choices=("tpu_bn", "local", "gn"),
    )
    bn_group_size: int = key(
        8, "The most TPU cores that share batch statistics.", affects=TRAINING, within=POSITIVE
    )
    bn_momentum: float = key(
        0.9, "Decay of the moving statistics.", affects=TRAINING, within=FRACTION
    )
    bn_epsilon: float = key(1e-3, "Added to the variance.", affects=ARCHITECTURE, within=POSITIVE)
    gn_groups: int = key(8, "Groups of group norm.", affects=ARCHITECTURE, within=POSITIVE)
    act_fn: str = key("silu", "Activation.", affects=ARCHITECTURE, choices=ACTIVATIONS)
    dropout_rate: float | None = key(
        None, "Dropout before the classifier.", affects=TRAINING, within=FRACTION
    )
    conv_dropout: float | None = key(
        None, "Dropout inside EfficientNet and DenseNet blocks.", affects=TRAINING, within=FRACTION
    )
    survival_prob: float = key(
        0.8, "Stochastic depth of the last block.", affects=TRAINING, within="(0, 1]"
    )
    headbias: float | None = key(None, "Initial classifier bias.", affects=ARCHITECTURE)
    width_coefficient: float | None = key(
        None, "Width multiplier.", affects=ARCHITECTURE, within=_MULTIPLIER
    )
    depth_coefficient: float | None = key(
        None, "EfficientNet depth multiplier.", affects=ARCHITECTURE, within=_MULTIPLIER
    )
    blocks_args: tuple[str, ...] | None = key(
        None,
        "EfficientNet stages, such as `r2_k3_s2_e4_i16_o32_c1` or `r3_k3_s2_e4_i48_o96_se0.25`.",
        affects=ARCHITECTURE,
    )
    feature_size: int = key(
        1280, "EfficientNet head width, before scaling.", affects=ARCHITECTURE, within=_WIDTH
    )
    depth_divisor: int = key(
        8, "EfficientNet widths are multiples of this.", affects=ARCHITECTURE, within=_WIDTH
    )
    min_depth: int = key(8, "EfficientNet's smallest width.", affects=ARCHITECTURE, within=_WIDTH)
    rounding_guard: bool = key(
        False,
        "Round an EfficientNet width up where rounding down would lose over 10%.",
        affects=ARCHITECTURE,
    )
    growth_rate: int = key(
        32, "Channels that a DenseNet layer adds.", affects=ARCHITECTURE, within=_WIDTH
    )
    bottleneck: bool = key(
        True, "Whether a DenseNet layer starts with a 1x1 convolution.", affects=ARCHITECTURE
    )
    widths: tuple[int, ...] | None = key(
        None,
        "Channels of each stage of ConvNeXt or airbench, or of a ViT.",
        affects=ARCHITECTURE,
        within=_WIDTH,
    )
    depths: tuple[int, ...] | None = key(
        None,
        "Blocks of each ConvNeXt stage, or of a ViT.",
        affects=ARCHITECTURE,
        within="(0, 1000]",
    )
    num_heads: int = key(12, "A ViT's attention heads.", affects=ARCHITECTURE, within=POSITIVE)
    patch_size: int | None = key(
        None, "Side of a ViT's patches, in pixels.", affects=ARCHITECTURE, within=SIZE
    )
    position_grid: int = key(
        14,
        "Side of the grid on which a ViT keeps its position embeddings.",
        affects=ARCHITECTURE,
        within="(0, 1024]",
    )
    position_antialias: bool = key(
        True,
        "Resize them with antialiasing, as timm does; otherwise as transformers does.",
        affects=ARCHITECTURE,
    )
    num_registers: int = key(
        0, "A ViT's register tokens.", affects=ARCHITECTURE, within="[0, 1024]"
    )
    pooling: str = key(
        "token",
        "What a ViT's classifier reads: the class token, the patches' mean, or both.",
        affects=ARCHITECTURE,
        choices=("token", "mean", "token_and_mean"),
    )
    layer_scale: float | None = key(
        None,
        "Initial layer scale of ViT and ConvNeXt; unset is none.",
        affects=ARCHITECTURE,
        within=POSITIVE,
    )
    ln_epsilon: float = key(
        1e-6, "Added to the variance in layer norm.", affects=ARCHITECTURE, within=POSITIVE
    )
