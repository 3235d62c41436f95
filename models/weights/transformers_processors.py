"""Converts the settings of a transformers image processor to our config keys, and back."""

from __future__ import annotations

import math
from typing import Any

from hparams import Config
from hparams.errors import UserError, warn
from hparams.overrides import Overrides
from models.weights import torch_weights
from tpu_utils import hub, storage

_INTERPOLATIONS = {2: "bilinear", 3: "bicubic"}  # `resample` holds Pillow's number for the filter.
_HALF_MEAN_STD = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET_MEAN_STD = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP_MEAN_STD = {"image_mean": [0.4815, 0.4578, 0.4082], "image_std": [0.2686, 0.2613, 0.2758]}
# The default settings of each processor class that is supported.
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {**_HALF_MEAN_STD, "resample": 2, "size": 224},
    "Siglip": {**_HALF_MEAN_STD, "resample": 3, "size": 224},
    "DeiT": {
        **_HALF_MEAN_STD,
        "resample": 3,
        "size": 256,
        "do_center_crop": True,
        "crop_size": 224,
    },
    "Bit": {**_CLIP_MEAN_STD, "resample": 3, "size": 224, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {**_HALF_MEAN_STD, "resample": 3, "size": 384, "crop_pct": 0.875},
}
# For these processors a single number as `size` is the shorter side. For others it is a square.
_SIZE_IS_SHORTER_SIDE = ("Bit", "ConvNext")
_LONGER_SIDE_LIMITS = ("longest_edge", "max_height", "max_width")
# From this size on, ConvNeXt's processor resizes to a square and does not crop.
_CONVNEXT_NO_CROP_SIZE = 384
# For each model_type, the processor and the settings of its best-known published weights.
_USUAL_PROCESSORS: dict[str, tuple[str, dict[str, Any]]] = {
    "vit": ("ViT", {}),
    "siglip": ("Siglip", {}),
    "dinov2": ("Bit", {**_IMAGENET_MEAN_STD, "size": 256}),
    "dinov2_with_registers": ("Bit", {**_IMAGENET_MEAN_STD, "size": 256}),
    "convnext": ("ConvNext", {**_IMAGENET_MEAN_STD, "size": 224}),
    "resnet": ("ConvNext", {**_IMAGENET_MEAN_STD, "size": 224}),
}


def preprocessing_overrides(folder: str, config: dict[str, Any]) -> Overrides:
    """Returns the config keys that reproduce the image processor that is saved in `folder`."""
    path = storage.join(folder, hub.PROCESSOR)
    processor, settings = _read_settings(path, config)
    _check_supported(settings, path)
    normalization = torch_weights.normalization(settings["image_mean"], settings["image_std"])
    return {
        "model.normalization": normalization,
        "data.preprocessing": "transformers",
        "data.interpolation": _INTERPOLATIONS[settings["resample"]],
        **_resize_and_crop_overrides(processor, settings, path),
    }


def settings_for(config: Config) -> dict[str, Any]:
    """The inverse of `preprocessing_overrides`: returns the content of the processor's file."""
    data = config.data
    size = config.eval_shape.width
    resize_to = size if data.whole_image else math.floor(size / data.crop_pct)
    keeps_aspect_ratio = data.crop_mode == "center" and not data.whole_image
    mean, std = torch_weights.mean_and_std(config.model.normalization)
    filters = {name: number for number, name in _INTERPOLATIONS.items()}
    return {
        "image_processor_type": "BitImageProcessor",  # It takes both kinds of `size`.
        "do_convert_rgb": True,
        "size": {"shortest_edge": resize_to} if keeps_aspect_ratio else _square(resize_to),
        "resample": filters[data.interpolation],
        "do_center_crop": not data.whole_image,
        "crop_size": _square(size),
        "image_mean": mean,
        "image_std": std,
    }


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _read_settings(path: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the processor's short name, such as "ViT", and its settings with their defaults."""
    model_type = config["model_type"]
    usual_processor, usual_settings = _USUAL_PROCESSORS[model_type]
    if storage.exists(path):
        saved = storage.read_json(path)
    else:
        warn(
            f"There is no {path}, so the usual preprocessing for a {model_type} model is assumed.",
            code="no_preprocessor_config",
        )
        saved = {"size": config.get("image_size"), **usual_settings}
    class_name = (
        saved.get("image_processor_type") or saved.get("feature_extractor_type") or usual_processor
    )
    processor = class_name
    for suffix in ("Fast", "Pil", "ImageProcessor", "FeatureExtractor"):
        processor = processor.removesuffix(suffix)
    if processor not in _PROCESSOR_DEFAULTS:
        raise _unsupported(path, f"uses the class {class_name}")
    return processor, torch_weights.fill_defaults(saved, _PROCESSOR_DEFAULTS[processor])


def _check_supported(settings: dict[str, Any], path: str) -> None:
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if not settings.get(key, True):
            raise _unsupported(path, f"turns {key} off")
    if settings.get("do_pad") and "pad_size" in settings:
        raise _unsupported(path, f"has the pad_size {settings['pad_size']}")
    if not math.isclose(settings.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
        raise _unsupported(path, f"has the rescale_factor {settings['rescale_factor']}")
    if settings["resample"] not in _INTERPOLATIONS:
        raise _unsupported(path, f"has the resample filter {settings['resample']}")


def _resize_and_crop_overrides(processor: str, settings: dict[str, Any], path: str) -> Overrides:
    size = settings["size"]
    resize_to = _single_size(size, path)
    if processor == "ConvNext":
        if resize_to < _CONVNEXT_NO_CROP_SIZE:
            return {"eval.isize": resize_to, "data.crop_pct": settings["crop_pct"]}
        keeps_aspect_ratio = False
    elif isinstance(size, dict):
        keeps_aspect_ratio = "shortest_edge" in size
    else:
        keeps_aspect_ratio = processor in _SIZE_IS_SHORTER_SIDE

    crop_size = None
    if settings.get("do_center_crop"):
        crop_size = _single_size(settings["crop_size"], path)
    if not keeps_aspect_ratio and crop_size in (None, resize_to):
        return {"eval.isize": resize_to, "data.whole_image": True}
    if not crop_size or crop_size > resize_to:
        raise _unsupported(path, f"resizes to {size} and crops to {crop_size}")
    return {
        "eval.isize": crop_size,
        "data.crop_pct": _crop_pct(crop_size, resize_to),
        "data.crop_mode": "center" if keeps_aspect_ratio else "squash",
    }


def _crop_pct(crop_size: int, resize_to: int) -> float:
    """Returns a crop_pct for which `floor(crop_size / crop_pct)` is exactly `resize_to`."""
    crop_pct = crop_size / resize_to
    if math.floor(crop_size / crop_pct) == resize_to:
        return crop_pct
    return crop_size / (resize_to + 0.001)  # Floating-point rounding made it one pixel too small.


def _single_size(size: int | dict[str, int], path: str) -> int:
    """Returns the number in a size such as 224, {"shortest_edge": 224} or a square's two sides."""
    if not isinstance(size, dict):
        return size
    if any(size.get(key) for key in _LONGER_SIDE_LIMITS):
        raise _unsupported(path, f"limits the longer side, with the size {size}")
    sides = set(size.values()) - {None}
    if len(sides) != 1:
        raise _unsupported(path, f"has the non-square size {size}")
    return sides.pop()


def _unsupported(path: str, reason: str) -> UserError:
    return UserError(
        f"{path} {reason}, which tputrain does not support. Use other weights, or copy these "
        "without that file to get the usual preprocessing for the model.",
        code="unsupported_preprocessing",
    )
