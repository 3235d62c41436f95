"""Detects the features of records that another program wrote, from a sample of them."""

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
from input_pipeline.sources.messages import warn_once
from input_pipeline.sources.scan import stored_records

SYNSET_KEY = "image/class/synset"
# The usual names of each feature.
_IMAGE_KEYS = (manifest.IMAGE_KEY, "image", "image_raw", "img", "img_raw", "image_bytes")
_LABEL_KEYS = (manifest.LABEL_KEY, "label", "labels", "class", "target", "image/label")
_CLASS_NAME_KEYS = ("image/class/text", "class_name", "label_name", "label_text", SYNSET_KEY)
_FILE_NAME_KEYS = (manifest.NAME_KEY, "file_name", "filename", "image_name")
# An integer feature whose name ends in one of these is not a label.
_SIZE_SUFFIXES = ("height", "width", "channels", "depth", "shape", "rows", "cols")

_FEATURE_TYPES = ("bytes", "int64", "float")
_DECODABLE_FORMATS = ("JPEG", "PNG", "GIF", "BMP")
_MIN_RAW_IMAGE_BYTES = 256  # A shorter value is assumed to be a name or an id.
_SAMPLE_SIZE = 32

Features = Mapping[str, Any]  # The features of one `tf.train.Example`, by key.


def sample(paths: Sequence[str]) -> tuple[list[Features], str]:
    """Returns the first records of the first readable file, and that file's compression."""
    import tensorflow as tf

    for path, compression in itertools.product(paths, ("", "GZIP", "ZLIB")):
        examples = []
        # An error means the wrong compression, or damage, which a later scan reports.
        with contextlib.suppress(tf.errors.DataLossError, tf.errors.NotFoundError, DecodeError):
            for record in itertools.islice(stored_records(path, compression), _SAMPLE_SIZE):
                examples.append(tf.train.Example.FromString(record).features.feature)
        if examples:
            return examples, compression
    return [], ""


def detect_format(examples: list[Features], compression: str, data: DataConfig) -> RecordFormat:
    """Returns the records' format, but for `label_offset` and `max_labels`, which need a scan."""
    image_key = _choose_key(
        "image_key",
        data,
        examples,
        feature_type="bytes",
        usual_keys=_IMAGE_KEYS,
        plausible_keys=[key for key in _keys(examples, "bytes") if _may_be_image(examples[0], key)],
    )
    label_key = _choose_key(
        "label_key",
        data,
        examples,
        feature_type="int64",
        usual_keys=_LABEL_KEYS,
        plausible_keys=[
            key for key in _keys(examples, "int64") if not key.endswith(_SIZE_SUFFIXES)
        ],
    )
    weights = [_weight(example) for example in examples]
    has_weights = any(weight is not None for weight in weights)
    if set(weights) == {0}:
        warn_once(
            f"The first records in {data.data_dir} all have the weight 0, so the model learns "
            f"nothing from them. Check their {manifest.WEIGHT_KEY}.",
            code="zero_weights",
        )
    return RecordFormat(
        image_key,
        label_key,
        weight_key=manifest.WEIGHT_KEY if has_weights else None,
        name_key=_first_bytes_key(_FILE_NAME_KEYS, examples),
        raw_shape=_raw_shape(examples, image_key, data),
        compression=compression,
    )


def is_unlabelled(paths: Sequence[str], format: RecordFormat) -> bool:
    """Whether the first records have no labels, as in the test split of a competition."""
    examples, _ = sample(paths)
    key = format.label_key
    for example in examples:
        if key in example and example[key].int64_list.value != [-1]:  # TFDS writes -1 for none.
            return False
    return bool(examples)


def class_name_key(examples: list[Features], label_key: str) -> str | None:
    """Returns the feature in which the records name their class, if they have one."""
    if label_key not in _LABEL_KEYS:
        return None  # The names would belong to another label than the one that is used.
    return _first_bytes_key(_CLASS_NAME_KEYS, examples)


def image_side(examples: list[Features], format: RecordFormat) -> int:
    """Returns the median shorter side of the images, or 0 if none can be opened."""
    if format.raw_shape:
        return min(format.raw_shape[:2])
    images = [open_image(content) for content in _bytes_values(examples, format.image_key)]
    sides = [min(image.size) for image in images if image]
    return statistics.median_low(sides) if sides else 0


