"""How much memory a host has, in MiB."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The least of any TPU: a host of v2 or v3 has 335 GB for its eight replicas.
_MB_TO_A_TPU_REPLICA = 36 << 10


def of_this_host() -> int:
    """The machine's, or its container's. To the nearest GiB, so that like hosts agree."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            sizes.append(int(Path(path).read_text()))
    return max(1, round(min(sizes) / 2**30)) << 10


def of_tpu_host(replicas: int, hosts: int) -> int:
    """At least, for a host that this process does not run on."""
    return _MB_TO_A_TPU_REPLICA * replicas // hosts
