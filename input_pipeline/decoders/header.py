"""Reads and checks the binary fields of a file, inside a graph.

`content` is always the file, as a scalar string tensor. Offsets and sizes are int64. Reading past
the end of the file is not an error: it gives zeros, or a shorter string.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

import tensorflow as tf

from hparams.errors import graph_tags
from input_pipeline.limits import MAX_FILE_BYTES, MAX_PIXELS


def length(content: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(content), tf.int64)


def substring(content: tf.Tensor, offset: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns up to `size` bytes from `offset`, as a string."""
    offset = tf.convert_to_tensor(offset, tf.int64)
    size = tf.convert_to_tensor(size, tf.int64)
    return tf.strings.substr(content, tf.minimum(offset, length(content)), size)


def to_uint8(content: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns the first `count` bytes as a vector, padded with zeros. `count` must not be 0."""
    return tf.raw_ops.DecodePaddedRaw(input_bytes=content, fixed_length=count, out_type=tf.uint8)


def unpack(layout: str, content: tf.Tensor, offset: tf.Tensor | None = None) -> list[tf.Tensor]:
    """Like `struct.unpack_from`, for unsigned fields of up to 4 bytes. Returns int64 scalars."""
    size = struct.calcsize(layout)
    # A field is a weighted sum of bytes. To get one byte's weight in every field, unpack a buffer
    # in which that byte is 1 and the others are 0.
    weights = [struct.unpack(layout, (256**byte).to_bytes(size, "little")) for byte in range(size)]
    if offset is not None:
        content = substring(content, offset, size)
    values = tf.cast(tf.expand_dims(to_uint8(content, size), 1), tf.int64)
    fields = tf.reduce_sum(values * tf.constant(weights, tf.int64), 0)
    return tf.unstack(fields, num=len(weights[0]))


def contains(content: tf.Tensor, pattern: str) -> tf.Tensor:
    """Whether the regex occurs anywhere in the file. That is faster than walking its blocks."""
    without_match = tf.strings.regex_replace(content, pattern, "", replace_global=False)
    return length(without_match) < length(content)


def skip_blocks(
    start: tf.Tensor, bytes_to_skip: Callable[[tf.Tensor], tf.Tensor], max_blocks: int = 4096
) -> tf.Tensor:
    """Moves from block to block, and returns the first offset where `bytes_to_skip` returns 0.

    It gives up after `max_blocks`, which is far more than the metadata of a real file has.
    """

    def step(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = tf.ensure_shape(bytes_to_skip(offset), [])
        return offset + size, size > 0

    initial_state = (tf.convert_to_tensor(start, tf.int64), tf.constant(True))
    offset, _ = tf.while_loop(
        lambda _, has_moved: has_moved, step, initial_state, maximum_iterations=max_blocks
    )
    return offset


def value_or_zero(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Returns `value` if the condition holds, else 0, as int64."""
    return value * tf.cast(condition, tf.int64)


def require(
    content: tf.Tensor, condition: tf.Tensor, message: str, *values: tf.Tensor, code: str
) -> tf.Tensor:
    """Asserts the condition, and returns `content`. `values` fill the `{}` in the message.

    Use the returned tensor from then on, so that the assertion runs before any decoding.
    """
    opening_tag, closing_tag = graph_tags(code)
    texts = f"{opening_tag}{message}{closing_tag}".split("{}")
    parts = [texts[0]]
    for value, following_text in zip(values, texts[1:], strict=True):
        parts.append(value if value.dtype == tf.string else tf.strings.as_string(value))
        parts.append(following_text)
    assertion = tf.raw_ops.Assert(condition=condition, data=[tf.strings.join(parts)])
    with tf.control_dependencies([assertion]):
        return tf.identity(content)


def require_safe_size(content: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """Asserts that the file's bytes and pixels are within the limits, and returns `content`."""
    num_bytes = tf.strings.length(content)
    pixels = tf.cast(height, tf.float64) * tf.cast(width, tf.float64)  # Integers could overflow.
    return require(
        content,
        (pixels > 0) & (pixels <= MAX_PIXELS) & (num_bytes <= MAX_FILE_BYTES),
        "An image has {} x {} pixels in {} bytes, but must have from 1 pixel to "
        f"{MAX_PIXELS // 10**6} megapixels, in at most {MAX_FILE_BYTES >> 20} MiB. "
        "Shrink it, or replace it if it is damaged.",
        width,
        height,
        num_bytes,
        code="image_size_out_of_range",
    )
