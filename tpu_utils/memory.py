"""A host's memory: how many MiB it has, and giving back what has been freed."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
# The file that holds a cgroup's memory limit, by controller. In cgroup v2 the controller is "".
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# The lowest of any TPU generation: a v2 or v3 host has 335 GB for its eight replicas.
_HOST_MB_PER_TPU_REPLICA = 36 * 1024


def of_this_host() -> int:
    """Returns this machine's memory in MiB, or the limit of its container or job if that is lower.

    It is rounded to the nearest GiB, so that hosts of the same type get the same number.
    """
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
            sizes.append(int(path.read_text()))
    gib = max(1, round(min(sizes) / 2**30))
    return gib * 1024


def of_tpu_host(replicas: int, hosts: int) -> int:
    """Returns a lower bound in MiB for the memory of a TPU host that we are not running on."""
    return _HOST_MB_PER_TPU_REPLICA * replicas // hosts


def release_freed() -> None:
    """Returns freed memory to the system, if the C library is glibc.

    glibc keeps what a thread allocated for that thread to use again. So a shuffle buffer that other
    threads fill in each epoch would take its size several times.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _cgroup_limit_files() -> Iterator[Path]:
    """Yields the limit files of our cgroups and their parents, which Docker or Slurm may set."""
    membership = _ROOT / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            for folder in (Path(group), *Path(group).parents):
                yield _ROOT / f"sys/fs/cgroup/{controller}{folder}/{_LIMIT_FILES[controller]}"
