"""JPEG: whole and upright, or only a window of it, at the smallest scale that will do."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import bound, switch
from input_pipeline.decoders import exif, header

MAGIC = b"\xff\xd8\xff"
_DCT = "INTEGER_ACCURATE"  # As Pillow; the default is over a grey level away, and no faster.
_RATIOS = (1, 2, 4, 8)
_APP0, _APP1, _APP15, _COMMENT, _PADDING = 0xFFE0, 0xFFE1, 0xFFEF, 0xFFFE, 0xFFFF
_EXIF_NAME = r"Exif\x00\x00"
_EXIF = int.from_bytes(b"Exif", "big")


def decode(content: tf.Tensor) -> tf.Tensor:
    has_exif = header.mentions(content, _EXIF_NAME)
    return switch(has_exif, [_decode_as_stored, _decode_and_turn], content)


def is_upright(content: tf.Tensor) -> tf.Tensor:
    """Whether `content` is a JPEG that needs no turning, so that `decode_window` can take it."""
    return switch(header.mentions(content, _EXIF_NAME), [_is_jpeg, _is_upright], content)


def checked_shape(content: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`content`, once it is known to be within the limits, and its stored height and width."""
    height, width, _ = tf.unstack(tf.image.extract_jpeg_shape(content))
    return header.within_limits(content, height, width), tf.stack([height, width])


def decode_window(content: tf.Tensor, window: tf.Tensor, least_side: tf.Tensor) -> tf.Tensor:
    """The pixels of (top, left, height, width), shrunk by up to 8 but not below `least_side`."""
    spare = tf.reduce_min(window[2:]) >= [least_side * ratio for ratio in _RATIOS[1:]]
    halvings = tf.reduce_sum(tf.cast(spare, tf.int32))
    return switch(halvings, [bound(_decode_scaled, ratio) for ratio in _RATIOS], content, window)


def _decode_scaled(ratio: int, content: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_and_crop_jpeg(content, window // ratio, 3, ratio, dct_method=_DCT)


def _decode_as_stored(content: tf.Tensor) -> tf.Tensor:
    content, _ = checked_shape(content)
    return tf.io.decode_jpeg(content, 3, dct_method=_DCT)


def _decode_and_turn(content: tf.Tensor) -> tf.Tensor:
    return exif.turn_upright(_decode_as_stored(content), _orientation(content))


def _is_jpeg(content: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.strings.substr(content, 0, len(MAGIC)), MAGIC)


def _is_upright(content: tf.Tensor) -> tf.Tensor:
    return _is_jpeg(content) & tf.equal(_orientation(content), 1)


def _orientation(content: tf.Tensor) -> tf.Tensor:
    """Looks for EXIF among the metadata segments that come before the image's tables."""

    def segment(offset: tf.Tensor) -> tuple[tf.Tensor, ...]:
        marker, size, name, ending = header.unpack(">HHIH", content, offset)
        is_exif = tf.reduce_all(tf.equal([marker, name, ending], [_APP1, _EXIF, 0]))
        return marker, size, is_exif

    def stride(offset: tf.Tensor) -> tf.Tensor:
        marker, size, is_exif = segment(offset)
        is_metadata = (marker >= _APP0) & (marker <= _APP15) | tf.equal(marker, _COMMENT)
        is_padding = tf.equal(marker, _PADDING)
        return header.when(is_metadata & ~is_exif, size + 2) + header.when(is_padding, 1)

    offset = header.walk(2, stride)
    _, size, is_exif = segment(offset)
    return exif.orientation(
        header.text(content, offset + 10, header.when(is_exif & (size > 8), size - 8))
    )
