"""How much memory a host has, in MiB."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# The file of a control group's limit, by its controller, which has no name in version 2.
_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# The least of any TPU: a host of v2 or v3 has 335 GB for its eight replicas.
_MB_TO_A_TPU_REPLICA = 36 << 10


def of_this_host() -> int:
    """The machine's, or its container's or job's. To the nearest GiB, so that like hosts agree."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            sizes.append(int(path.read_text()))
    return max(1, round(min(sizes) / 2**30)) << 10


def of_tpu_host(replicas: int, hosts: int) -> int:
    """At least, for a host that this process does not run on."""
    return _MB_TO_A_TPU_REPLICA * replicas // hosts


def _limit_files() -> Iterator[Path]:
    """Of this process's control groups and those above them, as Docker, Slurm and systemd set."""
    own = _ROOT / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _LIMITS else ():
            yield _ROOT / f"sys/fs/cgroup/{controller}{folder}/{_LIMITS[controller]}"
