"""Benchmarks of `convert`: on a million images, and on large photos from a phone."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks import images, processes, turns, workloads
from benchmarks.processes import PEAK, PEAK_WITH_WORKERS
from benchmarks.report import Conditions, Measurement, Summary

COUNTS = (250_000, 1_000_000)  # Both are too many for the search for near-duplicates.
_NUM_PHOTOS = 16
# The second height is not a multiple of 16, so rotating that photo shifts its JPEG blocks.
_PHONE_SIZES = ((4032, 3024), (4000, 3000))


def scale(conditions: Conditions) -> Summary:
    """`convert` on 250,000 and 1,000,000 tiny images with a label file, once each."""
    results: turns.Results = {}
    for count in COUNTS:
        with tempfile.TemporaryDirectory(dir=conditions.scratch) as scratch:
            folder, labels = images.with_label_file(Path(scratch), count)
            figures = processes.run_and_sample_memory(
                "convert", f"--input={folder}", f"--labels={labels}", f"--data_dir={scratch}/data"
            )
        results[f"{count:,} images"] = [figures]
    [few], [many] = results.values()
    added_mib = max(many[peak] - few[peak] for peak in (PEAK, PEAK_WITH_WORKERS))
    bytes_per_image = added_mib * 2**20 / (COUNTS[1] - COUNTS[0])
    busy = many["cpu_seconds"] / many["seconds"] / len(os.sched_getaffinity(0))
    return Summary(
        results,
        [
            Measurement("Bytes of memory per image", bytes_per_image, maximum=250),
            Measurement("Growth in time", many["seconds"] / few["seconds"], maximum=4.4),
            Measurement("Growth in CPU time", many["cpu_seconds"] / few["cpu_seconds"]),
            Measurement("Share of the cores in use", busy, minimum=0.85),
        ],
    )


def phone_photos(conditions: Conditions) -> Summary:
    """Rotated 12-megapixel JPEG files: their size in the shards, and their cost to train on."""
    photos = _phone_photo_folder(conditions)
    folders = {
        "small photos": images.class_folders(conditions.photos, _NUM_PHOTOS, conditions),
        "phone photos": photos,
    }
    for folder in folders.values():
        processes.run_tputrain(
            "convert", f"--input={folder}", f"--data_dir={folder}-records", "--split=100"
        )
    results: turns.Results = {name: [] for name in folders}
    for _ in range(min(3, conditions.rounds)):
        for name, folder in folders.items():
            results[name].append(_input_cost(f"{folder}-records"))
    shard_bytes = _total_size(Path(f"{photos}-records").iterdir())
    photo_bytes = _total_size(photos.rglob("*.jpg"))
    cost = turns.ratio(results, "phone photos", "small photos", turns.COST)
    return Summary(
        results,
        [
            Measurement("Size of shards / size of photos", shard_bytes / photo_bytes, maximum=1.05),
            Measurement("CPU time / that of small photos", cost, maximum=3),
        ],
    )


def _phone_photo_folder(conditions: Conditions) -> Path:
    """Returns a new folder of phone photos, with one class for each size."""
    root = Path(tempfile.mkdtemp(dir=conditions.scratch))
    for number, file in enumerate(workloads.repeated_jpeg_files(conditions.photos, _NUM_PHOTOS)):
        label = number % len(_PHONE_SIZES)
        images.write_phone_photo(file, root / f"{label}/{number}.jpg", _PHONE_SIZES[label])
    return root


def _total_size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _input_cost(data_dir: str) -> turns.Figures:
    """Returns the CPU time per image from `tputrain benchmark`, in the first and later epochs."""
    command = processes.tputrain_command(
        "benchmark",
        f"--data_dir={data_dir}",
        f"--image_size={workloads.INPUT_SIZE}",
        f"--batch_size={_NUM_PHOTOS}",
        "--seconds=3",
        "--json",
    )
    result = json.loads(subprocess.check_output(command, env=turns.environment()))
    return {name: value for name, value in result.items() if name.endswith(turns.COST)}
