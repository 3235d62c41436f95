"""Draws the demo's data: shapes of any colour, size and place, on noisy backgrounds."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image, ImageDraw

from tpu_utils import storage

CLASSES = ("circle", "cross", "square", "triangle")
_SIDE = 32


def draw_folder(folder: str, per_class: int, seed: int = 0, side: int = _SIDE) -> None:
    """Writes FOLDER/CLASS/NUMBER.png. Files that are already there are left as they are."""
    random = np.random.default_rng(seed)
    for name in CLASSES:
        for number in range(per_class):
            content, path = io.BytesIO(), storage.join(folder, name, f"{number:04}.png")
            _draw(name, side, random).save(content, "PNG")
            if not storage.exists(path):
                storage.write_bytes(path, content.getvalue())


def has_drawn(folder: str) -> bool:
    """Whether `draw_folder` has begun to fill this folder, with its default seed and side."""
    path = storage.join(folder, CLASSES[0], "0000.png")
    first = _draw(CLASSES[0], _SIDE, np.random.default_rng(0))
    try:
        return Image.open(io.BytesIO(storage.read_bytes(path))).tobytes() == first.tobytes()
    except OSError:
        return False


def _draw(name: str, side: int, random: np.random.Generator) -> Image.Image:
    background = random.integers(0, 70, 3) + random.integers(0, 30, (side, side, 3))
    image = Image.fromarray(background.astype(np.uint8))
    pen, colour = ImageDraw.Draw(image), tuple(random.integers(130, 256, 3).tolist())
    radius = random.uniform(0.22, 0.36) * side
    x, y = random.uniform(radius, side - radius, 2).tolist()
    left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
    if name == "circle":
        pen.ellipse((left, top, right, bottom), colour)
    elif name == "square":
        pen.rectangle((left, top, right, bottom), colour)
    elif name == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], colour)
    else:
        pen.line((left, y, right, y), colour, side // 10)
        pen.line((x, top, x, bottom), colour, side // 10)
    return image
