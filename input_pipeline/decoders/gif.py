"""Decodes the first frame of a GIF.

TensorFlow's decoder reads every frame, paints transparent pixels black and ignores the canvas. So
it is given a GIF of only that frame, with a palette of greys, which makes it return the palette
indexes. The real palette and the canvas are then applied here.
"""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.decoders import header
from input_pipeline.limits import MAX_FILE_BYTES

MAGIC = b"GIF8"
_GLOBAL_PALETTE_OFFSET = 13
_FRAME_HEADER_BYTES = 10

# The first byte of a block.
_EXTENSION = 0x21
_FRAME = 0x2C
# The label of the extension that says which palette index is transparent.
_GRAPHIC_CONTROL = 0xF9
# Bits of a flags byte.
_HAS_PALETTE = 0x80
_INTERLACED = 0x40

_GREY_PALETTE = b"".join(bytes([level, level, level]) for level in range(256))


def decode(content: tf.Tensor) -> tf.Tensor:
    canvas_width, canvas_height, canvas_flags = header.unpack("<6xHHB", content)
    first_block = _GLOBAL_PALETTE_OFFSET + _palette_bytes(canvas_flags)
    control_offset = _skip_extensions(content, first_block, stop_at_label=_GRAPHIC_CONTROL)
    frame_offset = _skip_extensions(content, control_offset)
    block_type, left, top, width, height, flags = header.unpack("<BHHHHB", content, frame_offset)
    content = header.require(
        content,
        tf.equal(block_type, _FRAME),
        "A GIF file has no first frame. It is damaged; replace it.",
        code="damaged_image",
    )
    # The margins between the frame and the edges of the canvas.
    right = tf.maximum(canvas_width - left - width, 0)
    bottom = tf.maximum(canvas_height - top - height, 0)
    content = header.require_safe_size(content, top + height + bottom, left + width + right)

    palette = _read_palette(content, canvas_flags, frame_offset, flags)
    control_flags, transparent_index = header.unpack("3xB2xB", content, control_offset)
    has_transparency = (control_offset < frame_offset) & (control_flags % 2 > 0)
    background = tf.cast(header.value_or_zero(has_transparency, transparent_index), tf.int32)
    is_transparent = has_transparency & tf.equal([[index] for index in range(256)], background)
    palette = tf.where(is_transparent, tf.constant(255, tf.uint8), palette)

    indexes = _decode_palette_indexes(content, frame_offset, flags)
    canvas = tf.pad(indexes, [[top, bottom], [left, right]], constant_values=background)
    return tf.gather(palette, canvas)


def _palette_bytes(flags: tf.Tensor) -> tf.Tensor:
    """Returns the size of the palette that the canvas's or a frame's flags announce, or 0."""
    return header.value_or_zero(flags >= _HAS_PALETTE, 6 * 2 ** (flags % 8))


def _read_palette(
    content: tf.Tensor, canvas_flags: tf.Tensor, frame_offset: tf.Tensor, frame_flags: tf.Tensor
) -> tf.Tensor:
    """Returns uint8 [256, 3]: the frame's own palette, else the global one, else greys."""
    global_bytes = _palette_bytes(canvas_flags)
    global_palette = header.substring(content, _GLOBAL_PALETTE_OFFSET, global_bytes)
    local_bytes = _palette_bytes(frame_flags)
    local_palette = header.substring(content, frame_offset + _FRAME_HEADER_BYTES, local_bytes)
    palette = tf.where(global_bytes > 0, global_palette, _GREY_PALETTE)
    palette = tf.where(local_bytes > 0, local_palette, palette)
    return tf.reshape(header.to_uint8(palette, 256 * 3), [256, 3])


def _skip_extensions(content: tf.Tensor, start: tf.Tensor, stop_at_label: int = -1) -> tf.Tensor:
    """Returns the offset of the first block that is not an extension, or has that label."""

    def bytes_to_skip(offset: tf.Tensor) -> tf.Tensor:
        block_type, label = header.unpack("BB", content, offset)
        is_skipped = tf.equal(block_type, _EXTENSION) & tf.not_equal(label, stop_at_label)
        return header.value_or_zero(is_skipped, _end_of_sub_blocks(content, offset + 2) - offset)

    return header.skip_blocks(start, bytes_to_skip)


def _end_of_sub_blocks(content: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Returns the offset after a run of sub-blocks. Each starts with its size; the last has 0."""

    def bytes_to_skip(offset: tf.Tensor) -> tf.Tensor:
        (size,) = header.unpack("B", content, offset)
        return size + tf.sign(size)  # With the size byte, but 0 for the last sub-block.

    return header.skip_blocks(start, bytes_to_skip, max_blocks=MAX_FILE_BYTES // 255) + 1


def _decode_palette_indexes(
    content: tf.Tensor, frame_offset: tf.Tensor, flags: tf.Tensor
) -> tf.Tensor:
    """Returns int32 [height, width], by decoding a new GIF of only this frame, in greys."""
    width_and_height = header.substring(content, frame_offset + 5, 4)
    new_flags = tf.where(flags // _INTERLACED % 2 > 0, bytes([_INTERLACED]), b"\0")
    data_offset = frame_offset + _FRAME_HEADER_BYTES + _palette_bytes(flags)
    data_end = _end_of_sub_blocks(content, data_offset + 1)  # The first byte is LZW's code size.
    new_file = tf.strings.join(
        [
            b"GIF89a",
            width_and_height,
            b"\xf7\0\0" + _GREY_PALETTE,  # The flags announce a global palette of 256 colours.
            bytes([_FRAME, 0, 0, 0, 0]),  # A frame at the top left.
            width_and_height,
            new_flags,
            header.substring(content, data_offset, data_end - data_offset),
            b";",  # The end of the file.
        ]
    )
    return tf.cast(tf.io.decode_gif(new_file)[0, :, :, 0], tf.int32)
