"""The `model` section of the config: all that building a model needs."""

from __future__ import annotations

from dataclasses import dataclass

from hparams.keys import CLASSES, FRACTION, POSITIVE, SIZE, key

_MULTIPLIER = "(0, 100]"
_WIDTH = "(0, 65536]"
ACTIVATIONS = (
    *("silu", "swish", "silu_native", "hswish", "relu", "relu6"),
    *("elu", "leaky_relu", "selu", "mish", "gelu"),
)


@dataclass(frozen=True)
class ModelConfig:
    model_name: str = key("efficientnetv2-b0", "A model's name, or `FILE.py[:FUNCTION]`.")
    num_classes: int = key(1000, "Follows `data.num_classes`.", within=CLASSES)
    normalization: str = key(
        "centered",
        "How pixels become the model's input: `centered` is (x - 128) / 128; "
        "`caffe`, `tf` and `torch` are as in Keras; `none` leaves 0 to 255.",
        choices=("centered", "caffe", "tf", "torch", "none"),
    )
    data_format: str = key(
        "channels_last", "Layout inside the model.", choices=("channels_last", "channels_first")
    )
    bn_type: str | None = key(
        None,
        "Batch norm over a group of replicas (unset, or `tpu_bn`), over each replica alone "
        "(`local`), or group norm (`gn`).",
        choices=("tpu_bn", "local", "gn"),
    )
    bn_group_size: int = key(8, "The most TPU cores that share batch statistics.", within=POSITIVE)
    bn_momentum: float = key(0.9, "Decay of the moving statistics.", within=FRACTION)
    bn_epsilon: float = key(1e-3, "Added to the variance.", within=POSITIVE)
    gn_groups: int = key(8, "Groups of group norm.", within=POSITIVE)
    act_fn: str = key("silu", "Activation.", choices=ACTIVATIONS)
    dropout_rate: float | None = key(None, "Dropout before the classifier.", within=FRACTION)
    conv_dropout: float | None = key(
        None, "Dropout inside EfficientNet and DenseNet blocks.", within=FRACTION
    )
    survival_prob: float = key(0.8, "Stochastic depth of the last block.", within="(0, 1]")
    headbias: float | None = key(None, "Initial classifier bias.")
    width_coefficient: float | None = key(None, "Width multiplier.", within=_MULTIPLIER)
    depth_coefficient: float | None = key(
        None, "EfficientNet depth multiplier.", within=_MULTIPLIER
    )
    blocks_args: tuple[str, ...] | None = key(
        None,
        "EfficientNet stages, such as `r2_k3_s2_e4_i16_o32_c1` or `r3_k3_s2_e4_i48_o96_se0.25`.",
    )
    feature_size: int = key(1280, "EfficientNet head width, before scaling.", within=_WIDTH)
    depth_divisor: int = key(8, "EfficientNet widths are multiples of this.", within=_WIDTH)
    min_depth: int = key(8, "EfficientNet's smallest width.", within=_WIDTH)
    rounding_guard: bool = key(
        False, "Round an EfficientNet width up where rounding down would lose over 10%."
    )
    local_pooling: bool = key(False, "Accepted for upstream's sake; both poolings are one mean.")
    growth_rate: int = key(32, "Channels that a DenseNet layer adds.", within=_WIDTH)
    bottleneck: bool = key(True, "Whether a DenseNet layer starts with a 1x1 convolution.")
    widths: tuple[int, ...] | None = key(
        None, "Channels of each stage of ConvNeXt or airbench, or of a ViT.", within=_WIDTH
    )
    depths: tuple[int, ...] | None = key(
        None, "Blocks of each ConvNeXt stage, or of a ViT.", within="(0, 1000]"
    )
    num_heads: int = key(12, "A ViT's attention heads.", within=POSITIVE)
    patch_size: int | None = key(None, "Side of a ViT's patches, in pixels.", within=SIZE)
    position_grid: int = key(
        14, "Side of the grid on which a ViT keeps its position embeddings.", within="(0, 1024]"
    )
    position_antialias: bool = key(
        True, "Resize them with antialiasing, as timm does; otherwise as transformers does."
    )
    num_registers: int = key(0, "A ViT's register tokens.", within="[0, 1024]")
    pooling: str = key(
        "token",
        "What a ViT's classifier reads: the class token, the patches' mean, or both.",
        choices=("token", "mean", "token_and_mean"),
    )
    layer_scale: float | None = key(
        None, "Initial layer scale of ViT and ConvNeXt; unset is none.", within=POSITIVE
    )
    ln_epsilon: float = key(1e-6, "Added to the variance in layer norm.", within=POSITIVE)