def open_image(content: bytes) -> Image.Image | None:
    """Reads only an image's header. Returns None unless training can decode its format."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            return Image.open(io.BytesIO(content), formats=_DECODABLE_FORMATS)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def _keys(examples: list[Features], feature_type: str) -> list[str]:
    """Returns the sorted keys of the features of one of `_FEATURE_TYPES`."""
    keys = set()
    for example in examples:
        for key, feature in example.items():
            if feature.WhichOneof("kind") == f"{feature_type}_list":
                keys.add(key)
    return sorted(keys)


def _first_bytes_key(candidates: Sequence[str], examples: list[Features]) -> str | None:
    """Returns the first candidate that the examples have as a bytes feature."""
    present_keys = _keys(examples, "bytes")
    return next((key for key in candidates if key in present_keys), None)


def _bytes_values(examples: list[Features], key: str) -> list[bytes]:
    """Returns the feature's first value in each example that has one."""
    values = []
    for example in examples:
        if key in example:
            values += example[key].bytes_list.value[:1]
    return values


def _may_be_image(example: Features, key: str) -> bool:
    return any(
        len(content) >= _MIN_RAW_IMAGE_BYTES or open_image(content)
        for content in _bytes_values([example], key)
    )


def _choose_key(
    setting: str,
    data: DataConfig,
    examples: list[Features],
    *,
    feature_type: str,
    usual_keys: Sequence[str],
    plausible_keys: Sequence[str],
) -> str:
    """Returns the feature to use for a `setting`, which is "image_key" or "label_key".

    A configured key is used if there is one. Otherwise the candidates are the `usual_keys` that the
    records have, or `plausible_keys` if they have none of those. Raises UserError if the records
    lack the configured key, or if there is not exactly one candidate.
    """
    present_keys = _keys(examples, feature_type)
    configured_key = getattr(data, setting)
    if configured_key:
        if configured_key in present_keys:
            return configured_key
        cause = f"have no {feature_type} feature {configured_key!r}"
    else:
        candidates = [key for key in usual_keys if key in present_keys]
        if not candidates:
            candidates = list(plausible_keys)
        if len(candidates) == 1:
            return candidates[0]
        cause = f"do not show which feature is the {setting.removesuffix('_key')}"
    raise UserError(
        f"The records in {data.data_dir} {cause}. In --hparam_str, set data.{setting} to one of "
        f"the {feature_type} features among: {_describe_features(examples)}.",
        code="unknown_record_key",
    )


def _describe_features(examples: list[Features]) -> str:
    descriptions = []
    for feature_type in _FEATURE_TYPES:
        descriptions += [f"{key} ({feature_type})" for key in _keys(examples, feature_type)]
    return ", ".join(descriptions)


def _raw_shape(examples: list[Features], key: str, data: DataConfig) -> tuple[int, ...] | None:
    """Returns (height, width, channels) if the images are raw pixels, or None if encoded."""
    contents = _bytes_values(examples, key)
    if any(open_image(content) for content in contents):
        if data.image_shape:
            raise UserError(
                f"data.image_shape is for raw pixels, but {key} holds encoded images. Remove "
                "data.image_shape.",
                code="image_shape_mismatch",
            )
        return None
    num_bytes = statistics.mode(len(content) for content in contents)
    for shape in _candidate_shapes(examples[0], num_bytes, data):
        is_image_shape = len(shape) == 3 and shape[2] in (1, 3)
        if is_image_shape and num_bytes > 0 and math.prod(shape) == num_bytes:
            return shape
    raise UserError(
        f"{key} in {data.data_dir} holds {num_bytes} bytes, which are not a JPEG, PNG, GIF or BMP "
        "file. If they are raw uint8 pixels, and all images have one size, set "
        "data.image_shape=HEIGHT|WIDTH|CHANNELS, with 1 or 3 channels and that product.",
        code="image_shape_mismatch",
    )


def _candidate_shapes(example: Features, num_bytes: int, data: DataConfig) -> list[tuple[int, ...]]:
    """Returns the configured shape, else those with the record's own sides, else square ones."""
    if data.image_shape:
        if len(data.image_shape) == 2:
            return [(*data.image_shape, 1)]
        return [data.image_shape]
    height = _size_feature(example, "height")
    width = _size_feature(example, "width")
    if height and width:
        return [(height, width, 3), (height, width, 1)]
    # At most one of these fits, since no number is both a square and three times a square.
    rgb_side = math.isqrt(num_bytes // 3)
    grey_side = math.isqrt(num_bytes)
    return [(rgb_side, rgb_side, 3), (grey_side, grey_side, 1)]


def _weight(example: Features) -> float | None:
    if manifest.WEIGHT_KEY not in example:
        return None
    values = example[manifest.WEIGHT_KEY].float_list.value
    return values[0] if values else None


def _size_feature(example: Features, name: str) -> int:
    """Returns the integer feature `NAME` or `image/NAME`, or 0 if there is neither."""
    for key in (name, f"image/{name}"):
        if key in example and example[key].int64_list.value:
            return example[key].int64_list.value[0]
    return 0
