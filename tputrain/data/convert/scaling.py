"""Settles which values are black and white, in arrays and in files of over 8 bits."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hparams.errors import UserError
from input_pipeline import pixel_range
from input_pipeline.manifest import Manifest, Settings
from input_pipeline.pixel_range import Levels, PixelRange
from tputrain.data import images
from tputrain.data.convert import table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.stores import Arrays, Store

_log = logging.getLogger(__name__)
_PLAIN_RANGES = ((0, 1), (0, 255))
_OVERSHOOT = 0.1  # Of the range. Resampling takes values a little past its ends.
_MAX_DARK_UINT8 = 17


class Scaling(NamedTuple):
    scale: PixelRange | None = None
    scales_uint8: bool = False  # Only if nothing else could be meant.
    is_inherited: bool = False  # Whether runs take the range, and apply it to the files they serve.


def of_folder(
    written: Manifest, kept: Settings, stated: PixelRange | None, stores: list[Store]
) -> PixelRange | None:
    """Returns the range with which a converted folder is extended, if it has one."""
    types = _array_types(stores)
    ends = kept.scale if types else written.pixel_range
    scale = (ends[0], ends[1]) if ends else None
    if stated and scale and stated != scale:
        raise UserError(
            f"The folder has --pixel_range={scale[0]:.10g},{scale[1]:.10g}, and a data set takes "
            "one. Leave the flag out, or convert all the images into a new folder.",
            code="pixel_range_mismatch",
        )
    return None if types == {np.dtype("uint8")} and not kept.scales_uint8 else scale


def choose_range(
    found: pa.Table,
    levels: Mapping[int, Levels],
    stores: list[Store],
    stated: PixelRange | None,
    earlier_range: PixelRange | None,
) -> Scaling:
    """Chooses the values that mean black and white, for all images alike.

    `levels` maps a row of `found` to that image's lowest and highest values.
    """
    types = _array_types(stores)
    are_uint8 = types == {np.dtype("uint8")}
    levels_by_name = _by_name(found, levels, stores, with_uint8=are_uint8)
    if not levels_by_name:
        return Scaling()
    overall = pixel_range.overall(levels_by_name.values())
    if are_uint8 and not (stated or earlier_range):
        if overall.least < overall.most <= _MAX_DARK_UINT8:
            raise _blank(
                f"The images have {overall}, so they are all nearly black.", overall, (0, 255)
            )
        return Scaling()

    scale = stated or earlier_range or pixel_range.standard_range(overall)
    if not scale:
        raise AmbiguousInput(
            f"The images have {overall}, so black and white are not known. Save them as they were "
            "before any normalisation, or give black and white with --pixel_range.",
            Reading(
                "To use their lowest and highest values",
                pixel_range=f"{overall.least:.8g},{overall.most:.8g}",
            ),
            code="unknown_pixel_range",
        )
    _log.info(
        "Scaling %s images, with %s: %.10g is black and %.10g is white. --pixel_range sets that.",
        f"{len(levels_by_name):,}",
        overall,
        *scale,
    )
    if earlier_range and not stated:
        _check_within(levels_by_name, scale)
    _check_blank(levels_by_name, scale, is_stated=bool(stated))
    # Floats from 0 to 1 or 255 are just another way to hold 8 bits. As the run's range, they would
    # make its export see every 16-bit file as white.
    is_plain = bool(types) and scale in _PLAIN_RANGES and not stated
    return Scaling(scale, are_uint8, is_inherited=not is_plain)


def warn_of_lone_ranges(found: pa.Table, levels: Mapping[int, Levels]) -> None:
    """For files that are scaled one by one, since the model that scores them has no range."""
    by_range: dict[PixelRange, dict[str, Levels]] = {}
    for row, each in levels.items():
        if not found["skipped"][row].is_valid:
            by_range.setdefault(images.lone_range(each), {})[table.name_at(found, row)] = each
    fix = "give both `eval` and `export` --hparam_str='data.pixel_range={:.8g}|{:.8g}'"
    for scale, scaled in by_range.items():
        pixel_range.warn_of_blank(scaled, scale, fix)


def _array_types(stores: list[Store]) -> set[np.dtype]:
    return {store.dtype for store in stores if isinstance(store, Arrays)}


def _by_name(
    found: pa.Table, levels: Mapping[int, Levels], stores: list[Store], with_uint8: bool
) -> dict[str, Levels]:
    levels_by_name = {}
    rows = found.select(["file", "store", "skipped", "pixel_digest"]).take(
        np.fromiter(levels, np.int64)
    )
    for row, each in zip(table.rows(rows), levels.values(), strict=True):
        store = stores[row["store"]]
        is_uint8 = isinstance(store, Arrays) and store.dtype == np.uint8
        awaits_range = not row["pixel_digest"]  # It could not be read without one.
        if (awaits_range or not row["skipped"]) and (with_uint8 or not is_uint8):
            levels_by_name[row["file"]] = each
    return levels_by_name


def _check_within(levels_by_name: Mapping[str, Levels], scale: PixelRange) -> None:
    low, high = scale
    slack = (high - low) * _OVERSHOOT
    for name, levels in levels_by_name.items():
        if levels.bright > high + slack or levels.dark < low - slack:
            raise AmbiguousInput(
                f"{name} has {levels}, and the folder takes {low:.10g} for black and {high:.10g} "
                "for white. To keep all its values, convert all the images into a new folder.",
                Reading("To clip the new images to that range", pixel_range=f"{low!r},{high!r}"),
                code="pixel_range_mismatch",
            )


def _check_blank(levels_by_name: Mapping[str, Levels], scale: PixelRange, is_stated: bool) -> None:
    """A stated range may leave some images dark, as a CT window does. It may not wipe most out."""
    varied = {name: levels for name, levels in levels_by_name.items() if levels.least < levels.most}
    low, high = scale
    spans = (min(levels.most, high) - max(levels.least, low) for levels in varied.values())
    num_flat = sum(span < 2 * (high - low) / 255 for span in spans)
    if is_stated and 2 * num_flat <= len(varied):
        pixel_range.warn_of_blank(varied, scale, "give --pixel_range={:.8g},{:.8g}")
        return
    for cause, levels in pixel_range.find_blank_images(varied, scale):
        raise _blank(cause, levels, None if is_stated else scale)


def _blank(cause: str, levels: Levels, scale: PixelRange | None) -> AmbiguousInput:
    """`levels` are those of the blank images."""
    ends = (
        (levels.dark, levels.bright) if levels.dark < levels.bright else (levels.least, levels.most)
    )
    if levels.is_integer and levels.dark >= 0 and scale and levels.bright < scale[1] / 2:
        ends = (0, 2 ** int(max(ends[1], 1)).bit_length() - 1)  # A few hot pixels raised the range.
    readings = [Reading("To make them visible", pixel_range=f"{ends[0]:.10g},{ends[1]:.10g}")]
    if scale:
        readings.append(
            Reading("If they are meant to be so", pixel_range=f"{scale[0]:.10g},{scale[1]:.10g}")
        )
    return AmbiguousInput(cause, *readings, code="blank_images")
