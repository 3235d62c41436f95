"""Decodes an uncompressed BMP of any bit depth.

TensorFlow's own decoder ignores the palette, and returns its indexes as grey levels.
"""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import switch
from input_pipeline.decoders import alpha, header

MAGIC = b"BM"
# Values of the compression field that mean no compression.
_UNCOMPRESSED = 0
_BIT_FIELDS = 3

_INFO_HEADER_OFFSET = 14
_MIN_INFO_BYTES = 40  # The OS/2 header is shorter.
_INFO_BYTES_WITH_ALPHA = 56
# The red, green, blue and alpha masks, if the file states none.
_DEFAULT_MASKS = (
    (0x7C00, 0x3E0, 0x1F, 0),  # 16 bits.
    (0xFF0000, 0xFF00, 0xFF, 0),  # 32 bits.
)


def decode(content: tf.Tensor) -> tf.Tensor:
    fields = header.unpack("<10x4I2xHI", content)
    pixels_offset, info_bytes, width, height, bit_depth, compression = fields
    content = header.require(
        content,
        (info_bytes >= _MIN_INFO_BYTES)
        & tf.reduce_any(tf.equal(bit_depth, [1, 4, 8, 16, 24, 32]))
        & tf.reduce_any(tf.equal(compression, [_UNCOMPRESSED, _BIT_FIELDS])),
        "A BMP file is compressed, in the OS/2 layout, or damaged. Save it as PNG.",
        code="unsupported_image_format",
    )
    # A negative height means that the top row comes first. It was read as unsigned.
    is_bottom_up = height < 2**31
    height = tf.where(is_bottom_up, height, 2**32 - height)
    content = header.require_safe_size(content, height, width)

    row_bytes = (width * bit_depth + 7) // 8
    stride = (width * bit_depth + 31) // 32 * 4  # Each row is padded to a multiple of 4 bytes.
    data = header.substring(content, pixels_offset, height * stride)
    data = header.require(
        data,
        header.length(data) >= (height - 1) * stride + row_bytes,  # The last row needs no padding.
        "A BMP file ends before its last row. It is damaged; replace it.",
        code="damaged_image",
    )
    rows = tf.reshape(header.to_uint8(data, tf.cast(height * stride, tf.int32)), [height, stride])
    rows = tf.raw_ops.Reverse(tensor=rows[:, :row_bytes], dims=[is_bottom_up, False])

    # Each branch returns a list of RGB pixels.
    branches = [_from_palette, _from_bgr, _from_bit_fields]
    branch_index = tf.where(bit_depth <= 8, 0, tf.where(tf.equal(bit_depth, 24), 1, 2))
    pixels = switch(branch_index, branches, rows, tf.cast(bit_depth, tf.int32), content)
    return tf.reshape(pixels, [height, -1, 3])[:, :width]


def _from_palette(rows: tf.Tensor, bit_depth: tf.Tensor, content: tf.Tensor) -> tf.Tensor:
    """For 1, 4 and 8 bits, where a pixel is an index into a palette."""
    (info_bytes,) = header.unpack("<14xI", content)
    entries = header.substring(content, _INFO_HEADER_OFFSET + info_bytes, 256 * 4)
    palette = tf.reshape(header.to_uint8(entries, 256 * 4), [256, 4])[:, 2::-1]  # BGRX to RGB.
    packed = tf.cast(tf.reshape(rows, [-1, 1]), tf.int32)
    shifts = tf.range(8 - bit_depth, -1, -bit_depth)
    indexes = tf.bitwise.right_shift(packed, shifts) % 2**bit_depth
    return tf.gather(palette, tf.reshape(indexes, [-1]))


def _from_bgr(rows: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    """For 24 bits."""
    return tf.reverse(tf.reshape(rows, [-1, 3]), [1])


def _from_bit_fields(rows: tf.Tensor, bit_depth: tf.Tensor, content: tf.Tensor) -> tf.Tensor:
    """For 16 and 32 bits, where a bit mask picks each channel out of a pixel."""
    info_bytes, compression, *stated_masks = header.unpack("<14xI12xI20x4I", content)
    has_alpha_mask = info_bytes >= _INFO_BYTES_WITH_ALPHA
    stated_masks[3] = header.value_or_zero(has_alpha_mask, stated_masks[3])
    default_masks = tf.gather(tf.constant(_DEFAULT_MASKS, tf.int64), bit_depth // 32)
    masks = tf.where(tf.equal(compression, _BIT_FIELDS), stated_masks, default_masks)

    bytes_per_pixel = bit_depth // 8
    padded = tf.pad(tf.reshape(rows, [-1, bytes_per_pixel]), [[0, 0], [0, 4 - bytes_per_pixel]])
    words = tf.expand_dims(tf.bitcast(padded, tf.uint32), 1)
    channels = tf.cast(tf.bitwise.bitwise_and(words, tf.cast(masks, tf.uint32)), tf.float32)
    # Slightly over 255, or rounding error would leave the brightest value at 254.
    rgba = tf.where(masks > 0, channels * 255.001 / tf.cast(masks, tf.float32), 255)
    colour, opacity = tf.split(tf.cast(rgba, tf.uint8), [3, 1], 1)
    return alpha.composite_on_white(colour, opacity)
