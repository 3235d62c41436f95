"""Generates the folders of images that the benchmarks read."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from benchmarks import workloads
from benchmarks.report import Conditions

_FOLDER_CLASSES = 10
_TABLE_CLASSES = 1000
_ROTATE_90_DEGREES = 6  # An EXIF orientation.


def class_folders(source: str, count: int, conditions: Conditions) -> Path:
    """Returns a new folder with `count` copies of the source's JPEG files, in ten classes."""
    root = Path(tempfile.mkdtemp(dir=conditions.scratch))
    for label in range(_FOLDER_CLASSES):
        (root / str(label)).mkdir()
    for number, file in enumerate(workloads.repeated_jpeg_files(source, count)):
        copy = root / str(number % _FOLDER_CLASSES) / f"{number}.jpg"
        copy.write_bytes(_unique(file.read_bytes(), number))
    return root


def with_label_file(root: Path, count: int) -> tuple[Path, Path]:
    """Writes `count` tiny images with ImageNet-style names, and a shuffled CSV of their labels.

    Returns the folder and the CSV file.
    """
    folder = root / "images"
    rng = np.random.default_rng(0)
    per_class = count // _TABLE_CLASSES

    def class_name(number: int) -> str:
        return f"n{number // per_class:08}"

    def file_name(number: int) -> str:
        return f"{class_name(number)}/{class_name(number)}_{number}.JPEG"

    for label in range(_TABLE_CLASSES):
        (folder / f"n{label:08}").mkdir(parents=True)
    for number in range(count):
        # Noise, since images with the same pixels would count as one.
        image = Image.frombytes("RGB", (8, 8), rng.bytes(8 * 8 * 3))
        image.save(f"{folder}/{file_name(number)}", "JPEG")

    labels = root / "labels.csv"
    with labels.open("w") as table:
        table.write("file,label\n")
        for number in rng.permutation(count):
            table.write(f"{file_name(number)},{class_name(number)}\n")
    return folder, labels


def write_phone_photo(source: Path, target: Path, size: tuple[int, int]) -> None:
    """Enlarges a photo to `size`, and saves it as a phone would: noisy, and rotated by EXIF."""
    width, height = size
    pixels = np.asarray(Image.open(source).convert("RGB").resize(size))
    noise = np.random.default_rng(0).integers(-6, 7, (height, width, 3), np.int16)
    photo = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _ROTATE_90_DEGREES
    target.parent.mkdir(parents=True, exist_ok=True)
    photo.save(target, quality=92, exif=exif)


def _unique(jpeg: bytes, number: int) -> bytes:
    """Appends a number after the image's end, so that no two files are identical."""
    return jpeg + b"%d" % number
