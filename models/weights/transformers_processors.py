"""Reads the settings of a transformers image processor into our preprocessing keys."""

from __future__ import annotations

import math
from typing import Any

from hparams.errors import UserError, warn
from hparams.overrides import Overrides
from models.weights import torch_weights
from tpu_utils import hub, storage

_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {"image_mean": [0.4815, 0.4578, 0.4082], "image_std": [0.2686, 0.2613, 0.2758]}
# What each class does where the file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {**_HALF, "resample": 2, "size": 224},
    "DeiT": {**_HALF, "resample": 3, "size": 256, "do_center_crop": True, "crop_size": 224},
    "Bit": {**_CLIP, "resample": 3, "size": 224, "do_center_crop": True, "crop_size": 224},
    "ConvNext": {**_HALF, "resample": 3, "size": 384, "crop_pct": 0.875},
}
_KEEP_SHAPE = ("Bit", "ConvNext")  # A lone number is their short side, and the others' square.
_LIMITS = ("longest_edge", "max_height", "max_width")
_CONVNEXT_SQUASHES_FROM = 384
# By model_type: its processor, and the settings that its best-known weights were published with.
_PUBLISHED: dict[str, tuple[str, dict[str, Any]]] = {
    "vit": ("ViT", {}),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), ("Bit", {**_IMAGENET, "size": 256})),
    **dict.fromkeys(("convnext", "resnet"), ("ConvNext", {**_IMAGENET, "size": 224})),
}


def read(folder: str, config: dict[str, Any]) -> Overrides:
    path, (kind, published) = storage.join(folder, hub.PROCESSOR), _PUBLISHED[config["model_type"]]
    if storage.exists(path):
        given = storage.read_json(path)
    else:
        warn(
            f"There is no {path}, so taking what is usual for a {config['model_type']}.",
            code="no_preprocessor_config",
        )
        given = {"size": config.get("image_size"), **published}
    named = given.get("image_processor_type") or given.get("feature_extractor_type") or kind
    kind = named.removesuffix("Fast").removesuffix("Pil")
    kind = kind.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    if kind not in _DEFAULTS:
        raise _not_built(path, f"names {named}")
    settings = _DEFAULTS[kind] | {key: value for key, value in given.items() if value is not None}
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if not settings.get(key, True):
            raise _not_built(path, f"turns {key} off")
    if settings.get("do_pad") and "pad_size" in settings:
        raise _not_built(path, f"pads to {settings['pad_size']}")
    if not math.isclose(settings.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
        raise _not_built(path, f"has the rescale_factor {settings['rescale_factor']}")
    if settings["resample"] not in _FILTERS:
        raise _not_built(path, f"has the resample {settings['resample']}")
    moments = settings["image_mean"], settings["image_std"]
    return {
        "model.normalization": torch_weights.normalization(*moments),
        "data.preprocessing": "transformers",
        "data.interpolation": _FILTERS[settings["resample"]],
        **_geometry(kind, settings, path),
    }


def _geometry(kind: str, settings: dict[str, Any], path: str) -> Overrides:
    size = settings["size"]
    side = _side(size, path)
    keeps_shape = "shortest_edge" in size if isinstance(size, dict) else kind in _KEEP_SHAPE
    if kind == "ConvNext":
        if side < _CONVNEXT_SQUASHES_FROM:
            return {"eval.isize": side, "data.crop_pct": settings["crop_pct"]}
        keeps_shape = False
    crop = _side(settings["crop_size"], path) if settings.get("do_center_crop") else None
    if not keeps_shape and crop in (None, side):
        return {"eval.isize": side, "data.whole_image": True}
    if crop and crop <= side:
        # The short side is worked out again from this share, and rounded down.
        share = crop / side if math.floor(crop / (crop / side)) == side else crop / (side + 0.001)
        mode = "center" if keeps_shape else "squash"
        return {"eval.isize": crop, "data.crop_pct": share, "data.crop_mode": mode}
    raise _not_built(path, f"resizes to {size} and crops to {crop}")


def _side(size: int | dict[str, int], path: str) -> int:
    if isinstance(size, dict) and any(map(size.get, _LIMITS)):
        raise _not_built(path, f"has the size {size}, which limits the longer side")
    sides = set(size.values()) - {None} if isinstance(size, dict) else {size}
    if len(sides) != 1:
        raise _not_built(path, f"has the size {size}, which is no square")
    return sides.pop()


def _not_built(path: str, what: str) -> UserError:
    return UserError(
        f"{path} {what}, and that preprocessing is not built here. Use other weights, or a copy of "
        "these without that file, which gets the preprocessing that is usual for the model.",
        code="unsupported_preprocessing",
    )
