"""The `model` section of the config: everything that is needed to build a model."""

from __future__ import annotations

from dataclasses import dataclass

from hparams.keys import (
    ARCHITECTURE,
    FRACTION,
    LEARNING,
    NOTHING,
    NUM_CLASSES_RANGE,
    POSITIVE,
    SIZE_RANGE,
    TRAINING,
    Affects,
    key,
)

_MULTIPLIER_RANGE = "(0, 100]"
_WIDTH_RANGE = "(0, 65536]"
ACTIVATIONS = (
    "silu",
    "swish",
    "silu_native",
    "hswish",
    "relu",
    "relu6",
    "elu",
    "leaky_relu",
    "selu",
    "mish",
    "gelu",
)


@dataclass(frozen=True)
class ModelConfig:
    model_name: str = key(
        "efficientnetv2-b0",
        "A built-in model's name, or your own model as `FILE.py[:FUNCTION]`.",
        affects=ARCHITECTURE,
    )
    num_classes: int = key(
        1000,
        "Number of outputs. It is set from `data.num_classes`.",
        affects=LEARNING,
        within=NUM_CLASSES_RANGE,
    )
    in_channels: int = key(
        3,
        "Channels of the model's input: 3 for colour, or 1 for grey, to which every image is then "
        "converted.",
        affects=ARCHITECTURE | Affects.EXPORT,
        within="[1, 3]",
    )
    normalization: str = key(
        "centered",
        "How pixel values are normalised. `centered` is (x - 128) / 128. `caffe`, `tf` and "
        "`torch` are as in Keras. `none` leaves them at 0 to 255.",
        affects=ARCHITECTURE,
        choices=("centered", "caffe", "tf", "torch", "none"),
    )
    data_format: str = key(
        "channels_last",
        "Tensor layout inside the model.",
        affects=NOTHING,
        choices=("channels_last", "channels_first"),
    )
    bn_type: str | None = key(
        None,
        "Normalisation layer. Unset or `tpu_bn` is batch norm synchronised over a group of "
        "replicas, `local` is batch norm on each replica alone, and `gn` is group norm.",
        affects=ARCHITECTURE,
        choices=("tpu_bn", "local", "gn"),
    )
    bn_group_size: int = key(
        8,
        "Maximum number of TPU cores that share batch norm statistics.",
        affects=TRAINING,
        within=POSITIVE,
    )
    bn_momentum: float = key(
        0.9, "Momentum of batch norm's moving mean and variance.", affects=TRAINING, within=FRACTION
    )
    bn_epsilon: float = key(1e-3, "Batch norm's epsilon.", affects=ARCHITECTURE, within=POSITIVE)
    gn_groups: int = key(
        8, "Number of groups in group norm.", affects=ARCHITECTURE, within=POSITIVE
    )
    act_fn: str = key("silu", "Activation function.", affects=ARCHITECTURE, choices=ACTIVATIONS)
    padding: str = key(
        "same",
        "How EfficientNet and MobileNetV3 pad at stride 2. `same` is TensorFlow's way, and "
        "`symmetric` is PyTorch's.",
        affects=ARCHITECTURE,
        choices=("same", "symmetric"),
    )
    dropout_rate: float | None = key(
        None, "Dropout rate before the classifier.", affects=TRAINING, within=FRACTION
    )
    conv_dropout: float | None = key(
        None,
        "Dropout rate inside EfficientNet and DenseNet blocks.",
        affects=TRAINING,
        within=FRACTION,
    )
    survival_prob: float = key(
        0.8,
        "Stochastic depth: the probability that the last block is kept (1 - drop path rate).",
        affects=TRAINING,
        within="(0, 1]",
    )
    headbias: float | None = key(
        None, "Initial value of the classifier's bias.", affects=ARCHITECTURE
    )
    width_coefficient: float | None = key(
        None, "Width multiplier.", affects=ARCHITECTURE, within=_MULTIPLIER_RANGE
    )
    depth_coefficient: float | None = key(
        None, "EfficientNet depth multiplier.", affects=ARCHITECTURE, within=_MULTIPLIER_RANGE
    )
    blocks_args: tuple[str, ...] | None = key(
        None,
        "EfficientNet stages, such as `r2_k3_s2_e4_i16_o32_c1` or `r3_k3_s2_e4_i48_o96_se0.25`.",
        affects=ARCHITECTURE,
    )
    feature_size: int = key(
        1280,
        "Channels of EfficientNet's last convolution, before the width multiplier.",
        affects=ARCHITECTURE,
        within=_WIDTH_RANGE,
    )
    depth_divisor: int = key(
        8, "EfficientNet widths are multiples of this.", affects=ARCHITECTURE, within=_WIDTH_RANGE
    )
    min_depth: int = key(
        8, "EfficientNet's smallest width.", affects=ARCHITECTURE, within=_WIDTH_RANGE
    )
    rounding_guard: bool = key(
        False,
        "Round an EfficientNet width up where rounding down would lose over 10%.",
        affects=ARCHITECTURE,
    )
    growth_rate: int = key(
        32, "Channels that each DenseNet layer adds.", affects=ARCHITECTURE, within=_WIDTH_RANGE
    )
    bottleneck: bool = key(
        True, "Whether a DenseNet layer starts with a 1x1 convolution.", affects=ARCHITECTURE
    )
    widths: tuple[int, ...] | None = key(
        None,
        "Channels in each stage of ConvNeXt or airbench, or a ViT's embedding size.",
        affects=ARCHITECTURE,
        within=_WIDTH_RANGE,
    )
    depths: tuple[int, ...] | None = key(
        None,
        "Number of blocks in each stage of ConvNeXt, or in a ViT.",
        affects=ARCHITECTURE,
        within="(0, 1000]",
    )
    num_heads: int = key(
        12, "Number of attention heads in a ViT.", affects=ARCHITECTURE, within=POSITIVE
    )
    patch_size: int | None = key(
        None, "A ViT's patch size, in pixels.", affects=ARCHITECTURE, within=SIZE_RANGE
    )
    position_grid: int = key(
        14,
        "A ViT stores position embeddings for a square grid with this many patches on a side.",
        affects=ARCHITECTURE,
        within="(0, 1024]",
    )
    position_antialias: bool = key(
        True,
        "Resize a ViT's position embeddings with antialiasing, as timm does. transformers does "
        "not.",
        affects=ARCHITECTURE,
    )
    num_registers: int = key(
        0, "Number of register tokens in a ViT.", affects=ARCHITECTURE, within="[0, 1024]"
    )
    pooling: str = key(
        "token",
        "What the classifier reads. For a ViT: the class token, the mean of the patch tokens, or "
        "both. SigLIP has its own pooled token, or the mean. Other models pool their last feature "
        "map. With `attention`, for any built-in model, each class also attends to the patches "
        "that show it.",
        affects=ARCHITECTURE,
        choices=("token", "mean", "token_and_mean", "attention"),
    )
    layer_scale: float | None = key(
        None,
        "Initial value of LayerScale in ViT and ConvNeXt. Unset means no LayerScale.",
        affects=ARCHITECTURE,
        within=POSITIVE,
    )
    ln_epsilon: float = key(1e-6, "Layer norm's epsilon.", affects=ARCHITECTURE, within=POSITIVE)
