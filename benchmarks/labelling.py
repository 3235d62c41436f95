"""Measures how long `label`'s page takes to show the next picture, in a real browser.

No backbone runs: the embeddings are drawn around ten centres. All else is the command's own code.
"""

from __future__ import annotations

import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import browser, processes, turns
from benchmarks.report import Conditions, Measurement, Summary
from tputrain.api.requests import Convert
from tputrain.data.convert.corrections import FILE_NAME
from tputrain.data.label import photos, server
from tputrain.data.label.answers import AnswersFile
from tputrain.data.label.session import Session
from tputrain.data.label.tabs import Tabs

IMAGE_COUNTS = (10_000, 100_000)
_ANSWERS_PER_ROUND = 40
_NUM_CLASSES = 10
_WIDTH = 384  # That of DINOv2-small.
_SIDE = 32
# Presses the key of the picture's class, and waits until the next picture has been painted.
_ANSWER = """
const done = arguments[0];
const file = () => document.querySelector("#stage img")?.alt;
const frame = () => new Promise(requestAnimationFrame);
(async () => {
  while (!file() || document.body.ariaBusy === "true") await frame();
  const [before, started] = [file(), performance.now()];
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key: before[0], bubbles: true }));
  while (file() === before) await frame();
  await frame();
  done(performance.now() - started);
})();
"""


def answer_time(conditions: Conditions) -> Summary:
    """`label`: from a key to the next picture in Chromium, with every image embedded."""
    chromium = browser.start()
    if chromium is None:
        sys.exit(f"{browser.MISSING}.")
    with chromium:
        results = {
            f"{count:,} images": [_measure(chromium, count, conditions)] for count in IMAGE_COUNTS
        }
    few, many = results
    slow = "p95_ms"
    measurements = [
        Measurement(f"Milliseconds for 95% of answers, {few}", results[few][0][slow], maximum=200),
        Measurement("Growth in time", turns.ratio(results, many, few, slow), maximum=12),
        Measurement(
            "Growth in memory", turns.ratio(results, many, few, processes.PEAK), maximum=12
        ),
    ]
    return Summary(results, measurements)


def _measure(chromium: Any, count: int, conditions: Conditions) -> turns.Figures:
    folder = conditions.scratch / f"unlabelled-{count}"
    _draw(folder, count)
    started = time.perf_counter()
    command = [sys.executable, "-m", __name__, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=turns.environment()) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().decode().strip()
            seconds_to_open = time.perf_counter() - started
            chromium.get(url)
            num_answers = _ANSWERS_PER_ROUND * conditions.rounds
            times = [chromium.execute_async_script(_ANSWER) for _ in range(num_answers)]
            peak = processes.memory_mib(process.pid, "VmHWM")
        finally:
            process.kill()
    return {
        "seconds_to_open": seconds_to_open,
        "median_ms": statistics.median(times),
        "p95_ms": float(np.percentile(times, 95)),
        "max_ms": max(times),
        processes.PEAK: peak,
    }


def _draw(folder: Path, count: int) -> None:
    """Writes images of noise. A file's name starts with its class."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        image = Image.frombytes("RGB", (_SIDE, _SIDE), rng.bytes(_SIDE * _SIDE * 3))
        image.save(folder / f"{number % _NUM_CLASSES}-{number}.jpg")


def _serve(folder: str) -> None:
    found = photos.read(Convert(input=folder), list("1234567890"))  # Named after their keys.
    path = os.path.join(folder, FILE_NAME)
    session = Session(found, AnswersFile(path, found, None), multi_label=False)
    rng = np.random.default_rng(0)
    centres = 0.2 * rng.standard_normal((_NUM_CLASSES, _WIDTH), np.float32)
    for images in np.array_split(np.arange(len(found)), len(found) // 1000 + 1):
        noise = rng.standard_normal((len(images), _WIDTH), np.float32)
        session.add_embeddings(images, centres[[int(found.files[x][0]) for x in images]] + noise)

    stop = threading.Event()
    listener = socket.create_server((server.ADDRESS, 0))
    with server.serving(listener, found, Tabs(session, path, []), stop) as url:
        print(url, flush=True)
        stop.wait()


if __name__ == "__main__":
    _serve(sys.argv[1])
