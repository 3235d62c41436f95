"""The CPU time of commands that need no TensorFlow, compared with that of importing it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from benchmarks import images, turns
from benchmarks.report import Conditions, Measurement, Summary

_IMAGES = 60
_IMPORT = "import tensorflow"
_CPU = "cpu_seconds"
_USER_ERROR = 2  # The exit code.


def startup(conditions: Conditions) -> Summary:
    """Two mistakes and a conversion of 60 small images, each in a new process."""
    folder = images.class_folders(conditions.cifar, _IMAGES, conditions)
    main = turns.ROOT / "main.py"
    train = [main, "train", "--model_dir=run"]
    # Python's arguments, and the expected exit code.
    commands: dict[str, tuple[list, int]] = {
        _IMPORT: (["-c", _IMPORT], 0),
        "A mistyped model name": (
            [*train, f"--data_dir={folder}", "--model_name=resnt50"],
            _USER_ERROR,
        ),
        "A missing folder": ([*train, "--data_dir=missing"], _USER_ERROR),
        f"Converting {_IMAGES} images": (
            [main, "convert", f"--input={folder}", "--data_dir=data"],
            0,
        ),
    }
    results: turns.Results = {name: [] for name in commands}
    for _ in range(1 + conditions.rounds):
        for name, (arguments, exit_code) in commands.items():
            results[name].append(_cost(arguments, exit_code, conditions))
    results = {name: rounds[1:] for name, rounds in results.items()}  # The first warms caches.
    measurements = [
        Measurement(
            f"{name} / the import", turns.ratio(results, name, _IMPORT, _CPU), maximum=1 / 3
        )
        for name in commands
        if name != _IMPORT
    ]
    return Summary(results, measurements)


def _cost(arguments: list, exit_code: int, conditions: Conditions) -> turns.Figures:
    """Times Python with these arguments in an empty folder. Its child processes count too."""
    with tempfile.TemporaryDirectory(dir=conditions.scratch) as folder:
        before = os.times()
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=turns.environment(),
            capture_output=True,
            text=True,
        )
        after = os.times()
    if done.returncode != exit_code:
        sys.exit(f"{done.stderr}\n{done.args} ended with {done.returncode}, not {exit_code}.")
    user_seconds = after.children_user - before.children_user
    system_seconds = after.children_system - before.children_system
    return {"seconds": after.elapsed - before.elapsed, _CPU: user_seconds + system_seconds}
