"""Works out from a few records how someone else laid theirs out."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError
from PIL import Image

from hparams.config import DataConfig
from hparams.errors import UserError
from input_pipeline import manifest
from input_pipeline.source import RecordFormat
from input_pipeline.sources.catalog import warn_once
from input_pipeline.sources.scan import stored_records

SYNSET_KEY = "image/class/synset"
_IMAGE_KEYS = (manifest.IMAGE_KEY, "image", "image_raw", "img", "img_raw", "image_bytes")
_LABEL_KEYS = (manifest.LABEL_KEY, "label", "labels", "class", "target", "image/label")
_TEXT_KEYS = ("image/class/text", "class_name", "label_name", "label_text", SYNSET_KEY)
_NAME_KEYS = (manifest.NAME_KEY, "file_name", "filename", "image_name")
_SIZE_WORDS = ("height", "width", "channels", "depth", "shape", "rows", "cols")
_FORMATS = ("JPEG", "PNG", "GIF", "BMP")  # What the pipeline decodes.
_SAMPLE = 32

Features = Mapping[str, Any]


def sample(paths: Sequence[str]) -> tuple[list[Features], str]:
    """The first records of the first file that has any, and its compression."""
    import tensorflow as tf

    for path, compression in itertools.product(paths, ("", "GZIP", "ZLIB")):
        examples = []
        # Damage is reported later, with its place.
        with contextlib.suppress(tf.errors.DataLossError, tf.errors.NotFoundError, DecodeError):
            for record in itertools.islice(stored_records(path, compression), _SAMPLE):
                examples.append(tf.train.Example.FromString(record).features.feature)
        if examples:
            return examples, compression
    return [], ""


def detect(examples: list[Features], compression: str, data: DataConfig) -> RecordFormat:
    """All of the format but what takes a scan: the label offset and the most labels."""
    images = [key for key in _keys(examples, "bytes_list") if _is_image(examples[0], key)]
    numbers = [key for key in _keys(examples, "int64_list") if not key.endswith(_SIZE_WORDS)]
    image_key = _choose("image_key", data, examples, "bytes_list", _IMAGE_KEYS, images)
    label_key = _choose("label_key", data, examples, "int64_list", _LABEL_KEYS, numbers)
    weights = [_weight(example) for example in examples]
    has_weights = any(weight is not None for weight in weights)
    if set(weights) == {0}:
        warn_once(
            f"The first records in {data.data_dir} all have the weight 0, and such records train "
            f"nothing. Check their {manifest.WEIGHT_KEY}.",
            code="zero_weights",
        )
    return RecordFormat(
        image_key,
        label_key,
        weight_key=manifest.WEIGHT_KEY if has_weights else None,
        name_key=_first_of(_NAME_KEYS, examples),
        raw_shape=_raw_shape(examples, image_key, data),
        compression=compression,
    )


def is_unlabelled(paths: Sequence[str], format: RecordFormat) -> bool:
    """Whether these are a contest's test records: the first have no label, or TFDS's -1."""
    examples, key = sample(paths)[0], format.label_key
    return bool(examples) and all(key not in e or e[key].int64_list.value == [-1] for e in examples)


def text_key(examples: list[Features], label_key: str) -> str | None:
    """Where records name their class. With any other label, those names are of something else."""
    return _first_of(_TEXT_KEYS, examples) if label_key in _LABEL_KEYS else None


def image_side(examples: list[Features], format: RecordFormat) -> int:
    if format.raw_shape:
        return min(format.raw_shape[:2])
    images = [open_image(content) for content in _contents(examples, format.image_key)]
    return statistics.median_low([min(image.size) for image in images if image] or [0])


def open_image(content: bytes) -> Image.Image | None:
    """Reads the header only. None if it is not that of an image that training can decode."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            return Image.open(io.BytesIO(content), formats=_FORMATS)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def _keys(examples: list[Features], kind: str) -> list[str]:
    return sorted({key for e in examples for key in e if e[key].WhichOneof("kind") == kind})


def _first_of(known: Sequence[str], examples: list[Features]) -> str | None:
    return next((key for key in known if key in _keys(examples, "bytes_list")), None)


def _contents(examples: list[Features], key: str) -> list[bytes]:
    return [content for e in examples if key in e for content in e[key].bytes_list.value[:1]]


def _is_image(example: Features, key: str) -> bool:
    return any(len(content) >= 256 or open_image(content) for content in _contents([example], key))


def _choose(
    setting: str,
    data: DataConfig,
    examples: list[Features],
    kind: str,
    usual: Sequence[str],
    plausible: Sequence[str],
) -> str:
    present, asked = _keys(examples, kind), getattr(data, setting)
    choices = [asked] if asked else [key for key in usual if key in present] or plausible
    if len(choices) == 1 and choices[0] in present:
        return choices[0]
    kinds = {"bytes_list": "bytes", "int64_list": "int64", "float_list": "float"}
    features = ", ".join(
        f"{key} ({word})" for k, word in kinds.items() for key in _keys(examples, k)
    )
    cause = (
        f"have no {kinds[kind]} feature {asked!r}"
        if asked
        else f"do not show which feature is the {setting.removesuffix('_key')}"
    )
    raise UserError(
        f"The records in {data.data_dir} {cause}. Set data.{setting} to one of the "
        f"{kinds[kind]} features among: {features}.",
        code="unknown_record_key",
    )


def _raw_shape(examples: list[Features], key: str, data: DataConfig) -> tuple[int, ...] | None:
    contents = _contents(examples, key)
    if any(open_image(content) for content in contents):
        if data.image_shape:
            raise UserError(
                f"data.image_shape is for raw pixels, but {key} is encoded. Remove it.",
                code="image_shape_mismatch",
            )
        return None
    size = statistics.mode(map(len, contents))
    if data.image_shape:
        shapes = [(*data.image_shape, 1) if len(data.image_shape) == 2 else data.image_shape]
    elif all(sides := [_number(examples[0], word) for word in ("height", "width")]):
        shapes = [(*sides, channels) for channels in (3, 1)]
    else:  # No number is both a square and three times one.
        shapes = [(side := math.isqrt(size // channels), side, channels) for channels in (3, 1)]
    for shape in shapes:
        if len(shape) == 3 and shape[2] in (1, 3) and math.prod(shape) == size > 0:
            return shape
    raise UserError(
        f"{key} in {data.data_dir} holds {size} bytes, and no JPEG, PNG, GIF or BMP file. If those "
        "are raw uint8 pixels of one size, set data.image_shape=HEIGHT|WIDTH|CHANNELS to multiply "
        "to that, with 1 or 3 channels.",
        code="image_shape_mismatch",
    )


def _weight(example: Features) -> float | None:
    stored = example[manifest.WEIGHT_KEY].float_list.value if manifest.WEIGHT_KEY in example else ()
    return next(iter(stored), None)


def _number(example: Features, word: str) -> int:
    stored = [example[key].int64_list.value for key in (word, f"image/{word}") if key in example]
    return next(itertools.chain(*stored), 0)
