"""What an audit keeps of each image: from one pass over the records, and from images.parquet."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image
import pyarrow as pa

from hparams.errors import warn
from input_pipeline import image_table
from tpu_utils import progress, storage
from tputrain.data import near_duplicates
from tputrain.data.audit import flaws

if TYPE_CHECKING:  # Importing it loads TensorFlow.
    from tputrain.data.audit.records import Records


@dataclasses.dataclass(frozen=True)
class Images:
    """Each field has an entry for each image, in the order of the records."""

    files: list[str]
    pixel_digests: list[str]  # Blank if the folder has no table.
    labels: list[list[int]]
    is_decided: np.ndarray  # Whether a person decided or confirmed the label.
    is_train: np.ndarray
    is_excluded: np.ndarray  # Whether a review excludes it, though the records still have it.
    group_keys: np.ndarray  # Equal for the images of one group, such as a patient.
    pixel_keys: np.ndarray  # Equal for images that look identical.
    thumbnails: np.ndarray
    qualities: np.ndarray

    def __len__(self) -> int:
        return len(self.files)


def read(records: Records) -> Images:
    count = records.pooled.num_examples
    files = []
    labels = []
    group_keys = np.empty(count, np.int64)
    pixel_keys = np.empty(count, np.int64)
    thumbnails = np.empty((count, near_duplicates.THUMBNAIL_BYTES), np.uint8)
    qualities = np.empty((count, len(flaws.Quality._fields)))
    decoded = progress.bar("Looking", count, "image", iterable=records.images(), delay=2)
    for index, image in enumerate(decoded):
        files.append(image.file)
        labels.append(image.labels)
        group_keys[index] = hash(image.group or index)
        pixel_keys[index] = hash((image.pixels.shape, image.pixels.tobytes()))
        thumbnail = near_duplicates.thumbnail(PIL.Image.fromarray(image.pixels))
        thumbnails[index] = np.frombuffer(thumbnail, np.uint8)
        qualities[index] = flaws.quality(image.pixels)

    pixel_digests = [""] * count
    is_decided = np.zeros(count, bool)
    rows = table_rows(records)
    if rows is not None:
        files = rows["file"].to_pylist()
        pixel_digests = rows["pixel_digest"].fill_null("").to_pylist()
        is_decided = np.array([decision == "label" for decision in rows["decision"].to_pylist()])
    return Images(
        files=files,
        pixel_digests=pixel_digests,
        labels=labels,
        is_decided=is_decided,
        is_train=(records.split_of == 0) & records.has_train,
        is_excluded=np.zeros(count, bool),
        group_keys=group_keys,
        pixel_keys=pixel_keys,
        thumbnails=thumbnails,
        qualities=qualities,
    )


def table_rows(records: Records) -> pa.Table | None:
    """Returns each record's row of images.parquet. Older folders and others' records have none."""
    folder = records.source.folder
    written = records.source.manifest
    if written is None or written.digests is None or not written.digests.is_table:
        return None
    table = image_table.read(folder, written, ["file", "pixel_digest", "decision"])
    if table is None:
        warn(
            f"{storage.join(folder, written.digests.name)} is missing or damaged, so labels that "
            "were decided may be listed again. Run the same `tputrain convert` to restore it.",
            code="damaged_digests",
        )
        return None

    first_row = {}
    num_rows = 0
    for entry in written.shards:
        first_row[storage.join(folder, entry.name)] = num_rows
        num_rows += entry.count
    rows = [first_row[shard.path] + np.array(shard.records, int) for shard in records.pooled.shards]
    return table.take(np.concatenate(rows))
