"""Reads and checks the fields of a file inside a graph. A read past the end gives zeros."""

from __future__ import annotations

import struct
from collections.abc import Callable

import tensorflow as tf

from hparams.errors import graph_tags
from input_pipeline.limits import MAX_FILE_BYTES, MAX_PIXELS


def length(content: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(content), tf.int64)


def text(content: tf.Tensor, offset: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Up to `size` bytes from `offset`. Offsets and sizes are int64 throughout."""
    offset, size = (tf.convert_to_tensor(value, tf.int64) for value in (offset, size))
    return tf.strings.substr(content, tf.minimum(offset, length(content)), size)


def octets(content: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The first `count` bytes, at least one, as uint8."""
    return tf.raw_ops.DecodePaddedRaw(input_bytes=content, fixed_length=count, out_type=tf.uint8)


def unpack(layout: str, content: tf.Tensor, offset: tf.Tensor | None = None) -> list[tf.Tensor]:
    """`struct.unpack_from` for unsigned fields of up to 4 bytes, which come as int64."""
    size = struct.calcsize(layout)
    # What a 1 in each byte adds to each field.
    places = [struct.unpack(layout, (256**at).to_bytes(size, "little")) for at in range(size)]
    digits = octets(content if offset is None else text(content, offset, size), size)
    digits = tf.cast(tf.expand_dims(digits, 1), tf.int64)
    return tf.unstack(tf.reduce_sum(digits * tf.constant(places, tf.int64), 0), len(places[0]))


def mentions(content: tf.Tensor, name: str) -> tf.Tensor:
    """Whether the regex `name` occurs anywhere. That is quicker to learn than by a `walk`."""
    return length(tf.strings.regex_replace(content, name, "", False)) < length(content)


def walk(start: tf.Tensor, stride: Callable[[tf.Tensor], tf.Tensor], most: int = 4096) -> tf.Tensor:
    """Goes from block to block, to the first whose `stride` is 0. Real metadata has far fewer
    blocks than `most`."""

    def step(offset: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = tf.ensure_shape(stride(offset), [])
        return offset + size, size > 0

    state = tf.convert_to_tensor(start, tf.int64), tf.constant(True)
    return tf.while_loop(lambda _, moved: moved, step, state, maximum_iterations=most)[0]


def when(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, or else 0."""
    return value * tf.cast(condition, tf.int64)


def require(
    content: tf.Tensor, condition: tf.Tensor, message: str, *values: tf.Tensor, code: str
) -> tf.Tensor:
    """`content`, once `condition` holds. `values` fill the message's braces."""
    opening_tag, closing_tag = graph_tags(code)
    first, *pieces = f"{opening_tag}{message}{closing_tag}".split("{}")
    parts = [first]
    for value, piece in zip(values, pieces, strict=True):
        parts += [value if value.dtype == tf.string else tf.strings.as_string(value), piece]
    check = tf.raw_ops.Assert(condition=condition, data=[tf.strings.join(parts)])
    with tf.control_dependencies([check]):
        return tf.identity(content)


def within_limits(content: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    """`content`, once its size and the size that its header states are known to be safe."""
    size = tf.strings.length(content)
    pixels = tf.cast(height, tf.float64) * tf.cast(width, tf.float64)  # No integer overflow.
    return require(
        content,
        (pixels > 0) & (pixels <= MAX_PIXELS) & (size <= MAX_FILE_BYTES),
        "An image has {} x {} pixels in {} bytes, but must have from 1 pixel to "
        f"{MAX_PIXELS // 10**6} megapixels, in at most {MAX_FILE_BYTES >> 20} MiB. "
        "Shrink it, or replace it if it is damaged.",
        width,
        height,
        size,
        code="image_size_out_of_range",
    )
