"""Images and labels that come as arrays, whichever file they were in."""

from __future__ import annotations

import functools
import hashlib
import io
from typing import IO

import numpy as np
from PIL import Image

from hparams.errors import UserError
from input_pipeline.convert.listing import Example
from input_pipeline.files import File

_CHANNELS = (1, 3, 4)


def examples(
    source: File,
    name: str,
    split: str | None,
    images: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
) -> list[Example]:
    """`name` stands for the image array, in messages and in the records."""
    images = _channels_last(images, name)
    pixels = _eight_bit(images, name)
    weights = np.ones(len(pixels)) if weights is None else weights.reshape(-1)
    for kind, array in (("labels", labels), ("weights", weights)):
        if array.shape[:1] != pixels.shape[:1]:
            raise UserError(
                f"{name} has {len(pixels):,} images, but its {kind} have the shape {array.shape}. "
                "Give one to each image."
            )
    if weights.dtype.kind not in "biuf" or not np.all((weights >= 0) & (weights < 1e30)):
        raise UserError(f"The weights of {name} must be finite numbers, 0 or more.")
    return [
        Example(
            File(
                f"{name}[{i}]", pixels[0].size, source.modified, functools.partial(_png, pixels, i)
            ),
            image_labels,
            split,
            float(weights[i]),
            array_digest=hashlib.sha256(images[i].tobytes()).digest(),
        )
        for i, image_labels in enumerate(_labels(labels, name))
    ]


def _channels_last(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 4 and images.shape[3] not in _CHANNELS:
        shaped = images.transpose(0, 2, 3, 1)
    else:
        shaped = images[..., None] if images.ndim == 3 else images
    if shaped.ndim != 4 or shaped.shape[3] not in _CHANNELS or not shaped.size:
        raise UserError(
            f"{name} has the shape {images.shape}. Reshape it to (images, height, width) or "
            "(images, height, width, channels), with 1, 3 or 4 channels."
        )
    return shaped[..., 0] if shaped.shape[3] == 1 else shaped


def _eight_bit(images: np.ndarray, name: str) -> np.ndarray:
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind in "biuf" and images.min() >= 0:
        top = images.max()
        if top <= 255 or images.dtype == np.uint16:
            white = 65535 if top > 255 else 1 if top <= 1 and images.dtype.kind in "bf" else 255
            scaled = images * np.float32(255 / white)
            return np.rint(scaled, out=scaled).astype(np.uint8)
    raise UserError(
        f"{name} ({images.dtype}) must hold pixels from 0 to 255, or floats from 0 to 1. Save "
        "the images as they were before any normalisation."
    )


def _png(pixels: np.ndarray, index: int) -> IO[bytes]:
    stream = io.BytesIO()
    Image.fromarray(pixels[index]).save(stream, "PNG", compress_level=1)
    stream.seek(0)
    return stream


def _labels(labels: np.ndarray, name: str) -> list[tuple[str, ...]]:
    kind = labels.dtype.kind
    if labels.size == len(labels):
        if kind in "SU":
            return [(text,) for text in strings(labels)]
        if kind in "biuf" and np.all(np.isfinite(labels) & (labels == np.rint(labels))):
            return [(str(int(label)),) for label in labels.reshape(-1)]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and labels.any(axis=1).all():
        return [tuple(map(str, np.flatnonzero(row))) for row in labels]
    raise UserError(
        f"The labels of {name} ({labels.dtype}, shape {labels.shape}) must be whole numbers, "
        "names, or rows of 0 and 1 with at least one 1 in each."
    )


def strings(array: np.ndarray) -> list[str]:
    values = array.reshape(-1).tolist()
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values]
