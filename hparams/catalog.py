"""Holds the model sizes, costs and known pretrained weights that `tputrain models` lists."""

from __future__ import annotations

from typing import NamedTuple

from hparams import architectures
from hparams.config import EvalConfig

# For each model: millions of parameters (with 1,000 classes, batch norm statistics included), and
# GMACs (billions of multiply-adds) for one image at the default size. The tests check both.
SIZES: dict[str, tuple[float, float]] = {
    "efficientnetv2-b0": (7.2, 0.718),
    "efficientnetv2-b1": (8.21, 1.2),
    "efficientnetv2-b2": (10.2, 1.7),
    "efficientnetv2-b3": (14.5, 3.01),
    "efficientnetv2-s": (21.6, 8.37),
    "efficientnetv2-m": (54.4, 24.6),
    "efficientnetv2-l": (119, 56.1),
    "efficientnetv2-xl": (209, 93.4),
    "efficientnet-b0": (5.33, 0.386),
    "efficientnet-b1": (7.86, 0.687),
    "efficientnet-b2": (9.18, 0.994),
    "efficientnet-b3": (12.3, 1.76),
    "efficientnet-b4": (19.5, 4.39),
    "efficientnet-b5": (30.6, 10.3),
    "efficientnet-b6": (43.3, 19.1),
    "efficientnet-b7": (66.7, 37.7),
    "efficientnet-b8": (87.8, 62.6),
    "efficientnet-l2": (481, 476),
    "resnet18": (11.7, 1.81),
    "resnet34": (21.8, 3.66),
    "resnet50": (25.6, 4.09),
    "resnet101": (44.7, 7.8),
    "resnet152": (60.3, 11.5),
    "densenet121": (8.06, 2.83),
    "densenet169": (14.3, 3.36),
    "densenet201": (20.2, 4.29),
    "vit-tiny-patch14": (5.69, 1.7),
    "vit-tiny-patch16": (5.72, 1.25),
    "vit-tiny-patch32": (6.13, 0.306),
    "vit-small-patch14": (22, 6.12),
    "vit-small-patch16": (22.1, 4.6),
    "vit-small-patch32": (22.9, 1.14),
    "vit-base-patch14": (86.5, 23.2),
    "vit-base-patch16": (86.6, 17.6),
    "vit-base-patch32": (88.2, 4.41),
    "vit-large-patch14": (304, 81),
    "vit-large-patch16": (304, 61.6),
    "vit-large-patch32": (307, 15.4),
    "dinov2-small": (22.4, 6.12),
    "dinov2-base": (87.3, 23.2),
    "dinov2-large": (305, 81),
    "dinov2-small-reg": (22.4, 6.23),
    "dinov2-base-reg": (87.4, 23.5),
    "dinov2-large-reg": (305, 82.3),
    "siglip-base-patch16": (93.7, 17.8),
    "siglip-large-patch16": (317, 61.9),
    "convnext-tiny": (28.6, 4.46),
    "convnext-small": (50.2, 8.68),
    "convnext-base": (88.6, 15.4),
    "convnext-large": (198, 34.4),
    "mobilenet": (4.25, 0.569),
    "mobilenetv3-small": (2.55, 0.0565),
    "mobilenetv3-large": (5.51, 0.217),
    "nasnetmobile": (5.33, 0.564),
    "airbench": (0.626, 0.0298),
    "resnet9": (1.12, 0.0539),
    "toy": (0.0185, 0.000145),
}


def default_size(model_name: str) -> int:
    """Returns the model's default image size for evaluation."""
    return architectures.defaults(model_name).get("eval.isize", EvalConfig.isize)


class Weights(NamedTuple):
    """Published weights that --init_from can load."""

    location: str
    model_name: str
    image_size: int
    gmacs: float  # At `image_size`.
    num_classes: int
    trained_on: str
    # Whether our outputs were compared with the publisher's for this file, not only its format.
    verified: bool = False
    licence: str = "Apache-2.0"  # As its publisher gives it.


SIGLIP = "hf://google/siglip-base-patch16-224"
_1K = "ImageNet-1k"
_21K = "ImageNet-21k, then 1k"
_LVD = "LVD-142M, no labels"
_AUGREG = "hf://timm/vit_{}_patch16_224.augreg_in21k_ft_in1k"
WEIGHTS = (
    Weights("hf://facebook/dinov2-small", "dinov2-small", 224, 6.12, 0, _LVD, verified=True),
    Weights(
        "hf://google/vit-base-patch16-224", "vit-base-patch16", 224, 17.6, 1000, _21K, verified=True
    ),
    Weights(SIGLIP, "siglip-base-patch16", 224, 17.8, 0, "WebLI captions", verified=True),
    Weights("hf://microsoft/resnet-50", "resnet50", 224, 4.09, 1000, _1K, verified=True),
    Weights("hf://timm/resnet18.a1_in1k", "resnet18", 224, 1.81, 1000, _1K, verified=True),
    Weights("hf://timm/resnet50.a1_in1k", "resnet50", 224, 4.09, 1000, _1K, verified=True),
    Weights(
        "hf://timm/mobilenetv3_small_100.lamb_in1k",
        "mobilenetv3-small",
        224,
        0.0565,
        1000,
        _1K,
        verified=True,
    ),
    Weights(
        "hf://timm/efficientnet_b0.ra_in1k", "efficientnet-b0", 224, 0.386, 1000, _1K, verified=True
    ),
    Weights("hf://timm/mobilenetv3_large_100.ra_in1k", "mobilenetv3-large", 224, 0.217, 1000, _1K),
    Weights(
        "hf://timm/vit_small_patch14_reg4_dinov2.lvd142m", "dinov2-small-reg", 518, 46.9, 0, _LVD
    ),
    Weights("hf://timm/vit_base_patch14_dinov2.lvd142m", "dinov2-base", 518, 152, 0, _LVD),
    Weights("hf://timm/vit_large_patch14_dinov2.lvd142m", "dinov2-large", 518, 507, 0, _LVD),
    Weights(_AUGREG.format("tiny"), "vit-tiny-patch16", 224, 1.25, 1000, _21K),
    Weights(_AUGREG.format("small"), "vit-small-patch16", 224, 4.6, 1000, _21K),
    Weights(_AUGREG.format("large"), "vit-large-patch16", 224, 61.6, 1000, _21K),
    Weights("hf://timm/convnext_tiny.fb_in22k_ft_in1k", "convnext-tiny", 224, 4.46, 1000, _21K),
    Weights("hf://timm/convnext_base.fb_in22k_ft_in1k", "convnext-base", 224, 15.4, 1000, _21K),
    Weights("hf://timm/tf_efficientnetv2_b0.in1k", "efficientnetv2-b0", 192, 0.528, 1000, _1K),
    Weights(
        "hf://timm/tf_efficientnetv2_s.in21k_ft_in1k", "efficientnetv2-s", 300, 5.31, 1000, _21K
    ),
    Weights("hf://timm/densenet121.ra_in1k", "densenet121", 224, 2.83, 1000, _1K),
)
