"""Starts `tputrain serve`, and sends it requests from many clients at once."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks import processes, turns

CLIENTS = 16


class Server(NamedTuple):
    url: str
    pid: int

    def resident_mib(self) -> float:
        return processes.memory_mib(self.pid, "VmRSS")


class Call(NamedTuple):
    """One POST request."""

    path: str
    body: bytes
    status: int = 200  # The status that the server should answer with.


@contextlib.contextmanager
def running(export_dir: Path, *flags: str) -> Iterator[Server]:
    """Runs `tputrain serve` on a free port for the length of the block."""
    command = processes.tputrain_command("serve", f"--export_dir={export_dir}")
    with subprocess.Popen(
        [*command, "--port=0", *flags],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env=turns.environment(),
    ) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if url := re.search(r"http://\S+", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("`tputrain serve` did not start.")
            # Left unread, the pipe would fill up and block the server.
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,)).start()
            yield Server(url[0], process.pid)
        finally:
            process.terminate()
            process.wait()


def predict_call(export_dir: Path, *files: bytes, key: str = "instances") -> Call:
    """Returns a request for these image files in TensorFlow Serving's REST format."""
    body = {key: [{"b64": base64.b64encode(file).decode()} for file in files]}
    return Call(f"/v1/models/{export_dir.name}:predict", json.dumps(body).encode())


def send(url: str, calls: Iterator[Call], on_reply: Callable[[Call, int, bytes], None]) -> None:
    """Sends the calls from CLIENTS clients, each of which waits for one reply at a time.

    `on_reply` gets each call with its status and body. The status is 0 if the connection failed.
    """

    async def client(session: aiohttp.ClientSession) -> None:
        for call in calls:
            try:
                async with session.post(url + call.path, data=call.body) as response:
                    status = response.status
                    body = await response.read()
            except (aiohttp.ClientError, asyncio.TimeoutError):
                status = 0
                body = b""
            on_reply(call, status, body)

    async def clients() -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)) as session:
            await asyncio.gather(*(client(session) for _ in range(CLIENTS)))

    asyncio.run(clients())
