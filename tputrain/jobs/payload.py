"""What travels to the VM: a startup script, and the code that is running here as a wheel.

The project may have been installed with no checkout, and no index has it, so the wheel is made
from the installed files.
"""

from __future__ import annotations

import configparser
import importlib.metadata
import json
import re
import shlex
import tempfile
from pathlib import Path

from wheel.wheelfile import WheelFile

from tpu_utils.installation import PACKAGES, ROOT
from tputrain.jobs import runtimes
from tputrain.jobs.spec import JobSpec

WHEEL = "tputrain-0-py3-none-any.whl"
_HERE = Path(__file__).parent


def startup_script(job: JobSpec, attempt: int) -> str:
    tpu = job.tpu_name(attempt)
    collection = "queuedResources" if job.queued else "nodes"
    settings = {
        "attempt": attempt,
        "tpu": tpu,
        "resource": f"{collection}/{tpu}" if job.created(tpu) else None,  # What it may delete.
        "command": job.train_command(attempt),
        "wheel": WHEEL,
        "packages": runtimes.packages(job.runtime_version),
        **{
            name: getattr(job, name)
            for name in ("folder", "project", "zone", "deadline", "max_restarts", "poll_seconds")
        },
    }
    variables = {
        "job_id": job.id,
        "job": json.dumps(settings),
        "shutdown_seconds": str(10 * job.poll_seconds),
        "agent": (_HERE / "agent.py").read_text(),
        "installer": (_HERE / "install.sh").read_text(),
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return "\n".join(["#!/bin/bash", *lines, (_HERE / "startup.sh").read_text()])


def wheel() -> bytes:
    paths = [ROOT / "main.py", *(p for name in PACKAGES for p in (ROOT / name).rglob("*"))]
    needs = [r for r in _requirements() if not re.match(r"tensorflow(?![\w.-])", r)]
    info = {
        "METADATA": ["Metadata-Version: 2.1", "Name: tputrain", "Version: 0"]
        + [f"Requires-Dist: {requirement}" for requirement in needs],
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": ["[console_scripts]", "tputrain = main:run"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        with WheelFile(Path(scratch, WHEEL), "w") as archive:
            for path in sorted(paths):
                if path.is_file() and "__pycache__" not in path.parts:
                    archive.writestr(path.relative_to(ROOT).as_posix(), path.read_bytes())
            for name, lines in info.items():
                archive.writestr(f"{archive.dist_info_path}/{name}", "\n".join([*lines, ""]))
        return Path(scratch, WHEEL).read_bytes()


def _requirements() -> list[str]:
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    if setup.get("metadata", "name", fallback="") == "tputrain":
        return setup["options"]["install_requires"].strip().splitlines()
    return [r for r in importlib.metadata.requires("tputrain") or [] if "extra ==" not in r]
