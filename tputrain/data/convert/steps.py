"""`convert` from start to end: lists the input, then converts it or extends a folder with it."""

from __future__ import annotations

import dataclasses

from hparams import urls
from hparams.errors import UserError, warn
from input_pipeline import pixel_range, text
from tpu_utils import storage
from tputrain.api.base import StrPaths, as_list
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data.convert import advice, conversion, dry_run, extension, inputs, splits
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.target import ShardFolder


def convert(input_path: StrPaths, data_dir: str, options: Convert = Convert()) -> Conversion:  # noqa: B008
    """Writes nothing until the whole input has been checked. Safe to kill and to repeat."""
    request = dataclasses.replace(options, input=input_path, data_dir=data_dir)
    if request.split:
        splits.parse(request.split)
    if request.encoding:
        text.codec(request.encoding)
    if request.extend and request.overwrite:
        raise UserError(
            "--extend keeps a conversion, and --overwrite replaces it. Give one.",
            code="conflicting_flags",
        )
    stated = pixel_range.parse(request.pixel_range) if request.pixel_range else None
    folder = data_dir and storage.absolute(data_dir)
    name = ", ".join(urls.redact(path) for path in as_list(request.input))
    target = ShardFolder(folder) if request.extend or not request.dry_run else None
    earlier = Earlier(target) if target and request.extend else None
    known = earlier.manifest.class_names if earlier else ()
    with advice.offering(request), inputs.opened(request, known) as (listing, classes):
        if earlier:
            result = extension.extend(earlier, listing, classes, stated, name, request)
        else:
            shares = splits.shares_to_draw(listing.examples, request.split, request.resplit)
            if request.dry_run or not target:
                return dry_run.result(listing, classes, shares, folder)
            result = conversion.write_listing(
                listing, classes, shares, stated, name, target, request
            )
    if stated and not result.pixel_range:
        warn("--pixel_range has no effect: no image file has over 8 bits.", code="unused_flag")
    return result
