"""Runs `tputrain` commands, and measures their time and memory. Needs Linux's /proc."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

from benchmarks import turns

PEAK = "peak_MiB"
PEAK_WITH_WORKERS = "peak_MiB_with_workers"
_SAMPLE_SECONDS = 0.2


def tputrain_command(*arguments: str) -> list[str]:
    return [sys.executable, str(turns.ROOT / "main.py"), *arguments]


def run_tputrain(*arguments: str) -> turns.Figures:
    """Runs a command, and returns its wall time, CPU time and peak memory. Exits if it fails."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            tputrain_command(*arguments), stdout=log, stderr=log, env=turns.environment()
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()}\n`tputrain {arguments[0]}` failed.")
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        PEAK: usage.ru_maxrss / 1024,
    }


def run_and_sample_memory(*arguments: str) -> turns.Figures:
    """Like `run_tputrain`, but samples two peaks: the command's own, and that with its workers."""
    peaks = {PEAK: 0.0, PEAK_WITH_WORKERS: 0.0}
    with futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_tputrain, *arguments)
        while futures.wait([running], _SAMPLE_SECONDS).not_done:
            with contextlib.suppress(OSError, ValueError):  # A process has just begun or ended.
                [command] = [pid for pid in _children(os.getpid()) if _was_given(pid, arguments)]
                # Pss divides a shared page among its users, so the sum counts it once.
                pids = [command, *_children(command)]
                total = sum(memory_mib(pid, "Pss", file="smaps_rollup") for pid in pids)
                peaks[PEAK_WITH_WORKERS] = max(peaks[PEAK_WITH_WORKERS], total)
                peaks[PEAK] = memory_mib(command, "VmHWM")
    return running.result() | peaks


def memory_mib(pid: int, field: str, file: str = "status") -> float:
    """Reads a field of /proc/PID/FILE in MiB, such as VmRSS (resident) or VmHWM (its peak)."""
    [kib] = re.findall(rf"(?m)^{field}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())
    return int(kib) / 1024


def _children(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


def _was_given(pid: int, arguments: Sequence[str]) -> bool:
    """Whether the process's command line contains these arguments."""
    return "\0".join(arguments) in Path(f"/proc/{pid}/cmdline").read_text()
