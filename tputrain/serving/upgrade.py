"""Converts an export's description (its tputrain.json) to the current format.

Each format's upgrade function adds the keys that the format introduced, with the values that
describe older exports. The code that uses a description can therefore read every key, and never
looks at the version.
"""

from __future__ import annotations

from typing import Any

FORMAT_VERSION = 6

Description = dict[str, Any]

# A file leaves these keys out where they do not apply.
_OPTIONAL = {
    # These are for an export of a run, and not for one of published weights.
    "run_id": None,
    "step": None,
    "weights": None,
    "data_set_id": None,
    "chosen_on": None,
    "probe": False,
    # These are for the flags of `tputrain export`.
    "tta": False,
    "temperature": None,
    "flag_classes": None,
    "fitted_on": None,
    # These are limitations of older model files. Only the upgrade functions set them.
    "tflite_lacks_embeddings": False,
    "saved_model_enlarges_strips": False,
    "onnx_int8_can_overflow": False,
}


def upgrade(stored: Description) -> Description:
    """Returns a copy in the current format, with the optional keys filled in."""
    description = dict(stored)
    while description["format_version"] < FORMAT_VERSION:
        version = description["format_version"] + 1
        added = _UPGRADES[version](description)
        description = {**added, **description, "format_version": version}
    return _OPTIONAL | description


def _added_in_format_2(description: Description) -> Description:
    return {"pixel_range": None}


def _added_in_format_3(description: Description) -> Description:
    return {
        **_preprocessing_before_format_3(description["preprocessing"], description["image_size"]),
        "quantize": None,
        # None means unknown: these two were not recorded, and follow from no other key.
        "loss_type": None,
        "multi_label": None,
        "tflite_lacks_embeddings": True,
    }


def _preprocessing_before_format_3(family: str, size: int) -> Description:
    """Returns the preprocessing parameters of an export that stored only its family's name."""
    added: Description = {
        "whole_image": family in ("small", "finetune") or (family == "default" and size >= 320),
        "crop_pct": None,
        "crop_first": None,
        "crop_rounding": None,
        "interpolation": "bilinear" if family in ("default", "finetune") else "bicubic",
        "antialias": family in ("timm", "small"),
        "half_pixel_centers": family != "legacy",
    }
    if family == "timm":
        # Its crop_pct was a setting of the run, so it stays unknown.
        added["crop_first"] = False
        added["crop_rounding"] = "half_even"
    elif not added["whole_image"]:
        added["crop_pct"] = size / (size + 32)
        added["crop_first"] = True
        added["crop_rounding"] = "up" if family == "legacy" else "down"
    return added


def _added_in_format_4(description: Description) -> Description:
    return {
        "crop_mode": None if description["whole_image"] else "center",
        # A SavedModel contains the resizing code of the release that wrote it.
        "saved_model_enlarges_strips": (
            description["preprocessing"] in ("timm", "transformers", "small")
        ),
    }


def _added_in_format_5(description: Description) -> Description:
    return {"bands": None, "in_channels": 3}


def _added_in_format_6(description: Description) -> Description:
    return {"onnx_int8_can_overflow": description["quantize"] == "int8"}


_UPGRADES = {
    2: _added_in_format_2,
    3: _added_in_format_3,
    4: _added_in_format_4,
    5: _added_in_format_5,
    6: _added_in_format_6,
}
