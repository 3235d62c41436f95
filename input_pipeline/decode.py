"""Decodes an image file to upright RGB pixels, in standard TensorFlow ops.

Training, evaluation and the SavedModel all decode here. The pixels match those that `convert` gets
from Pillow. `tf.io.decode_image` would not do: it ignores EXIF rotation and drops transparency.
"""

from __future__ import annotations

import tensorflow as tf

from input_pipeline.branching import cached_partial, switch
from input_pipeline.decoders import bmp, gif, header, jpeg, png
from input_pipeline.pixel_range import PixelRange

# Other things that people often send, each with a regex for its first 12 bytes, so that the error
# can say what the file is. `\C` matches any byte.
_UNSUPPORTED = {
    "a WebP file": r"RIFF\C{4}WEBP",
    "a TIFF file": r"(II\*\x00|MM\x00\*)\C*",
    "a HEIC or AVIF file": r"\C{4}ftyp\C*",
    "base64 text instead of the file's bytes": r"(/9j/|_9j_|iVBOR|data:image)\C*",
    "an empty file": r"",
    "of no known format": r"\C*",
}


def decode(content: tf.Tensor, scale: PixelRange | None = None) -> tf.Tensor:
    """Decodes a JPEG, PNG, GIF or BMP file to uint8 [height, width, 3].

    `scale` gives the values that are black and white in a 16-bit PNG.
    """
    decoder_by_magic = {
        jpeg.MAGIC: jpeg.decode,
        png.MAGIC: cached_partial(png.decode_in_range, scale) if scale else png.decode,
        gif.MAGIC: gif.decode,
        bmp.MAGIC: bmp.decode,
        b"": _raise_unsupported,  # Every file starts with the empty string.
    }
    magics = list(decoder_by_magic)
    prefixes = tf.strings.substr(content, [0] * len(magics), [len(magic) for magic in magics])
    index = _index_of_first_true(tf.equal(prefixes, magics))
    return switch(index, list(decoder_by_magic.values()), tf.ensure_shape(content, []))


def _index_of_first_true(matches: tf.Tensor) -> tf.Tensor:
    return tf.argmax(matches, output_type=tf.int32)  # Ties go to the lowest index.


def _raise_unsupported(content: tf.Tensor) -> tf.Tensor:
    prefix = tf.strings.substr(content, 0, 12)
    matches = [tf.strings.regex_full_match(prefix, pattern) for pattern in _UNSUPPORTED.values()]
    description = tf.gather(list(_UNSUPPORTED), _index_of_first_true(matches))
    content = header.require(
        content,
        False,
        "An image is {}. Only JPEG, PNG, GIF and BMP are decoded here. Save it as one of those, "
        "or use `tputrain convert` or `tputrain predict`, which take the other formats too.",
        description,
        code="unsupported_image_format",
    )
    return tf.io.decode_png(content, 3)  # Never runs. It gives the branch its output type.
