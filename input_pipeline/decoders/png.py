"""Decodes a PNG of any colour type and bit depth. An animated PNG gives its default image."""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import cached_partial, switch
from input_pipeline.decoders import alpha, exif, header
from input_pipeline.limits import MAX_FILE_BYTES
from input_pipeline.pixel_range import PixelRange

MAGIC = b"\x89PNG\r\n\x1a\n"
_SECOND_CHUNK_OFFSET = 33  # After the magic bytes and the header chunk.
_MAX_CHUNKS = MAX_FILE_BYTES // 8192  # libpng writes pixels in chunks of that size.
_ALPHA_BIT = 4  # The highest bit of the colour type.

# The names of chunks, as integers.
_PIXELS = int.from_bytes(b"IDAT", "big")
_TRANSPARENCY = int.from_bytes(b"tRNS", "big")
_EXIF = int.from_bytes(b"eXIf", "big")


def decode(content: tf.Tensor) -> tf.Tensor:
    return _decode(None, content)


def decode_in_range(pixel_range: PixelRange, content: tf.Tensor) -> tf.Tensor:
    """Like `decode`, but rescales the values of a 16-bit file.

    The low end of `pixel_range` becomes black, and the high end becomes white. Files of other bit
    depths are decoded as usual.
    """
    (bit_depth,) = header.unpack(">24xB", content)
    return switch(tf.equal(bit_depth, 16), [decode, cached_partial(_decode, pixel_range)], content)


def has_transparency(content: tf.Tensor) -> tf.Tensor:
    """Whether a PNG file has an alpha channel or a transparent colour."""
    (colour_type,) = header.unpack(">25xB", content)
    transparency = _find_chunk(content, _TRANSPARENCY, stop_at=_PIXELS)
    return (colour_type >= _ALPHA_BIT) | tf.not_equal(transparency, b"")


def _decode(pixel_range: PixelRange | None, content: tf.Tensor) -> tf.Tensor:
    width, height, colour_type, second_chunk = header.unpack(">16xIIxB11xI", content)
    content = header.require_safe_size(content, height, width)
    has_alpha = colour_type >= _ALPHA_BIT
    has_exif = header.contains(content, "eXIf")
    # The fast path, for a file that can have neither transparency nor an orientation.
    is_simple = tf.equal(second_chunk, _PIXELS) & ~has_alpha & ~has_exif
    branches = [
        cached_partial(_decode_with_metadata, pixel_range),
        cached_partial(_decode_opaque, pixel_range),
    ]
    return switch(is_simple, branches, content, has_exif)


def _decode_with_metadata(
    pixel_range: PixelRange | None, content: tf.Tensor, has_exif: tf.Tensor
) -> tf.Tensor:
    """Decodes a file that may have transparency or an EXIF orientation."""
    # Always decoding four channels would not do: TensorFlow then gives a wrong alpha to an opaque
    # file of fewer than 8 bits.
    branches = [
        cached_partial(_decode_opaque, pixel_range),
        cached_partial(_decode_transparent, pixel_range),
    ]
    image = switch(has_transparency(content), branches, content)
    # Some programs put EXIF after the many pixel chunks. Search that far only if it may be there.
    exif_block = _find_chunk(content, _EXIF, stop_at=header.value_or_zero(~has_exif, _PIXELS))
    return exif.apply_orientation(image, exif.orientation(exif_block))


def _decode_opaque(pixel_range: PixelRange | None, content: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
    if not pixel_range:
        return tf.io.decode_png(content, 3)
    return _to_eight_bit(tf.io.decode_png(content, 3, tf.uint16), pixel_range)


def _decode_transparent(pixel_range: PixelRange | None, content: tf.Tensor) -> tf.Tensor:
    if not pixel_range:
        colour, opacity = tf.split(tf.io.decode_png(content, 4), [3, 1], -1)
        return alpha.composite_on_white(colour, opacity)
    rgba = tf.cast(tf.io.decode_png(content, 4, tf.uint16), tf.int32)
    colour, opacity = tf.split(rgba, [3, 1], -1)
    colour = _to_eight_bit(colour, pixel_range)
    return alpha.composite_on_white(colour, tf.cast(opacity // 256, tf.uint8))


def _to_eight_bit(values: tf.Tensor, pixel_range: PixelRange) -> tf.Tensor:
    low, high = pixel_range
    scaled = (tf.cast(values, tf.float32) - low) * (255 / (high - low))
    return tf.cast(tf.round(tf.clip_by_value(scaled, 0, 255)), tf.uint8)


def _find_chunk(content: tf.Tensor, wanted: int, stop_at: tf.Tensor | int) -> tf.Tensor:
    """Returns the data of the chunk named `wanted`, or b"" if none comes before `stop_at`."""
    end_of_file = 0  # What a name reads as, past the end.
    stop_names = [tf.convert_to_tensor(name, tf.int64) for name in (wanted, stop_at, end_of_file)]
    stop_names = tf.stack(stop_names)

    def bytes_to_skip(offset: tf.Tensor) -> tf.Tensor:
        size, name = header.unpack(">II", content, offset)
        chunk_bytes = size + 12  # With its size, name and checksum.
        return header.value_or_zero(tf.reduce_all(tf.not_equal(name, stop_names)), chunk_bytes)

    offset = header.skip_blocks(_SECOND_CHUNK_OFFSET, bytes_to_skip, _MAX_CHUNKS)
    size, name = header.unpack(">II", content, offset)
    return header.substring(content, offset + 8, header.value_or_zero(tf.equal(name, wanted), size))
