"""The contenders that run an export. Each function prepares its work, and returns a turn."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np

from benchmarks import http_client, turns, workloads
from benchmarks.http_client import Call
from benchmarks.turns import SPEED
from benchmarks.workloads import BARE_BATCHES


def latency(export: str, photos: str) -> turns.Turn:
    """From JPEG bytes to the answer, with the export's own runtime."""
    from tputrain.serving import runtimes

    return workloads.serving_turn(runtimes.open_version(f"{export}/1").run, photos)


def bare(export: str, photos: str) -> turns.Turn:
    """Calls the SavedModel directly, without a server, on JPEG files and on decoded pixels."""
    import tensorflow as tf

    model = tf.saved_model.load(f"{export}/1")
    files = _files(photos)
    shape = (len(files), workloads.SERVED_SIZE, workloads.SERVED_SIZE, 3)
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    inputs: dict[str, tuple[str, list[bytes] | np.ndarray]] = {
        "files": ("serving_default", files),
        "pixels": ("images:serving_default", pixels),
    }

    def images_per_second(kind: str, size: int) -> float:
        signature, images = inputs[kind]
        started = time.perf_counter()
        for start in range(0, len(images), size):
            model.signatures[signature](tf.constant(images[start : start + size]))[
                "classes"
            ].numpy()
        return len(images) / (time.perf_counter() - started)

    def turn() -> turns.Figures:
        figures = {}
        for kind in inputs:
            for size in BARE_BATCHES:
                figures[f"{kind}_in_batches_of_{size}"] = images_per_second(kind, size)
        return figures

    return turn


def clients(export: str, photos: str, url: str) -> turns.Turn:
    """Sends requests to a running server from many clients."""
    files = _files(photos)
    calls = [http_client.predict_call(Path(export), file) for file in files] * 4

    def on_reply(call: Call, status: int, body: bytes) -> None:
        assert status == 200, body

    def turn() -> turns.Figures:
        started = time.perf_counter()
        http_client.send(url, iter(calls), on_reply)
        return {SPEED: len(calls) / (time.perf_counter() - started)}

    return turn


def _files(photos: str) -> list[bytes]:
    paths = workloads.repeated_jpeg_files(photos, 2 * max(BARE_BATCHES))
    return [path.read_bytes() for path in paths]


if __name__ == "__main__":
    turns.serve(latency, bare, clients)
