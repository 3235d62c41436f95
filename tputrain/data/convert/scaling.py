"""Settles which values are black and white in a data set of over 8 bits."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from input_pipeline import pixel_range
from input_pipeline.pixel_range import Levels, PixelRange
from tputrain.data.convert import advice
from tputrain.data.images import lone_range

_log = logging.getLogger(__name__)


def settle(images: Mapping[str, Levels], stated: PixelRange | None) -> PixelRange:
    """The range for all of these, by their names. Says what it is, and where it fits badly."""
    levels = pixel_range.overall(images.values())
    if not (chosen := stated or pixel_range.standard_range(levels)):
        raise advice.Mendable(
            f"The images have {levels}, so black and white are not known. Save them as they were "
            "before any normalisation, or state the two:",
            code="unknown_pixel_range",
            pixel_range=f"{levels.least:.8g},{levels.most:.8g}",
        )
    _log.info(
        "Scaling %s, with %s: %.10g is black and %.10g is white. --pixel_range sets that.",
        *(f"{len(images):,} images", levels, *chosen),
    )
    # A sensor of 9 or 11 bits, or one of 12 with a few hot pixels.
    bits = int(max(levels.bright, 1)).bit_length()
    if not stated and levels.is_integer and bits >= 8 and 2**bits < chosen[1]:
        causes = (cause for cause, _ in pixel_range.find_blank_images(images, chosen))
        cause = next(causes, f"The images come out dark, with white at {chosen[1]:.10g}.")
        advice.doubt(
            f"{cause} Nearly all their values fit in {bits} bits. To make {2**bits - 1} white:",
            code="ambiguous_bit_depth",
            pixel_range=f"0,{2**bits - 1}",
        )
    else:
        doubt_blank(images, chosen)
    return chosen


def warn_of_lone_ranges(deep: Mapping[str, Levels]) -> None:
    """For files that are scaled one by one, since the model that scores them has no range."""
    by_range: dict[PixelRange, dict[str, Levels]] = {}
    for name, levels in deep.items():
        by_range.setdefault(lone_range(levels), {})[name] = levels
    fix = "give both `eval` and `export` --hparam_str='data.pixel_range={:.8g}|{:.8g}'"
    for used, images in by_range.items():
        pixel_range.warn_of_blank(images, used, fix)


def doubt_blank(images: Mapping[str, Levels], chosen: PixelRange) -> None:
    for cause, levels in pixel_range.find_blank_images(images, chosen):
        if pixel_range.is_valid([levels.dark, levels.bright]):
            advice.doubt(
                f"{cause} If they should not, state which values are black and white:",
                code="blank_images",
                pixel_range=f"{levels.dark:.8g},{levels.bright:.8g}",
            )
        else:
            advice.doubt(cause, code="blank_images")
