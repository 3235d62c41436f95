"""Generates the demo's images: shapes of random colour, size and position on noisy backgrounds."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageDraw

from tpu_utils import storage

CLASSES = ("circle", "cross", "square", "triangle")
_SIDE = 32


def draw_folder(folder: str, per_class: int, seed: int = 0, side: int = _SIDE) -> None:
    """Writes FOLDER/CLASS/NUMBER.png. Files that are already there are left as they are."""
    rng = np.random.default_rng(seed)
    for name in CLASSES:
        for number in range(per_class):
            # Drawn even if its file exists, so that later images get the same random numbers.
            content = io.BytesIO()
            _draw_shape(name, side, rng).save(content, "PNG")
            path = storage.join(folder, name, f"{number:04}.png")
            if not storage.exists(path):
                storage.write_bytes(path, content.getvalue())


def has_drawn(folder: str) -> bool:
    """Returns whether the folder holds the first image that `draw_folder` writes by default."""
    path = storage.join(folder, CLASSES[0], "0000.png")
    expected = _draw_shape(CLASSES[0], _SIDE, np.random.default_rng(0))
    try:
        stored = Image.open(io.BytesIO(storage.read_bytes(path)))
        return stored.tobytes() == expected.tobytes()
    except OSError:
        return False


def _draw_shape(name: str, side: int, rng: np.random.Generator) -> Image.Image:
    """Returns a square image of one bright shape on a dark, noisy background."""
    background = rng.integers(0, 70, 3) + rng.integers(0, 30, (side, side, 3))
    image = Image.fromarray(background.astype(np.uint8))
    pen = ImageDraw.Draw(image)
    colour = tuple(rng.integers(130, 256, 3).tolist())
    radius = rng.uniform(0.22, 0.36) * side
    x, y = rng.uniform(radius, side - radius, 2).tolist()  # The shape's centre.
    left, right = x - radius, x + radius
    top, bottom = y - radius, y + radius
    if name == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif name == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif name == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    else:  # A cross.
        pen.line((left, y, right, y), colour, side // 10)
        pen.line((x, top, x, bottom), colour, side // 10)
    return image
