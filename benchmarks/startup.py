"""What the commands that need no TensorFlow cost, against importing it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from benchmarks import growth, turns
from benchmarks.report import Conditions, Measurement, Summary

_IMAGES = 60
_IMPORT, _CPU = "import tensorflow", "cpu_seconds"
_MISTAKE = 2  # The exit code.


def startup(setting: Conditions) -> Summary:
    """Two mistakes and a conversion of 60 small images, each in a new process."""
    images, main = growth.class_folders(setting.cifar, _IMAGES, setting), turns.ROOT / "main.py"
    train = [main, "train", "--model_dir=run"]
    commands: dict[str, tuple[list, int]] = {
        _IMPORT: (["-c", _IMPORT], 0),
        "A mistyped model name": (
            [*train, f"--data_dir={images}", "--model_name=resnt50"],
            _MISTAKE,
        ),
        "A missing folder": ([*train, "--data_dir=missing"], _MISTAKE),
        f"Converting {_IMAGES} images": (
            [main, "convert", f"--input={images}", "--data_dir=data"],
            0,
        ),
    }
    results: turns.Results = {name: [] for name in commands}
    for _ in range(1 + setting.rounds):
        for name, (words, code) in commands.items():
            results[name].append(_cost(words, code, setting))
    results = {name: rounds[1:] for name, rounds in results.items()}  # The first warms caches.
    findings = [
        Measurement(
            f"{name}, over the import", turns.ratio(results, name, _IMPORT, _CPU), most=1 / 3
        )
        for name in commands
        if name != _IMPORT
    ]
    return Summary(results, findings)


def _cost(words: list, code: int, setting: Conditions) -> turns.Figures:
    """Of Python with these words, in an empty folder. Its worker processes count too."""
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        before = os.times()
        done = subprocess.run(
            [sys.executable, *words],
            cwd=folder,
            env=turns.environment(),
            capture_output=True,
            text=True,
        )
        spent = os.times_result(a - b for a, b in zip(os.times(), before, strict=True))
    if done.returncode != code:
        sys.exit(f"{done.stderr}\n{done.args} ended with {done.returncode}, not {code}.")
    return {"seconds": spent.elapsed, _CPU: spent.children_user + spent.children_system}
