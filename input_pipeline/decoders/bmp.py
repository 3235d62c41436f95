"""Uncompressed BMP of any depth. TensorFlow's own decoder takes palette indexes for greys."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import switch
from input_pipeline.decoders import alpha, header

MAGIC = b"BM"
_PLAIN, _BIT_FIELDS = 0, 3  # Compressions.
_INFO, _INFO_BYTES, _INFO_WITH_ALPHA_BYTES = 14, 40, 56
_DEFAULT_MASKS = ((0x7C00, 0x3E0, 0x1F, 0), (0xFF0000, 0xFF00, 0xFF, 0))  # For 16 and 32 bits.


def decode(content: tf.Tensor) -> tf.Tensor:
    start, info_bytes, width, height, depth, compression = header.unpack("<10x4I2xHI", content)
    content = header.require(
        content,
        (info_bytes >= _INFO_BYTES)
        & tf.reduce_any(tf.equal(depth, [1, 4, 8, 16, 24, 32]))
        & tf.reduce_any(tf.equal(compression, [_PLAIN, _BIT_FIELDS])),
        "A BMP file is compressed, in the OS/2 layout, or damaged. Save it as PNG.",
        code="unsupported_image_format",
    )
    is_bottom_up = height < 2**31  # That is, not negative.
    height = tf.where(is_bottom_up, height, 2**32 - height)
    content = header.within_limits(content, height, width)

    used, stride = (width * depth + 7) // 8, (width * depth + 31) // 32 * 4
    stored = header.text(content, start, height * stride)
    stored = header.require(
        stored,
        header.length(stored) >= (height - 1) * stride + used,  # The last padding may be left out.
        "A BMP file ends before its last row. It is damaged; replace it.",
        code="damaged_image",
    )
    rows = tf.reshape(header.octets(stored, tf.cast(height * stride, tf.int32)), [height, stride])
    rows = tf.raw_ops.Reverse(tensor=rows[:, :used], dims=[is_bottom_up, False])
    kind = tf.where(depth <= 8, 0, tf.where(tf.equal(depth, 24), 1, 2))
    branches = [_from_palette, _from_bytes, _from_bit_fields]
    pixels = switch(kind, branches, rows, tf.cast(depth, tf.int32), content)
    return tf.reshape(pixels, [height, -1, 3])[:, :width]


def _from_palette(rows: tf.Tensor, depth: tf.Tensor, content: tf.Tensor) -> tf.Tensor:
    (info_bytes,) = header.unpack("<14xI", content)
    entries = header.octets(header.text(content, _INFO + info_bytes, 256 * 4), 256 * 4)
    palette = tf.reshape(entries, [256, 4])[:, 2::-1]
    octets = tf.cast(tf.reshape(rows, [-1, 1]), tf.int32)
    indexes = tf.bitwise.right_shift(octets, tf.range(8 - depth, -1, -depth)) % 2**depth
    return tf.gather(palette, tf.reshape(indexes, [-1]))


def _from_bytes(rows: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    return tf.reverse(tf.reshape(rows, [-1, 3]), [1])


def _from_bit_fields(rows: tf.Tensor, depth: tf.Tensor, content: tf.Tensor) -> tf.Tensor:
    info_bytes, compression, *stated = header.unpack("<14xI12xI20x4I", content)
    stated[3] = header.when(info_bytes >= _INFO_WITH_ALPHA_BYTES, stated[3])
    default = tf.gather(tf.constant(_DEFAULT_MASKS, tf.int64), depth // 32)
    masks = tf.where(tf.equal(compression, _BIT_FIELDS), stated, default)
    octets = tf.pad(tf.reshape(rows, [-1, depth // 8]), [[0, 0], [0, 4 - depth // 8]])
    words = tf.expand_dims(tf.bitcast(octets, tf.uint32), 1)
    fields = tf.cast(tf.bitwise.bitwise_and(words, tf.cast(masks, tf.uint32)), tf.float32)
    levels = tf.where(masks > 0, fields * 255.001 / tf.cast(masks, tf.float32), 255)
    return alpha.on_white(*tf.split(tf.cast(levels, tf.uint8), [3, 1], 1))
