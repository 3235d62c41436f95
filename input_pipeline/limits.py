"""The largest inputs that are accepted. An image is checked before any pixel is decoded."""

# TensorFlow's JPEG decoder stops at 2**29 bytes, which is 134 million pixels of CMYK.
MAX_PIXELS = 130_000_000
MAX_FILE_BYTES = 512 * 2**20
MAX_CLASSES = 100_000  # A larger label is probably an image id or a mistake, and not a class.
