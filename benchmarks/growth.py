"""Measures how the commands' time and memory grow with ten times the images."""

from __future__ import annotations

import tempfile

from benchmarks import images, processes, turns
from benchmarks.report import Conditions, Measurement, Summary
from hparams import Config

_SMALL_IMAGE_COUNTS = (2_000, 20_000)
_PHOTO_COUNTS = (1_000, 10_000)
# The memory budgets that the manual states.
_CONVERT_BASE_MIB = 512
_CONVERT_BYTES_PER_IMAGE = 250
_TRAIN_BASE_MIB = 1536
# The model is tiny, so that the input pipeline takes most of the memory.
_TRAINING = (
    "data.preprocessing=default,data.augname=randaug,eval.isize=224,train.isize=224,"
    "train.batch_size=64,train.max_steps=170,eval.every_steps=0,data.cache_mb=1024"
)


def convert_time(conditions: Conditions) -> Summary:
    """`convert` on small images, where its own work outweighs the decoding."""
    folders = {
        f"{count:,} images": images.class_folders(conditions.cifar, count, conditions)
        for count in _SMALL_IMAGE_COUNTS
    }
    results: turns.Results = {name: [] for name in folders}
    for _ in range(min(3, conditions.rounds)):
        for name, folder in folders.items():
            with tempfile.TemporaryDirectory(dir=conditions.scratch) as data:
                figures = processes.run_tputrain(
                    "convert", f"--input={folder}", f"--data_dir={data}"
                )
            results[name].append(figures)
    few, many = results
    growth = Measurement("Growth in time", turns.ratio(results, many, few, "seconds"), maximum=11)
    peak = _peak_memory(results, many, _convert_budget_mib(max(_SMALL_IMAGE_COUNTS)))
    return Summary(results, [growth, peak])


def memory(conditions: Conditions) -> Summary:
    """Peak memory of `convert` and `train` on photos, against their budgets."""
    results: turns.Results = {}
    measurements = []
    train_budget = _TRAIN_BASE_MIB + Config().data.cache_mb + Config().data.shuffle_mb
    for count in _PHOTO_COUNTS:
        folder = images.class_folders(conditions.photos, count, conditions)
        data_flag = f"--data_dir={folder}-records"

        name = f"convert, {count:,} photos"
        flags = [data_flag, f"--input={folder}", "--split=99/1"]
        results[name] = [processes.run_tputrain("convert", *flags)]
        measurements.append(_peak_memory(results, name, _convert_budget_mib(count)))

        name = f"train, {count:,} photos"
        flags = [
            data_flag,
            "--model_name=toy",
            f"--model_dir={folder}-run",
            f"--hparam_str={_TRAINING}",
        ]
        results[name] = [processes.run_tputrain("train", *flags)]
        measurements.append(_peak_memory(results, name, train_budget))
    return Summary(results, measurements)


def _convert_budget_mib(num_images: int) -> float:
    return _CONVERT_BASE_MIB + _CONVERT_BYTES_PER_IMAGE * num_images / 2**20


def _peak_memory(results: turns.Results, name: str, budget_mib: float) -> Measurement:
    peak = max(figures[processes.PEAK] for figures in results[name])
    return Measurement(f"Peak MiB of {name}", peak, maximum=budget_mib)
