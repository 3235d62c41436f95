"""From an image file's bytes to upright RGB pixels, in standard TensorFlow ops.

Training, evaluation and the SavedModel all decode here. The result is what `convert` makes of the
same file with Pillow, which `tf.io.decode_image` is not: it ignores EXIF and drops transparency.
"""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import bound, switch
from input_pipeline.decoders import bmp, gif, header, jpeg, png
from input_pipeline.pixel_range import PixelRange

# What else is commonly sent, by a pattern for its first bytes, so that the refusal can name it.
_OTHERS = (
    ("a WebP file", r"RIFF\C{4}WEBP"),
    ("a TIFF file", r"(II\*\x00|MM\x00\*)\C*"),
    ("a HEIC or AVIF file", r"\C{4}ftyp\C*"),
    ("base64 text, where the bytes of the file belong", r"(/9j/|_9j_|iVBOR|data:image)\C*"),
    ("an empty file", r""),
    ("of no known format", r"\C*"),
)


def decode(content: tf.Tensor, scale: PixelRange | None = None) -> tf.Tensor:
    """uint8 [height, width, 3], from a JPEG, PNG, GIF or BMP file. `scale` is for 16-bit PNGs."""
    decoders = {
        jpeg.MAGIC: jpeg.decode,
        png.MAGIC: bound(png.decode_in_range, scale) if scale else png.decode,
        gif.MAGIC: gif.decode,
        bmp.MAGIC: bmp.decode,
        b"": _refuse,  # It matches anything.
    }
    magics, branches = list(decoders), list(decoders.values())
    starts = tf.strings.substr(content, [0] * len(magics), [len(magic) for magic in magics])
    return switch(_first(tf.equal(starts, magics)), branches, tf.ensure_shape(content, []))


def _first(matches: tf.Tensor) -> tf.Tensor:
    return tf.argmax(matches, output_type=tf.int32)  # Ties go to the lowest index.


def _refuse(content: tf.Tensor) -> tf.Tensor:
    names, patterns = zip(*_OTHERS, strict=True)
    start = tf.strings.substr(content, 0, 12)
    what = tf.gather(names, _first([tf.strings.regex_full_match(start, p) for p in patterns]))
    content = header.require(
        content,
        False,
        "An image is {}. Only JPEG, PNG, GIF and BMP are decoded here. Save it as one of those, "
        "or use `tputrain convert` or `tputrain predict`, which take the other formats too.",
        what,
        code="unsupported_image_format",
    )
    return tf.io.decode_png(content, 3)  # Never reached; it gives the branch its type.
