"""Images and labels that come as arrays, whichever file they were in."""

from __future__ import annotations

import functools
import io
from typing import IO

import numpy as np
from PIL import Image

from hparams.errors import UserError
from input_pipeline import pixel_range
from input_pipeline.pixel_range import PixelRange
from input_pipeline.text import decode_names
from tputrain.data.convert import scaling
from tputrain.data.convert.listing import Example, Examples
from tputrain.data.files import File

_CHANNELS = (1, 3, 4)


def examples(
    source: File,
    name: str,
    split: str | None,
    images: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    encoding: str | None = None,
) -> list[Example]:
    """`name` stands for the image array, in messages and in the records."""
    pixels = channels_last(images, name)
    if pixels.dtype.kind not in "biuf" or not np.isfinite([pixels.min(), pixels.max()]).all():
        raise UserError(
            f"The pixels of {name} ({pixels.dtype}) must be finite numbers.",
            code="non_finite_pixels",
        )
    weights = np.ones(len(pixels)) if weights is None else weights.reshape(-1)
    for kind, array in (("labels", labels), ("weights", weights)):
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
    return [
        Example(
            File(
                f"{name}[{i}]", pixels[0].size, source.modified, functools.partial(png, pixels[i])
            ),
            image_labels,
            split,
            float(weights[i]),
            array=pixels[i],
        )
        for i, image_labels in enumerate(_labels(labels, name, encoding))
    ]


def scaled(examples: Examples, stated: PixelRange | None) -> tuple[Examples, PixelRange | None]:
    """Brings all splits to 8 bits on one scale. Arrays that have 8 bits are left as they are,
    unless a range is stated and there is nothing else that it could be meant for."""
    every = {e.file.name: e.array for e in examples if e.array is not None}
    deep = {name: array for name, array in every.items() if array.dtype != np.uint8}
    levels = {name: pixel_range.measure(array) for name, array in (deep or every).items()}
    if not deep and not stated:
        scaling.doubt_blank(levels, (0, 255))
        return examples, None
    chosen = scaling.settle(levels, stated)

    def rescaled(example: Example) -> Example:
        opener = functools.partial(png, every[example.file.name], chosen)
        return example._replace(file=example.file._replace(opener=opener))

    return Examples(rescaled(e) if e.file.name in levels else e for e in examples), chosen


def transposed(example: Example) -> Example:
    assert example.array is not None
    array = example.array.swapaxes(0, 1)
    # To the stamp, which reads no pixels, it must be another file.
    file = example.file._replace(
        opener=functools.partial(png, array), modified=~example.file.modified
    )
    return example._replace(file=file, array=array)


def channels_last(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 4 and images.shape[3] not in _CHANNELS:
        shaped = images.transpose(0, 2, 3, 1)
    else:
        shaped = images[..., None] if images.ndim == 3 else images
    if shaped.ndim != 4 or shaped.shape[3] not in _CHANNELS or not shaped.size:
        raise UserError(
            f"{name} has the shape {images.shape}. Reshape it to (images, height, width) or "
            "(images, height, width, channels), with 1, 3 or 4 channels.",
            code="bad_array_shape",
        )
    return shaped[..., 0] if shaped.shape[3] == 1 else shaped


def png(image: np.ndarray, scale: PixelRange | None = None) -> IO[bytes]:
    pixels = pixel_range.to_eight_bit(image, scale) if scale else image
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=1)
    stream.seek(0)
    return stream


def _labels(labels: np.ndarray, name: str, encoding: str | None) -> list[tuple[str, ...]]:
    kind = labels.dtype.kind
    if labels.size == len(labels):
        if kind in "SU":
            return [(text,) for text in strings(labels, f"The label array of {name}", encoding)]
        if kind in "biuf" and np.all(np.isfinite(labels) & (labels == np.rint(labels))):
            return [(str(int(label)),) for label in labels.reshape(-1)]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all():
        return [tuple(map(str, np.flatnonzero(row))) for row in labels]
    raise UserError(
        f"The labels of {name} ({labels.dtype}, shape {labels.shape}) must be whole numbers, "
        "names, or rows of 0 and 1.",
        code="bad_array_labels",
    )


def strings(array: np.ndarray, origin: str, encoding: str | None) -> list[str]:
    values = array.reshape(-1).tolist()
    text = decode_names(values, origin, encoding).__getitem__ if array.dtype.kind == "S" else str
    return list(map(text, values))
