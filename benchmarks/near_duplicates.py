"""Measures how `audit`'s near-duplicate search scales to ten times the images.

python -m benchmarks.near_duplicates DATA_DIR, where DATA_DIR holds CIFAR-10 as `convert` wrote it.
"""

from __future__ import annotations

import sys
import time

import numpy as np

from benchmarks.report import Measurement
from hparams import resolve
from tputrain.data.audit import neighbours, twins
from tputrain.data.audit.records import Records

_FEW = 5_000
_MANY = 50_000


def search(images: list[np.ndarray]) -> float:
    """Returns the CPU seconds that it takes to find the near-duplicates among decoded images."""
    started = time.process_time()
    thumbnails = np.array([twins.thumbnail(image) for image in images])
    thumbnails_done = time.process_time()
    linked = twins.pairs(neighbours.nearest(thumbnails), twins.BY_THUMBNAIL)
    sets = twins.sets(twins.groups(len(images), [linked]))
    ended = time.process_time()
    print(
        f"{len(images):,} images, {len(sets):,} sets: {ended - started:.2f} CPU-seconds, of which "
        f"{ended - thumbnails_done:.2f} after the thumbnails"
    )
    return ended - started


def main(data_dir: str) -> int:
    records = Records.open(resolve.data_config(resolve.Choices(user={"data.data_dir": data_dir})))
    images = [image.pixels for image in records.images(range(_MANY))]
    if len(images) < _MANY:
        sys.exit(f"{data_dir} has fewer than {_MANY:,} images.")
    few = np.median([search(images[start : start + _FEW]) for start in (0, _FEW, 2 * _FEW)])
    growth = Measurement("Growth in time", search(images) / float(few), maximum=15)
    print(growth)
    return int(growth.is_missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
