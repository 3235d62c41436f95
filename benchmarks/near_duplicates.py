"""Measures the time and memory of grouping near-duplicates, and how the time grows.

python -m benchmarks.near_duplicates CIFAR_DIR [COUNT]

CIFAR_DIR holds CIFAR-10 as CLASS/NAME.jpg. Its images are rotated and flipped until there are COUNT
of them: by default, the most that `convert` groups. Memory is read from Linux's /proc.
"""

from __future__ import annotations

import itertools
import multiprocessing
import re
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.report import Measurement
from tputrain.data import near_duplicates

_EVAL_SHARE = 0.2


def load(folder: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns `count` thumbnails and their classes."""
    # In this order, any first part of the files has all the classes.
    files = sorted(Path(folder).glob("*/*.jpg"), key=lambda file: (file.name, file.parent))
    variants = list(itertools.islice(itertools.product([None, *Image.Transpose], files), count))
    if len(variants) < count:
        sys.exit(f"{folder} has too few images to make {count:,}.")
    thumbnails = np.empty((count, near_duplicates.THUMBNAIL_BYTES), np.uint8)
    for row, (transpose, file) in zip(thumbnails, variants, strict=True):
        with Image.open(file) as image:
            variant = image if transpose is None else image.transpose(transpose)
            row[:] = np.frombuffer(near_duplicates.thumbnail(variant), np.uint8)
    _, classes = np.unique([file.parent.name for _, file in variants], return_inverse=True)
    return thumbnails, classes


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def group(thumbnails: np.ndarray, classes: np.ndarray) -> float:
    """Groups the images, prints what that took, and returns its CPU seconds."""
    memory_before = _megabytes("VmRSS")
    started, cpu_started = time.perf_counter(), time.process_time()
    group_of = near_duplicates.groups_for_split(thumbnails, classes, _EVAL_SHARE)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak = _megabytes("VmHWM")
    grouped = sum(map(len, near_duplicates.members(group_of)))
    print(
        f"{len(classes):,} images, {grouped:,} in groups: {seconds:.1f} s, "
        f"{cpu_seconds:.1f} CPU-seconds, a peak of {peak:.0f} MB ({memory_before:.0f} MB before)",
        flush=True,
    )
    return cpu_seconds


def main(folder: str, count: str = str(near_duplicates.MAX_IMAGES)) -> int:
    thumbnails, classes = load(folder, int(count))
    cpu_seconds = []
    for size in (len(classes) // 10, len(classes)):
        # A new process, so that the peak is of the grouping alone.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            cpu_seconds.append(pool.apply(group, (thumbnails[:size], classes[:size])))
    few, many = cpu_seconds
    growth = Measurement("Growth in time for ten times the images", many / few, maximum=15)
    print(growth)
    return int(growth.is_missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
