import io

import numpy as np
from PIL import Image


def encoded(image, file_format, **options):
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def picture(width=60, height=40, seed=0):
    patches = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height))


def damaged_jpeg():
    """Its segments are in order, but its scan names tables that do not exist."""
    content = encoded(picture(), "JPEG")
    at = content.index(b"\xff\xda") + 6
    return content[:at] + b"\x33" + content[at + 1 :]
