"""The benchmarks of exports: their latency, the server, and `predict` on large photos."""

from __future__ import annotations

import io
import itertools
import json
import random
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from benchmarks import http_client, images, processes, speed, turns, workloads
from benchmarks.http_client import Call
from benchmarks.report import Conditions, Measurement, Summary
from benchmarks.turns import SPEED, ratio

_FORMATS = {
    "SavedModel": (),
    "ONNX": ("--export_format=onnx",),
    "ONNX int8": ("--export_format=onnx", "--quantize=int8"),
    "TFLite int8": ("--export_format=tflite", "--quantize=int8"),
}
_WITH_ONEDNN = "SavedModel with oneDNN"
_SOAK_REQUESTS_PER_ROUND = 2000
_SOAK_IMAGE_SIZE = 64


def serving(conditions: Conditions) -> Summary:
    """From JPEG bytes to the answer: each of our formats, and timm with Pillow."""
    commands = {}
    for name in _FORMATS:
        command = _contender_command("latency", _export(conditions, name), conditions.photos)
        # A user's server has TensorFlow's default for oneDNN, not tputrain's setting.
        commands[name] = ["env", "-u", "TF_ENABLE_ONEDNN_OPTS", *command]
    # As in `predict` and `serve`. It is TensorFlow's default too, on a processor with VNNI.
    saved_model = _export(conditions, "SavedModel")
    commands[_WITH_ONEDNN] = _contender_command("latency", saved_model, conditions.photos)
    if conditions.timm_python:
        commands["timm"] = speed.timm_command(conditions.timm_python, "serving", conditions.photos)
    results = turns.compete(commands, conditions.rounds)
    if not conditions.timm_python:
        return Summary(results, [])

    speedups = {
        name: ratio(results, "timm", name, "ms_for_1") for name in [*_FORMATS, _WITH_ONEDNN]
    }
    fastest = max(speedups, key=speedups.__getitem__)
    targets = {_WITH_ONEDNN: 1.1, fastest: 2}
    measurements = []
    for name, speedup in speedups.items():
        what = f"One image, timm's time / that of {name}"
        measurements.append(Measurement(what, speedup, minimum=targets.get(name)))
    return Summary(results, measurements)


def server(conditions: Conditions) -> Summary:
    """`serve` with 16 clients, against its SavedModel called in a loop on the same JPEG files."""
    export = _export(conditions, "SavedModel")
    with http_client.running(export) as running:
        commands = {
            "serve": _contender_command("clients", export, conditions.photos, running.url),
            "bare": _contender_command("bare", export, conditions.photos),
        }
        results = turns.compete(commands, conditions.rounds)

    def percent_of_bare_speed(input_kind: str) -> float:
        columns = [f"{input_kind}_in_batches_of_{size}" for size in workloads.BARE_BATCHES]
        best = max(columns, key=lambda column: turns.median(results, "bare", column))
        return 100 * ratio(results, "serve", "bare", SPEED, best)

    on_files = percent_of_bare_speed("files")
    on_pixels = percent_of_bare_speed("pixels")
    return Summary(
        results,
        [
            Measurement("Percent of the SavedModel's best images/s", on_files, minimum=85),
            Measurement("The same, if the SavedModel is given decoded pixels", on_pixels),
        ],
    )


