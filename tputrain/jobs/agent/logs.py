"""Writes this host's log, and reads libtpu's logs."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

LOG = Path("log.txt")
TPU_LOGS = Path("tpu_logs")
_MAX_TPU_LOG_BYTES = 4 * 2**20
_QUOTED_LINES = 20


def add(text: str) -> None:
    """Appends a line with the time to this host's log."""
    now = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime())
    with LOG.open("a", encoding="utf-8") as log:
        log.write(f"[{now} UTC] {text}\n")


def add_last_lines(url: str, content: bytes) -> None:
    """Appends the last lines of another log, which is stored at `url`."""
    lines = content.decode(errors="replace").splitlines()[-_QUOTED_LINES:]
    add("\n".join([f"The end of {url}:", *lines]))


def read_libtpu_logs(since: float) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the last bytes of each libtpu log that has changed since that time."""
    trainer_logs = TPU_LOGS.glob("*")
    tensorflow_server_logs = Path(tempfile.gettempdir(), "tpu_logs").glob("*")
    for path in sorted([*trainer_logs, *tensorflow_server_logs]):
        if path.is_file() and not path.is_symlink() and path.stat().st_mtime > since - 1:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _MAX_TPU_LOG_BYTES))
                yield path.name, file.read()
