"""`convert` on a million images, and on photos as a phone takes them."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from benchmarks import growth, turns, workloads
from benchmarks.report import Conditions, Measurement, Summary

COUNTS = (100_000, 1_000_000)
_CLASSES = 1000
_ALONE, _TOGETHER = "peak_MiB", "peak_MiB_with_workers"
_SAMPLE_SECONDS = 0.2
_PHOTOS = 16
_PHONE_SIZES = (4032, 3024), (4000, 3000)  # The second's blocks shift when it is turned.


def scale(setting: Conditions) -> Summary:
    """`convert` on 100,000 and 1,000,000 tiny images with a label file, once each."""
    results: turns.Results = {}
    for count in COUNTS:
        with tempfile.TemporaryDirectory(dir=setting.scratch) as scratch:
            images, labels = labelled_images(Path(scratch), count)
            flags = f"--input={images}", f"--labels={labels}", f"--data_dir={scratch}/data"
            results[f"{count:,} images"] = [with_memory("convert", *flags)]
    (few,), (many,) = results.values()
    added = max(many[peak] - few[peak] for peak in (_ALONE, _TOGETHER))
    return Summary(
        results,
        [
            Measurement("Bytes to an image", added * 2**20 / (COUNTS[1] - COUNTS[0]), most=250),
            Measurement("Growth in time", many["seconds"] / few["seconds"], most=11),
            Measurement("Growth in CPU time", many["cpu_seconds"] / few["cpu_seconds"], most=11),
            Measurement("Cores in use", many["cpu_seconds"] / many["seconds"]),
        ],
    )


def phone_photos(setting: Conditions) -> Summary:
    """Sideways 12-megapixel JPEG files: their size in the shards, and their cost to train on."""
    folders = {
        "small photos": growth.class_folders(setting.photos, _PHOTOS, setting),
        "phone photos": _sideways(setting),
    }
    results: turns.Results = {name: [] for name in folders}
    for folder in folders.values():
        growth.run("convert", f"--input={folder}", f"--data_dir={folder}-records", "--split=100")
    for _ in range(min(3, setting.rounds)):
        for name, folder in folders.items():
            results[name].append(_input_cost(f"{folder}-records"))
    photos = folders["phone photos"]
    stored, own = (
        sum(file.stat().st_size for file in files)
        for files in (Path(f"{photos}-records").iterdir(), photos.rglob("*.jpg"))
    )
    cost = turns.ratio(results, "phone photos", "small photos", turns.COST)
    return Summary(
        results,
        [
            Measurement("Size in the shards over their own", stored / own, most=1.05),
            Measurement("CPU time over that of small photos", cost, most=3),
        ],
    )


def labelled_images(root: Path, count: int) -> tuple[Path, Path]:
    """A folder of images that are named as ImageNet's, and a table of their labels in random order.
    Each is the same 8 x 8 JPEG with its number after its end, so that no two are identical."""
    images, labels, picture = root / "images", root / "labels.csv", io.BytesIO()
    Image.new("RGB", (8, 8)).save(picture, "JPEG")
    each = count // _CLASSES

    def name(number: int) -> str:
        return f"n{number // each:08}/n{number // each:08}_{number}.JPEG"

    for label in range(_CLASSES):
        (images / f"n{label:08}").mkdir(parents=True)
    for number in range(count):
        with open(f"{images}/{name(number)}", "wb", buffering=0) as image:
            image.write(picture.getvalue() + b"%d" % number)
    with labels.open("w") as table:
        table.write("file,label\n")
        order = np.random.default_rng(0).permutation(count).data
        table.writelines(f"{name(number)},n{number // each:08}\n" for number in order)
    return images, labels


def with_memory(*words: str) -> turns.Figures:
    """Runs a command, and samples its own peak, and the sum over it and its workers, in which a
    page that they share counts once."""
    peaks = dict.fromkeys((_ALONE, _TOGETHER), 0.0)
    with futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(growth.run, *words)
        while futures.wait([running], _SAMPLE_SECONDS).not_done:
            with contextlib.suppress(OSError, ValueError):  # A process has just begun or ended.
                [command] = (x for x in _children(os.getpid()) if _runs(x, words))
                shares = (_mib(x, "smaps_rollup", "Pss") for x in (command, *_children(command)))
                peaks[_TOGETHER] = max(peaks[_TOGETHER], sum(shares))
                peaks[_ALONE] = _mib(command, "status", "VmHWM")
    return running.result() | peaks


def _children(process: int) -> list[int]:
    lists = Path(f"/proc/{process}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def _runs(process: int, words: Sequence[str]) -> bool:
    return "\0".join(words) in Path(f"/proc/{process}/cmdline").read_text()


def _mib(process: int, file: str, field: str) -> float:
    [kib] = re.findall(rf"(?m)^{field}: *\t? *(\d+)", Path(f"/proc/{process}/{file}").read_text())
    return int(kib) / 1024


def _sideways(setting: Conditions) -> Path:
    root, exif = Path(tempfile.mkdtemp(dir=setting.scratch)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    # As a sensor's.
    noise = np.random.default_rng(0).integers(-6, 7, (*max(_PHONE_SIZES)[::-1], 3), np.int16)
    for number, file in enumerate((workloads.jpeg_files(setting.photos) * _PHOTOS)[:_PHOTOS]):
        width, height = size = _PHONE_SIZES[number % 2]
        pixels = np.asarray(Image.open(file).convert("RGB").resize(size)) + noise[:height, :width]
        (root / str(number % 2)).mkdir(exist_ok=True)
        photo = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        photo.save(root / f"{number % 2}/{number}.jpg", quality=92, exif=exif)
    return root


def _input_cost(data_dir: str) -> turns.Figures:
    """What `tputrain benchmark` reports, with no flag but the size and the batch."""
    command = [sys.executable, str(turns.ROOT / "main.py"), "benchmark", f"--data_dir={data_dir}"]
    flags = f"--image_size={workloads.INPUT_SIZE}", f"--batch_size={_PHOTOS}", "--seconds=3"
    printed = subprocess.check_output([*command, *flags, "--json"], env=turns.environment())
    return {name: x for name, x in json.loads(printed).items() if name.endswith(turns.COST)}
