"""The square of an image that an export's model sees: described for clients, and made from that
description for the formats that take pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from hparams import Config, errors, overrides
from input_pipeline import cropping, preprocessing, resizing
from tputrain.data import images

_PYTORCH_ROUNDING = {"timm": "half_even", "transformers": "down"}
_ROUND = {"down": np.floor, "up": np.ceil, "half_even": np.rint}


def describe(config: Config) -> dict[str, Any]:
    """`preprocessing.for_evaluation`, in terms that need no knowledge of the families."""
    family, size = config.preprocessing, config.eval.isize
    crops, is_legacy = preprocessing.evaluation_crops(config), family == "legacy"
    if family in _PYTORCH_ROUNDING:
        share, rounding = config.data.crop_pct, _PYTORCH_ROUNDING[family]
        interpolation, mode = config.data.interpolation, config.data.crop_mode
    else:
        share, rounding = size / (size + cropping.CENTRE_MARGIN), "up" if is_legacy else "down"
        interpolation = "bicubic" if family in ("legacy", "small") else "bilinear"
        mode = "center"
    antialias = config.data.antialias or family in (*_PYTORCH_ROUNDING, "small")
    return {
        "image_size": size,
        "preprocessing": family,
        "whole_image": not crops,
        "crop_pct": share if crops else None,
        "crop_mode": mode if crops else None,
        "crop_first": family not in _PYTORCH_ROUNDING if crops else None,
        "crop_rounding": rounding if crops else None,
        "interpolation": interpolation,
        "antialias": antialias,
        "half_pixel_centers": antialias or not is_legacy,
        "pixel_range": config.data.pixel_range,
    }


class View:
    """From a file to uint8 [size, size, 3]. Any number of threads may call it at once."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        config = overrides.apply(Config(), settings(description))
        self._steps = describe(config)
        # Pillow is quicker at its own filters, and its rounding matters less than int8's.
        self._with_pillow = self._steps["antialias"] and description.get("quantize") == "int8"
        pixels = tf.TensorSpec([None, None, 3], tf.uint8)
        self._in_graph = tf.function(
            lambda image: preprocessing.for_evaluation(image, config), [pixels], autograph=False
        )

    def __call__(self, content: bytes) -> np.ndarray:
        image = images.upright(content, self._steps["pixel_range"])
        image = image if image.mode == "RGB" else image.convert("RGB")
        is_strip = max(image.size) > resizing.STRIP_ASPECT * min(image.size)
        if self._with_pillow and not is_strip:
            return np.asarray(self._by_pillow(image))
        return self._in_graph(np.asarray(image)).numpy()

    def _by_pillow(self, image: Image.Image) -> Image.Image:
        steps, sides = self._steps, np.array(image.size)
        size, method = steps["image_size"], Image.Resampling[steps["interpolation"].upper()]
        if steps["whole_image"]:
            return image.resize((size, size), method)
        rounded = _ROUND[steps["crop_rounding"]]
        if steps["crop_first"]:
            side = max(1, sides.min() * size // (size + cropping.CENTRE_MARGIN))
            corner = rounded((sides - side) / 2)
            return image.crop((*corner, *(corner + side))).resize((size, size), method)
        short_side = math.floor(size / steps["crop_pct"])
        if steps["crop_mode"] == "squash":
            scaled = np.array([short_side, short_side])
        else:
            scaled = sides * short_side // sides.min()
        # The part that would be kept after resizing, so that no other part need be resized.
        corner = rounded((scaled - size) / 2)
        box = (*(corner * sides / scaled), *((corner + size) * sides / scaled))
        return image.resize((size, size), method, box)


def settings(description: Mapping[str, Any]) -> dict[str, Any]:
    """The config keys that give the described view. Earlier releases described less."""
    if description["preprocessing"] in _PYTORCH_ROUNDING and "crop_pct" not in description:
        errors.warn(
            "This export does not record its crop, so its answers here may differ from those of "
            "its run. Export it again.",
            code="crop_not_recorded",
        )
    names = ("preprocessing", "crop_pct", "interpolation")
    stated = {f"data.{name}": description[name] for name in names if description.get(name)}
    return {
        "eval.isize": description["image_size"],
        "data.whole_image": description.get("whole_image", False),
        "data.pixel_range": description.get("pixel_range"),
        "data.antialias": description.get("antialias", False),
        "data.crop_mode": description.get("crop_mode") or "center",
        **stated,
    }
