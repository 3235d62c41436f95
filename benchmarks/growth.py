"""How the commands' time and memory grow with ten times the images."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import turns, workloads
from benchmarks.report import Conditions, Measurement, Summary
from hparams import Config

_SMALL_IMAGES, _PHOTOS = (2_000, 20_000), (1_000, 10_000)
_CLASSES = 10
# The budgets that docs/performance.md states, in MiB.
_CONVERT_BASE, _CONVERT_PER_IMAGE = 512, 250 / 2**20
_TRAIN_BASE = 1536
# The model is tiny, so that what is measured is the input's memory.
_TRAINING = (
    "data.preprocessing=default,data.augname=randaug,eval.isize=224,train.isize=224,"
    "train.batch_size=64,train.max_steps=170,eval.every_steps=0,data.cache_mb=1024"
)


def convert_time(setting: Conditions) -> Summary:
    """`convert` on small images, whose decoding hides none of its own work."""
    folders = {count: class_folders(setting.cifar, count, setting) for count in _SMALL_IMAGES}
    results: turns.Results = {f"{count:,} images": [] for count in folders}
    for _ in range(min(3, setting.rounds)):
        for count, folder in folders.items():
            with tempfile.TemporaryDirectory(dir=setting.scratch) as data:
                figures = run("convert", f"--input={folder}", f"--data_dir={data}")
            results[f"{count:,} images"].append(figures)
    few, many = results
    growth = Measurement("Growth in time", turns.ratio(results, many, few, "seconds"), most=11)
    return Summary(results, [growth, _peak(results, many, _convert_budget(max(folders)))])


def memory(setting: Conditions) -> Summary:
    """Peak memory of `convert` and `train` on photos, against their budgets."""
    results, findings, data = {}, [], Config().data
    for count in _PHOTOS:
        folder = class_folders(setting.photos, count, setting)
        records = f"--data_dir={folder}-records"
        training = ["--model_name=toy", f"--model_dir={folder}-run", f"--hparam_str={_TRAINING}"]
        for command, flags, budget in (
            ("convert", [f"--input={folder}", "--split=99/1"], _convert_budget(count)),
            ("train", training, _TRAIN_BASE + data.cache_mb + data.shuffle_mb),
        ):
            name = f"{command}, {count:,} photos"
            results[name] = [run(command, records, *flags)]
            findings.append(_peak(results, name, budget))
    return Summary(results, findings)


def _convert_budget(images: int) -> float:
    return _CONVERT_BASE + _CONVERT_PER_IMAGE * images


def _peak(results: turns.Results, name: str, budget: float) -> Measurement:
    peak = max(figures["peak_MiB"] for figures in results[name])
    return Measurement(f"Peak MiB of {name}", peak, most=budget)


def class_folders(images: str, count: int, setting: Conditions) -> Path:
    """`count` distinct files: the images over and over, each with a number after its end."""
    root = Path(tempfile.mkdtemp(dir=setting.scratch))
    for label in range(_CLASSES):
        (root / str(label)).mkdir()
    for number, file in zip(range(count), itertools.cycle(workloads.jpeg_files(images))):
        copy = root / str(number % _CLASSES) / f"{number}.jpg"
        copy.write_bytes(file.read_bytes() + b"%d" % number)
    return root


def run(*words: str) -> turns.Figures:
    command, started = [sys.executable, str(turns.ROOT / "main.py"), *words], time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=turns.environment())
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}\n`tputrain {words[0]}` failed.")
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_MiB": usage.ru_maxrss / 1024,
    }
