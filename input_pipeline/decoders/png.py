"""PNG of every colour type and depth. An animated one gives its still image."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import bound, switch
from input_pipeline.decoders import alpha, exif, header
from input_pipeline.limits import MAX_FILE_BYTES
from input_pipeline.pixel_range import PixelRange

MAGIC = b"\x89PNG\r\n\x1a\n"
_SECOND_CHUNK = 33  # The offset after the header chunk.
_MOST_CHUNKS = MAX_FILE_BYTES // 8192  # libpng writes pixels in chunks of that size.
_HAS_ALPHA = 4  # A bit of the colour type.
_PIXELS, _TRANSPARENCY, _EXIF = (
    int.from_bytes(name, "big") for name in (b"IDAT", b"tRNS", b"eXIf")
)


def decode(content: tf.Tensor) -> tf.Tensor:
    return _decode(None, content)


def decode_in_range(scale: PixelRange, content: tf.Tensor) -> tf.Tensor:
    """`scale` says which values are black and white, if the file has 16 bits."""
    (depth,) = header.unpack(">24xB", content)
    return switch(tf.equal(depth, 16), [decode, bound(_decode, scale)], content)


def _decode(scale: PixelRange | None, content: tf.Tensor) -> tf.Tensor:
    width, height, colour_type, second_name = header.unpack(">16xIIxB11xI", content)
    content = header.within_limits(content, height, width)
    has_alpha = colour_type >= _HAS_ALPHA
    has_exif = header.mentions(content, "eXIf")
    is_bare = tf.equal(second_name, _PIXELS) & ~has_alpha & ~has_exif
    branches = [bound(_decode_any, scale), bound(_decode_opaque, scale)]
    return switch(is_bare, branches, content, has_alpha, has_exif)


def _decode_any(
    scale: PixelRange | None, content: tf.Tensor, has_alpha: tf.Tensor, has_exif: tf.Tensor
) -> tf.Tensor:
    # Asked for four channels, TensorFlow gives an opaque file of under 8 bits a wrong alpha.
    is_clear = has_alpha | tf.not_equal(_chunk(content, _TRANSPARENCY, before=_PIXELS), b"")
    branches = [bound(_decode_opaque, scale), bound(_decode_on_white, scale)]
    image = switch(is_clear, branches, content)
    # Some writers put EXIF after the pixels, whose many chunks are worth passing only then.
    found = _chunk(content, _EXIF, before=header.when(~has_exif, _PIXELS))
    return exif.turn_upright(image, exif.orientation(found))


def _decode_opaque(scale: PixelRange | None, content: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    if not scale:
        return tf.io.decode_png(content, 3)
    return _to_eight_bit(tf.io.decode_png(content, 3, tf.uint16), scale)


def _decode_on_white(scale: PixelRange | None, content: tf.Tensor) -> tf.Tensor:
    if not scale:
        return alpha.on_white(*tf.split(tf.io.decode_png(content, 4), [3, 1], -1))
    layers = tf.cast(tf.io.decode_png(content, 4, tf.uint16), tf.int32)
    colour, opacity = tf.split(layers, [3, 1], -1)
    return alpha.on_white(_to_eight_bit(colour, scale), tf.cast(opacity // 256, tf.uint8))


def _to_eight_bit(values: tf.Tensor, scale: PixelRange) -> tf.Tensor:
    low, high = scale
    scaled = (tf.cast(values, tf.float32) - low) * (255 / (high - low))
    return tf.cast(tf.round(tf.clip_by_value(scaled, 0, 255)), tf.uint8)


def _chunk(content: tf.Tensor, wanted: int, before: tf.Tensor | int) -> tf.Tensor:
    """The data of the chunk of that name; empty if one called `before` comes first."""
    stops = tf.stack([tf.convert_to_tensor(name, tf.int64) for name in (wanted, before, 0)])

    def stride(offset: tf.Tensor) -> tf.Tensor:
        size, name = header.unpack(">II", content, offset)
        return header.when(tf.reduce_all(tf.not_equal(name, stops)), size + 12)

    found = header.walk(_SECOND_CHUNK, stride, _MOST_CHUNKS)
    size, name = header.unpack(">II", content, found)
    return header.text(content, found + 8, header.when(tf.equal(name, wanted), size))
