"""The server's peak memory while 40 clients each send a body of 28 MiB at once, on Linux."""

from __future__ import annotations

import argparse
import asyncio
import collections
import io
import math
import time
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image

from benchmarks import http_client, processes

_CLIENTS = 40
_BODY_BYTES = 28 * 2**20


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.uploads", description=__doc__)
    parser.add_argument("export_dir", type=Path)
    export_dir = parser.parse_args().export_dir

    image = _noise_png(_BODY_BYTES)
    form = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    form += image + b"\r\n--edge--\r\n"
    rest = http_client.predict_call(export_dir, _noise_png(_BODY_BYTES * 3 // 4))
    cases = {
        "A PNG file": ("/predict", "image/png", image),
        "A form": ("/predict", "multipart/form-data; boundary=edge", form),
        "JSON": (rest.path, "application/json", rest.body),
        "Broken JSON": (rest.path, "application/json", rest.body[:-1]),
    }
    print("| Body | Idle, MiB | Peak, MiB | Seconds | Statuses |\n|---|---|---|---|---|")
    for name, (path, content_type, body) in cases.items():
        with http_client.running(export_dir) as server:
            idle = server.resident_mib()
            started = time.perf_counter()
            statuses = asyncio.run(_send(server.url + path, content_type, body))
            seconds = time.perf_counter() - started
            peak = processes.memory_mib(server.pid, "VmHWM")
        print(f"| {name} | {idle:,.0f} | {peak:,.0f} | {seconds:.0f} | {statuses} |", flush=True)


def _noise_png(num_bytes: int) -> bytes:
    """Returns an uncompressed PNG file of about this size."""
    side = math.isqrt(num_bytes // 3)
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", compress_level=0)
    return stream.getvalue()


async def _send(url: str, content_type: str, body: bytes) -> dict[int, int]:
    """Sends the body from every client at once. Returns the number of replies with each status."""

    async def post(session: aiohttp.ClientSession) -> int:
        async with session.post(url, data=io.BytesIO(body)) as response:
            await response.read()
            return response.status

    async with aiohttp.ClientSession(headers={"Content-Type": content_type}) as session:
        statuses = await asyncio.gather(*(post(session) for _ in range(_CLIENTS)))
    return dict(collections.Counter(statuses))


if __name__ == "__main__":
    main()
