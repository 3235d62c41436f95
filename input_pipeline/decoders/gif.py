"""The first frame of a GIF.

TensorFlow's decoder reads every frame, paints transparent pixels black and ignores the canvas. So
it gets that one frame with a grey palette, which yields the palette indexes, and we do the rest.
"""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.decoders import header
from input_pipeline.limits import MAX_FILE_BYTES

MAGIC = b"GIF8"
_GLOBAL_PALETTE = 13  # Its offset.
_EXTENSION, _CONTROL, _FRAME = 0x21, 0xF9, 0x2C
_HAS_PALETTE, _INTERLACED = 0x80, 0x40  # Bits of the flags.
_GREYS = bytes(level for level in range(256) for _ in "rgb")


def decode(content: tf.Tensor) -> tf.Tensor:
    canvas_width, canvas_height, screen_flags = header.unpack("<6xHHB", content)
    global_bytes = _palette_bytes(screen_flags)
    control = _skip_extensions(content, _GLOBAL_PALETTE + global_bytes, until=_CONTROL)
    frame = _skip_extensions(content, control, until=-1)
    kind, left, top, width, height, flags = header.unpack("<BHHHHB", content, frame)
    content = header.require(
        content,
        tf.equal(kind, _FRAME),
        "A GIF file has no first frame. It is damaged; replace it.",
        code="damaged_image",
    )
    right = tf.maximum(canvas_width - left - width, 0)
    bottom = tf.maximum(canvas_height - top - height, 0)
    content = header.within_limits(content, top + height + bottom, left + width + right)

    local_bytes = _palette_bytes(flags)
    colours = tf.where(
        local_bytes > 0,
        header.text(content, frame + 10, local_bytes),
        tf.where(global_bytes > 0, header.text(content, _GLOBAL_PALETTE, global_bytes), _GREYS),
    )
    palette = tf.reshape(header.octets(colours, len(_GREYS)), [256, 3])
    control_flags, clear_index = header.unpack("3xB2xB", content, control)
    is_clear = (control < frame) & (control_flags % 2 > 0)
    background = tf.cast(header.when(is_clear, clear_index), tf.int32)
    is_white = is_clear & tf.equal([[index] for index in range(256)], background)
    palette = tf.where(is_white, tf.constant(255, tf.uint8), palette)

    indexes = _indexes(content, frame, flags, data=frame + 10 + local_bytes)
    canvas = tf.pad(indexes, [[top, bottom], [left, right]], constant_values=background)
    return tf.gather(palette, canvas)


def _palette_bytes(flags: tf.Tensor) -> tf.Tensor:
    return header.when(flags >= _HAS_PALETTE, 6 * 2 ** (flags % 8))


def _skip_extensions(content: tf.Tensor, start: tf.Tensor, until: int) -> tf.Tensor:
    """The offset of the first block that is no extension, or is one with the label `until`."""

    def stride(block: tf.Tensor) -> tf.Tensor:
        kind, label = header.unpack("BB", content, block)
        passes = tf.equal(kind, _EXTENSION) & tf.not_equal(label, until)
        return header.when(passes, _end_of_data(content, block + 2) - block)

    return header.walk(start, stride)


def _end_of_data(content: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Data comes in pieces, each led by its length, and ends with an empty one."""

    def stride(piece: tf.Tensor) -> tf.Tensor:
        (size,) = header.unpack("B", content, piece)
        return size + tf.sign(size)

    return header.walk(start, stride, most=MAX_FILE_BYTES // 255) + 1


def _indexes(content: tf.Tensor, frame: tf.Tensor, flags: tf.Tensor, data: tf.Tensor) -> tf.Tensor:
    size = header.text(content, frame + 5, 4)
    order = tf.where(flags // _INTERLACED % 2 > 0, bytes([_INTERLACED]), b"\0")
    pixels = header.text(content, data, _end_of_data(content, data + 1) - data)
    screen = [b"GIF89a", size, b"\xf7\0\0" + _GREYS]
    alone = tf.strings.join([*screen, bytes([_FRAME, 0, 0, 0, 0]), size, order, pixels, b";"])
    return tf.cast(tf.io.decode_gif(alone)[0, :, :, 0], tf.int32)
