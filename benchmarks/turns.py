"""Compares programs (contenders) by running them in turns, each in its own process.

A turn is one short measurement, and a round gives each contender one turn. A machine's speed
drifts, so only figures from the same run can be compared. A contender is suspended between its
turns, or its threads would work ahead.

This module uses only the standard library, so that a contender can run in another environment.
"""

from __future__ import annotations

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Figures = dict[str, float]  # What one turn measured, by name.
Results = dict[str, list[Figures]]  # Each contender's figures, round by round.
Turn = Callable[[], Figures]

ROOT = Path(__file__).parent.parent
SPEED = "images_per_second"
COST = "cpu_ms_per_image"
TURN_SECONDS = 1.0


def serve(*contenders: Callable[..., Turn]) -> None:
    """The main loop of a contender's process: runs a turn, prints its figures, and suspends.

    The command line names one of the `contenders` functions, followed by its arguments.
    """
    name, *arguments = sys.argv[1:]
    by_name = {contender.__name__: contender for contender in contenders}
    turn = by_name[name](*arguments)
    while True:
        print(json.dumps(turn()), flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)


def timed(work: Callable[[], object], images: int, seconds: float = TURN_SECONDS) -> Figures:
    """Repeats `work` for at least `seconds`. Each call of it handles `images` images."""
    started = time.perf_counter()
    cpu_started = time.process_time()
    count = 0
    while not count or time.perf_counter() - started < seconds:
        work()
        count += images
    return {
        SPEED: count / (time.perf_counter() - started),
        COST: 1000 * (time.process_time() - cpu_started) / count,
    }


def compete(commands: Mapping[str, Sequence[str]], rounds: int) -> Results:
    """Runs commands that call `serve`. Each one's first turn is a warm-up, and does not count."""
    results: Results = {name: [] for name in commands}
    processes = {}
    try:
        for name, command in commands.items():
            processes[name] = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment())
        for name, process in processes.items():
            _wait_for_turn(name, process)
        for _ in range(rounds):
            for name, process in processes.items():
                process.send_signal(signal.SIGCONT)
                results[name].append(_wait_for_turn(name, process))
    finally:
        for process in processes.values():
            process.kill()
            process.communicate()
    return results


def environment() -> dict[str, str]:
    """Returns the environment for a benchmarked process: no GPU, and `tputrain`'s own defaults."""
    defaults = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "1"}
    return {**defaults, **os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}


def median(results: Results, name: str, figure: str) -> float:
    return statistics.median(figures[figure] for figures in results[name])


def ratio(results: Results, name: str, baseline: str, figure: str, against: str = "") -> float:
    """Returns the median over the rounds of `name`'s figure divided by `baseline`'s.

    Dividing within a round cancels most of the drift. `against` is the name of the baseline's
    figure, if it differs.
    """
    pairs = zip(results[name], results[baseline], strict=True)
    baseline_figure = against or figure
    return statistics.median(ours[figure] / theirs[baseline_figure] for ours, theirs in pairs)


def table(results: Results) -> str:
    """Returns a Markdown table of each contender's medians."""
    columns: list[str] = []
    for rounds in results.values():
        columns += [figure for figure in rounds[0] if figure not in columns]
    header = ["", *(figure.replace("_", " ") for figure in columns)]
    rows = [header, ["---"] * len(header)]
    for name, rounds in results.items():
        row = [name]
        for figure in columns:
            row.append(format_number(median(results, name, figure)) if figure in rounds[0] else "")
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _wait_for_turn(name: str, process: subprocess.Popen) -> Figures:
    """Returns the contender's next figures, once it has suspended itself."""
    assert process.stdout
    for line in process.stdout:
        if line.startswith(b"{"):
            os.waitpid(process.pid, os.WUNTRACED)
            return json.loads(line)
    sys.exit(f"{name} ended before its turn did; its error is above.")
