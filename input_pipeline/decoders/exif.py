"""Reads and applies the EXIF orientation, inside a graph."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import cached_partial, switch
from input_pipeline.decoders import header

_ORIENTATION_TAG = 0x0112
_TYPE_SHORT = 3
_TYPE_LONG = 4
_ENTRY_BYTES = 12
_SIGNATURES = (b"II*\0", b"MM\0*")  # Little-endian, big-endian.
# For orientations 1 to 8: whether to transpose, then to flip vertically, then horizontally.
_TRANSFORMS = (
    (0, 0, 0),
    (0, 0, 1),
    (0, 1, 1),
    (0, 1, 0),
    (1, 0, 0),
    (1, 0, 1),
    (1, 1, 1),
    (1, 1, 0),
)


def orientation(block: tf.Tensor) -> tf.Tensor:
    """Returns the orientation, 1 to 8, in an EXIF block that starts with its TIFF header.

    An empty or damaged block gives 1, which means upright.
    """
    matches = tf.cast(tf.equal(tf.strings.substr(block, 0, 4), _SIGNATURES), tf.int32)
    index = tf.reduce_sum(matches * [1, 2])  # 0 if neither signature matches.
    branches = [
        _default_orientation,
        cached_partial(_read_orientation, "<"),
        cached_partial(_read_orientation, ">"),
    ]
    return switch(index, branches, block)


def apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Rotates and flips an image to upright, like Pillow's `exif_transpose`."""
    transpose, flip_rows, flip_columns = tf.unstack(tf.gather(_TRANSFORMS, orientation - 1))
    image = tf.transpose(image, tf.stack([transpose, 1 - transpose, 2]))
    image = tf.raw_ops.Reverse(tensor=image, dims=tf.stack([flip_rows, flip_columns, 0]) > 0)
    return tf.ensure_shape(image, [None, None, 3])


def _default_orientation(block: tf.Tensor) -> tf.Tensor:
    return tf.constant(1)


def _read_orientation(byte_order: str, block: tf.Tensor) -> tf.Tensor:
    """Searches the first directory of tags. `byte_order` is "<" or ">", as in `struct`."""
    (directory_offset,) = header.unpack(f"{byte_order}4xI", block)
    (num_entries,) = header.unpack(f"{byte_order}H", block, directory_offset)
    entries_offset = directory_offset + 2
    entries_that_fit = tf.maximum(header.length(block) - entries_offset, 0) // _ENTRY_BYTES
    num_entries = tf.minimum(num_entries, entries_that_fit)
    entries = header.substring(block, entries_offset, num_entries * _ENTRY_BYTES)

    # An entry is six 16-bit words: the tag, the type, two for the count and two for the value.
    is_little_endian = byte_order == "<"
    words = tf.io.decode_raw(entries, tf.uint16, little_endian=is_little_endian)
    words = tf.cast(tf.reshape(words, [-1, _ENTRY_BYTES // 2]), tf.int32)
    tags, types, _, _, first_word, second_word = tf.unstack(words, axis=1)

    # The value should be a SHORT, in the first word, but some programs write a LONG.
    if is_little_endian:
        is_small_long = tf.equal(types, _TYPE_LONG) & tf.equal(second_word, 0)
        values = first_word
    else:
        is_small_long = tf.equal(types, _TYPE_LONG) & tf.equal(first_word, 0)
        values = tf.where(is_small_long, second_word, first_word)
    has_valid_type = tf.equal(types, _TYPE_SHORT) | is_small_long
    is_orientation = tf.equal(tags, _ORIENTATION_TAG) & has_valid_type & (values <= 8)
    return tf.maximum(tf.reduce_max(tf.where(is_orientation, values, 1)), 1)
