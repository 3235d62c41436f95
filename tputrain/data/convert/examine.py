"""Decodes every image, so that all is known before anything is written."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError
from input_pipeline.manifest import DIGEST_BYTES
from input_pipeline.pixel_range import Levels
from tpu_utils import progress
from tputrain.data import array_images, images, near_duplicates
from tputrain.data.convert import table, tasks
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.stores import Arrays, Store, Stores

_MAX_TASK_IMAGES = 512
_MAX_TASK_BYTES = 2**24
_MAX_ODD_SHARE = 0.01  # Up to this share of the images may be skipped for their bands.
_NEEDS_BANDS = "needs"

_FINDINGS = pa.schema(
    {
        "fault": pa.string(),  # Why it cannot be read.
        "width": pa.int32(),
        "height": pa.int32(),
        "file_digest": pa.uint64(),  # 0 if it was not read.
        "pixel_digest": pa.uint64(),
        "is_plain": pa.bool_(),  # Whether the record can hold the file's own bytes.
        "keeps_size": pa.bool_(),
        "thumbnail": pa.binary(),
        "levels": pa.list_(pa.float64()),  # Of an array, or a file of over 8 bits.
        "band_problem": pa.string(),  # _NEEDS_BANDS, or what makes it blank.
        "num_bands": pa.int16(),
    }
)
_NOTHING_FOUND = {"width": 0, "height": 0, "file_digest": 0, "pixel_digest": 0}


class Task(NamedTuple):
    rows: pa.Table  # A row whose `store` is null is passed over.
    stores: list[Store]
    options: images.Options
    makes_thumbnails: bool


def examine(
    found: pa.Table,
    wanted: np.ndarray,
    stores: Stores,
    options: images.Options,
    makes_thumbnails: bool,
    run: tasks.Runner,
) -> tuple[pa.Table, dict[int, Levels]]:
    """Checks the images in `wanted`. Also returns the levels of those that may need scaling."""
    addresses = found.select(["file", "offset", "size"])
    addresses = table.with_columns(addresses, store=pc.if_else(wanted, found["store"], None))
    every_task = (Task(rows, stores.all, options, makes_thumbnails) for rows in _slices(addresses))
    batches = []
    with (
        run(examine_task, every_task, len(found)) as results,
        progress.bar("Checking", len(found), " images") as bar,
    ):
        for batch in results:
            batches.append(batch)
            bar.update(len(batch))
    findings = pa.Table.from_batches(batches, _FINDINGS)

    has_fault = table.is_set(findings["fault"])
    images.check_decoders(map(stores.file, table.rows(found.filter(has_fault))))
    found = table.skip(found, has_fault, findings["fault"])
    found = _without_band_problems(found, findings, options)
    deep = np.flatnonzero(table.is_set(findings["levels"]))
    if has_fault.any() and not table.to_numpy(findings["pixel_digest"]).any() and not len(deep):
        name = table.first_name(found, has_fault)
        raise UserError(
            f"No image can be read. {name}: {findings['fault'].drop_null()[0]}.",
            code="no_readable_image",
        )

    levels = {
        row: Levels(least, dark, bright, most, bool(is_integer))
        for row, (least, dark, bright, most, is_integer) in zip(
            deep.tolist(), table.values(findings["levels"].drop_null()), strict=True
        )
    }
    kept = ("width", "height", "file_digest", "pixel_digest", "is_plain", "keeps_size", "thumbnail")
    columns = {name: findings[name].combine_chunks() for name in kept}
    return table.with_columns(found, **columns), levels


def examine_task(task: Task) -> pa.RecordBatch:
    findings = []
    for row in table.rows(task.rows):
        tasks.raise_if_stopped()
        findings.append(_NOTHING_FOUND if row["store"] is None else _findings(row, task))
    return pa.RecordBatch.from_pylist(findings, _FINDINGS)


def file_digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:DIGEST_BYTES], "big")


def _slices(addresses: pa.Table) -> Iterator[pa.Table]:
    """Small enough for every core to get several."""
    mean_bytes = pc.mean(addresses["size"]).as_py() or 0
    size = min(
        _MAX_TASK_IMAGES, _MAX_TASK_BYTES / (mean_bytes + 1), len(addresses) / tasks.cores() / 4
    )
    size = max(1, int(size))
    for start in range(0, len(addresses), size):
        # A mere slice would be pickled with all of the table's buffers.
        yield addresses.take(np.arange(start, min(start + size, len(addresses))))


def _findings(row: dict[str, Any], task: Task) -> dict[str, Any]:
    store = task.stores[row["store"]]
    thumbnail = near_duplicates.thumbnail if task.makes_thumbnails else None
    try:
        images.check_size(row["size"])
        content = store.read(row)
        if isinstance(store, Arrays):
            options = task.options._replace(scale=None)
            checked = array_images.check_array(store.array(content), options, thumbnail=thumbnail)
        else:
            checked = images.check(content, task.options, thumbnail=thumbnail)
    except images.NeedsBands as error:
        problem = {"band_problem": _NEEDS_BANDS, "num_bands": min(error.num_bands, 2**15 - 1)}
        return _NOTHING_FOUND | problem | {"fault": str(error)}
    except images.UnknownRange as error:  # Its levels let `scaling` offer a range.
        return _NOTHING_FOUND | {"fault": str(error), "levels": list(map(float, error.levels))}
    except images.NeedsCodec as error:  # Skipping it would lose a sound image.
        raise UserError(f"{row['file']}: {error}", code="missing_decoder") from None
    except images.Unreadable as error:
        return _NOTHING_FOUND | {"fault": str(error)}
    except OSError as error:
        return _NOTHING_FOUND | {"fault": f"cannot be read ({error.strerror})"}
    return {
        "width": checked.width,
        "height": checked.height,
        "file_digest": file_digest(content),
        "pixel_digest": checked.pixel_digest,
        "is_plain": checked.unchanged,
        "keeps_size": checked.keeps_size,
        "thumbnail": checked.thumbnail,
        "levels": checked.levels and list(map(float, checked.levels)),
        "band_problem": checked.blanked_by,
        "num_bands": checked.num_bands if checked.blanked_by else None,
    }


def _without_band_problems(
    found: pa.Table, findings: pa.Table, options: images.Options
) -> pa.Table:
    """Skips a few images that would come out blank, or whose bands are unclear. Refuses more."""
    problems = findings["band_problem"]
    has_problem = table.is_set(problems)
    count = int(has_problem.sum())
    if count <= _MAX_ODD_SHARE * len(found):
        return table.skip(found, has_problem, "it would come out blank; see --bands")

    row = int(has_problem.argmax())
    name = table.name_at(found, row)
    num_bands = findings["num_bands"][row].as_py()
    colour = "1,2,3" if num_bands >= 3 else "1"
    if problems[row].as_py() == _NEEDS_BANDS:
        cause = f"{count:,} image(s) need a choice of bands. {name}: {findings['fault'][row]}."
        choices = [colour, "4,3,2" if num_bands > 4 else str(num_bands)]
        code = "needs_bands"
    elif problems[row].as_py() == "alpha":
        cause = f"{count:,} image(s) are blank on a white background, such as {name}."
        choices = [str(num_bands), colour]  # The marks are in the alpha channel, or beside it.
        if name.lower().endswith((".tif", ".tiff")):
            choices.reverse()
        code = "blank_images"
    else:
        cause = f"{count:,} image(s) are blank in the bands that --bands takes, such as {name}."
        choices = [colour, *map(str, range(1, min(num_bands, 4) + 1))]
        code = "blank_images"
    readings = [
        Reading(f"To take {_bands_in_words(choice)}", bands=choice)
        for choice in dict.fromkeys(choices)
        if images.parse_bands(choice) != options.bands
    ]
    raise AmbiguousInput(f"{cause} Choose with --bands, or --exclude them.", *readings, code=code)


def _bands_in_words(bands: str) -> str:
    return f"the bands {bands} as red, green and blue" if "," in bands else f"band {bands} as grey"