def soak(conditions: Conditions) -> Summary:
    """2,000 valid and invalid requests in each round, from 16 clients. A new version appears after
    a fifth of them. The model runs at 64 px, so that the server does most of the work."""
    export = conditions.scratch / "soak"
    shutil.copytree(_export(conditions, "SavedModel", f"--image_size={_SOAK_IMAGE_SIZE}"), export)
    shutil.copytree(export / "1", export / "next")
    total = _SOAK_REQUESTS_PER_ROUND * conditions.rounds
    memory_samples = []  # One for each percent of the requests.
    versions = set()
    wrongly_answered = []
    reply_numbers = itertools.count(1)

    def on_reply(call: Call, status: int, body: bytes) -> None:
        if status != call.status:
            wrongly_answered.append(call.status)
        if status == 200 and call.path == "/predict":
            versions.add(json.loads(body)["version"])
        number = next(reply_numbers)
        if number == total // 5:
            (export / "next").rename(export / "2")
        if number % (total // 100) == 0:
            memory_samples.append(running.resident_mib())

    with http_client.running(export, "--max_body_mb=1") as running:
        calls = itertools.islice(_mixed_calls(conditions, export), total)
        http_client.send(running.url, calls, on_reply)

    tenths = [statistics.median(memory_samples[i : i + 10]) for i in range(0, 100, 10)]
    results: turns.Results = {}
    for number, mib in enumerate(tenths, 1):
        results[f"To {total * number // 10:,}"] = [{"resident_MiB": mib}]
    failed_valid = wrongly_answered.count(200)
    wrong_invalid = len(wrongly_answered) - failed_valid
    growth = 100 * (tenths[-1] / tenths[4] - 1)
    return Summary(
        results,
        [
            Measurement("Valid requests that failed", failed_valid, maximum=0),
            Measurement("Invalid requests that got the wrong status", wrong_invalid, maximum=0),
            Measurement("Versions that answered", len(versions), minimum=2),
            Measurement("Percent of memory added over the second half", growth, maximum=2),
        ],
    )


def large_photos(conditions: Conditions) -> Summary:
    """`predict` on twelve rotated 12-megapixel JPEG files, start-up included."""
    folder = conditions.scratch / "large"
    for number, file in enumerate(workloads.repeated_jpeg_files(conditions.photos, 12)):
        images.write_phone_photo(file, folder / f"{number}.jpg", (4000, 3000))
    arguments = ["predict", f"--export_dir={_export(conditions, 'SavedModel')}", str(folder)]
    rounds = [processes.run_tputrain(*arguments) for _ in range(min(3, conditions.rounds))]
    results = {"predict": rounds}
    return Summary(
        results,
        [
            Measurement("CPU seconds", turns.median(results, "predict", "cpu_seconds"), maximum=12),
            Measurement("Peak MiB", max(figures["peak_MiB"] for figures in rounds), maximum=1430),
        ],
    )


def _export(conditions: Conditions, format_name: str, *flags: str) -> Path:
    """Returns the folder of an export in this format. It is made once, and then reused."""
    folder = conditions.scratch / "".join(filter(str.isalnum, format_name + "".join(flags)))
    if not folder.exists():
        flags += _FORMATS[format_name]
        if "--quantize=int8" in flags:
            flags += (f"--data_dir={_calibration_images(conditions)}",)
        processes.run_tputrain(
            "export", f"--init_from={workloads.SERVED_WEIGHTS}", f"--export_dir={folder}", *flags
        )
    return folder


def _calibration_images(conditions: Conditions) -> Path:
    folder = conditions.scratch / "calibration"
    for number, file in enumerate(workloads.jpeg_files(conditions.photos)[:32]):
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / str(number % 2) / f"{number}.jpg")
    return folder


def _mixed_calls(conditions: Conditions, export: Path) -> Iterator[Call]:
    """Yields requests without end. Two in three are valid."""
    rng = random.Random(0)
    files = [path.read_bytes() for path in workloads.jpeg_files(conditions.photos)[:200]]
    files = [file for file in files if len(file) < 300_000]  # So that two fit in one request.
    small = Image.open(io.BytesIO(files[0])).convert("RGB").resize((300, 200))
    other_formats = [_encoded(small, name) for name in ("PNG", "WEBP", "GIF", "TIFF")]
    huge = _encoded(Image.new("1", (9000, 9000)), "PNG")
    damaged = _with_invalid_scan(_encoded(small, "JPEG"))
    while True:
        file, second_file = rng.choices(files, k=2)
        rest_call = http_client.predict_call(export, file)
        valid = [
            rest_call,
            Call("/predict", file),
            rest_call,
            Call("/predict", file),
            http_client.predict_call(export, file, second_file, key="inputs"),
            Call("/predict", rng.choice(other_formats)),
        ]
        invalid = [
            Call("/predict", file[: len(file) // 2], 400),
            Call("/predict", rng.randbytes(5000), 400),
            Call("/predict", huge, 413),
            Call("/predict", bytes(2**20 + 1), 413),
            Call(rest_call.path, rest_call.body[:-9], 400),
            Call(rest_call.path, b'{"instances": ["cat.jpg"]}', 400),
            Call("/v1/models/other:predict", rest_call.body, 404),
            http_client.predict_call(export, file, damaged)._replace(status=400),
        ]
        calls = valid + rng.sample(invalid, 3)
        yield from rng.sample(calls, len(calls))


def _with_invalid_scan(jpeg: bytes) -> bytes:
    """Makes the scan refer to a Huffman table that does not exist.

    The file's structure stays valid, so it passes the server's checks and fails inside a batch.
    """
    start_of_scan = jpeg.index(b"\xff\xda")
    return jpeg[: start_of_scan + 6] + b"\x33" + jpeg[start_of_scan + 7 :]


def _encoded(image: Image.Image, file_format: str) -> bytes:
    stream = io.BytesIO()
    image.save(stream, file_format)
    return stream.getvalue()


def _contender_command(name: str, export: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.export_side", name, str(export), *arguments]
