"""A run's first training images, as its step has them before normalising: a grid, or files."""

from __future__ import annotations

import io
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from hparams import Config
from hparams.resolve import Choices
from input_pipeline import mixing
from input_pipeline.datasets import images_of, train_dataset
from input_pipeline.source import Source
from models.context import Context
from tpu_utils import progress, storage
from tpu_utils.runtime import Device
from tputrain.data import outputs, spreadsheet
from training import description, planning

_log = logging.getLogger(__name__)
_COLUMNS, _TILES = 8, 32
_SIDE, _GAP, _LINE = 160, 10, 17  # In pixels.
_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class Tile(NamedTuple):
    pixels: np.ndarray  # uint8 [S, S, 3].
    shares: list[tuple[float, list[int]]]  # Of the target, with their classes; its own come first.


def of_run(
    choices: Choices, device: Device, grid: str | None, folder: str | None, count: int
) -> None:
    """Draws the first images in the file `grid`, and saves `count` of them in `folder`."""
    plan = planning.make(choices, device, download=False)
    _log.info("Drawing the input of this run:\n%s", description.describe(plan))
    run, names = (plan.config, plan.source, device.replicas), plan.source.class_names
    if grid:
        storage.write_bytes(grid, draw(list(first_tiles(*run)), names))
    if folder:
        tiles = progress.bar("Saving", count, "image", iterable=first_tiles(*run, count), delay=2)
        save(folder, tiles, names)


def first_tiles(
    config: Config, source: Source, replicas: int, count: int = _TILES
) -> Iterator[Tile]:
    return itertools.islice(_tiles(config, source, replicas), count)


def _tiles(config: Config, source: Source, replicas: int) -> Iterator[Tile]:
    size = min(config.train.batch_size // replicas // config.train.grad_accum_steps, _TILES)
    for number, batch in enumerate(train_dataset(config, source, batch_size=size)):
        images = tf.cast(images_of(config, batch, config.train_size), tf.float32)
        mixed = mixing.Mixed(images, tf.ones([size]), list(range(size)))
        if mixing.is_on(config.data):
            mixed = mixing.mix(images, config.data, Context(config.train.seed, number).key)
        classes = [row[row >= 0].tolist() for row in batch[1].numpy()]
        pixels, shares = np.rint(mixed.images).astype(np.uint8), mixed.share.numpy().tolist()
        for own, other in enumerate(mixed.partners):
            parts = [(shares[own], classes[own]), (1 - shares[own], classes[other])]
            is_pure = classes[own] == classes[other] or shares[own] == 1
            yield Tile(pixels[own], [(1.0, classes[own])] if is_pure else parts)


def caption(tile: Tile, class_names: Sequence[str]) -> list[str]:
    """Ids stand beside the names, which the font may lack the letters for."""
    return [
        f"{share:.0%} " * (len(tile.shares) > 1)
        + (", ".join(f"{class_names[index]} ({index})" for index in classes) or "no label")
        for share, classes in tile.shares
    ]


def draw(tiles: Sequence[Tile], class_names: Sequence[str]) -> bytes:
    """A PNG file."""
    captions = [caption(tile, class_names) for tile in tiles]
    width, height = _SIDE + _GAP, _SIDE + _GAP + _LINE * max(map(len, captions))
    rows = math.ceil(len(tiles) / _COLUMNS)
    page = Image.new("RGB", (_GAP + _COLUMNS * width, _GAP + rows * height), "white")
    pen, font = ImageDraw.Draw(page), _font()
    for index, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        # Small images keep their pixels sharp, so that none seems to have detail that it lacks.
        method = Image.Resampling.NEAREST if len(tile.pixels) <= _SIDE else Image.Resampling.BICUBIC
        page.paste(Image.fromarray(tile.pixels).resize((_SIDE, _SIDE), method), (left, top))
        for number, line in enumerate(lines):
            pen.text((left, top + _SIDE + 2 + number * _LINE), _fitted(line, font), "black", font)
    return _png(page, outputs.GRID_SOFTWARE)


def save(folder: str, tiles: Iterable[Tile], class_names: Sequence[str]) -> None:
    """A PNG file to each tile, and a table of their labels, in place of any that it saved there."""
    rows = []
    for number, tile in enumerate(tiles):
        name = f"augmented-{number:05d}.png"
        content = _png(Image.fromarray(tile.pixels), outputs.SAMPLE_SOFTWARE)
        storage.write_bytes(storage.join(folder, name), content)
        rows += [
            {"file": name, "label": "|".join(class_names[i] for i in ids), "share": round(share, 4)}
            for share, ids in tile.shares
        ]
    spreadsheet.write(storage.join(folder, outputs.SAMPLE_TABLE_NAME), outputs.SAMPLE_COLUMNS, rows)
    saved = set(filter(outputs.SAMPLE_NAME.fullmatch, storage.names_in(folder)))
    for name in saved - {row["file"] for row in rows}:
        storage.remove(storage.join(folder, name))


def _png(image: Image.Image, software: str) -> bytes:
    """`software` tells a later command that it may replace the file."""
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", software)
    file = io.BytesIO()
    image.save(file, "PNG", pnginfo=text)
    return file.getvalue()


def _font() -> _Font:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12)  # It has more scripts than Pillow's own.
    except OSError:
        return ImageFont.load_default(13)


def _fitted(text: str, font: _Font) -> str:
    """Shortens the middle, which keeps the share and the id."""
    whole = text = " ".join(text.split())
    kept = min(len(whole), _SIDE)
    while font.getlength(text) > _SIDE:
        kept -= 1
        text = f"{whole[: kept * 2 // 3]}...{whole[len(whole) - kept // 3 :]}"
    return text
