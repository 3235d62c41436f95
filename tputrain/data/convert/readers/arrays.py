"""Images and labels that come as arrays, whichever file they were in."""

from __future__ import annotations

import functools
import io

import numpy as np
import pyarrow as pa

from hparams.errors import UserError
from input_pipeline.text import decode_text
from tputrain.data import array_images
from tputrain.data.convert import table
from tputrain.data.convert.readers.sources import DataSet
from tputrain.data.convert.table import Listing
from tputrain.data.files import File
from tputrain.data.images import parse_bands

CLASS_NAME_KEYS = ("class_names", "classes", "label_names", "target_names")


def rows(
    source: DataSet,
    file: File,
    name: str,
    split: str | None,
    images: np.ndarray,
    labels_array: np.ndarray,
    weights: np.ndarray | None = None,
) -> pa.Table:
    """`name` stands for the array of images, in messages and in the records."""
    bands = source.request.bands
    pixels = array_images.channels_last(images, name, parse_bands(bands) if bands else None)
    if pixels.dtype.kind not in "biuf" or not np.isfinite([pixels.min(), pixels.max()]).all():
        raise UserError(
            f"The pixels of {name} ({pixels.dtype}) must be finite numbers.",
            code="non_finite_pixels",
        )
    weights = np.ones(len(pixels)) if weights is None else weights.reshape(-1)
    for kind, array in (("labels", labels_array), ("weights", weights)):
        if array.shape[:1] != pixels.shape[:1]:
            raise UserError(
                f"{name} has {len(pixels):,} images, but its {kind} have the shape {array.shape}. "
                "Give one to each image.",
                code="length_mismatch",
            )
    if weights.dtype.kind not in "biuf" or not np.all((weights >= 0) & (weights < 1e30)):
        raise UserError(
            f"The weights of {name} must be finite numbers, 0 or more.", code="bad_weight"
        )
    packed = table.strings(map(table.pack, labels(labels_array, name, source.request.encoding)))

    if source.request.transpose:
        pixels = pixels.swapaxes(1, 2)
    copies = (
        source.stores.copy(f"{name}[{number}]", io.BytesIO(image.tobytes()), file.modified)
        for number, image in enumerate(pixels)
    )
    found = table.of_files(copies, source.stores.add_arrays(pixels.dtype, pixels.shape[1:]))
    splits = table.strings([split] * len(found))
    return table.labelled(found, packed, split=splits, weight=weights.astype(np.float32))


def listing(parts: list[pa.Table], taken: list[str], class_names: list[str] | None) -> Listing:
    found = table.concat(parts)
    origins = table.origins(found["labels"], functools.partial(table.name_at, found))
    return Listing(found, origins, taken, class_names=class_names)


def labels(array: np.ndarray, name: str, encoding: str | None) -> list[list[str]]:
    """Returns each image's labels, from ids, names, or one-hot rows."""
    kind = array.dtype.kind
    if array.size == len(array):
        if kind in "SU":
            return [[text] for text in strings(array, encoding)]
        if kind in "biuf" and np.all(np.isfinite(array) & (array == np.rint(array))):
            return [[str(int(label))] for label in array.reshape(-1)]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all():
        return [list(map(str, np.flatnonzero(row))) for row in array]
    raise UserError(
        f"The labels of {name} ({array.dtype}, shape {array.shape}) must be whole numbers, "
        "names, or rows of 0 and 1.",
        code="bad_array_labels",
    )


def strings(array: np.ndarray, encoding: str | None) -> list[str]:
    values = array.reshape(-1).tolist()
    if array.dtype.kind != "S":
        return list(map(str, values))
    decoded = {value: decode_text(value, encoding) for value in set(values)}
    return [decoded[value] for value in values]
