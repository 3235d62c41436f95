"""--groups: a table of files that belong together, as `audit` writes one."""

from __future__ import annotations

import dataclasses

import pyarrow as pa

from hparams.errors import UserError, abbreviate, warn
from tputrain.api.requests import Convert
from tputrain.data.convert import group, table
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.readers import review
from tputrain.data.convert.readers.sources import text_of
from tputrain.data.convert.table import Listing


def apply(listing: Listing, path: str, opened: Inputs, request: Convert) -> Listing:
    """The file's groups join those that the input has, where they share an image."""
    images = listing.table
    index = FileIndex(images["file"])
    listed = {}
    absent = []
    for _, row in review.rows(text_of(opened.file(path), path, request.encoding), path, ["group"]):
        found = index.find(row["file"])
        if len(found) != 1:
            absent.append(row["file"])
        elif row["group"]:
            listed[found[0]] = row["group"]
    if absent:
        cause = f"{path} has {len(absent):,} file(s) that the input lacks: {abbreviate(absent)}."
        if not listed:
            raise UserError(
                f"{cause} Give --input as it was when the data was converted.",
                code="no_matching_images",
            )
        warn(cause, code="missing_images")

    of_file = table.replace(pa.nulls(len(images), pa.string()), listed)
    units = group.connected([group.firsts_of(of_file), group.firsts_of(images["group"])])
    # Another audit numbers its groups from 1 again, so the numbers are not kept.
    names = group.unit_names(units, images["group"], images["file"])
    taken = f"Groups: {len(set(listed.values())):,} from {path}"
    images = table.with_columns(images, group=names)
    return dataclasses.replace(listing, table=images, taken=[*listing.taken, taken])
