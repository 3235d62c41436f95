"""Finds the compiler's Python environment, or makes it."""

from __future__ import annotations

import hashlib
import logging
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from hparams.errors import Failure, UserError
from tpu_utils import storage

VARIABLE = "TPUTRAIN_COMPILER_PYTHON"
INSTALL = "tputrain preflight --install_compiler"

_log = logging.getLogger(__name__)
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_MINORS = (11, 12, 13, 14)  # The versions of Python 3 that the pinned JAX accepts.
_READY = "ready"  # Written last, so that an interrupted install is never used.


def find() -> str | None:
    """The compiler's interpreter: the one that the user names, else the one that `install` made."""
    if named := os.environ.get(VARIABLE):
        if found := shutil.which(os.path.expanduser(named)):
            return os.path.abspath(found)
        raise UserError(
            f"{VARIABLE}={named} is not a program. Name an environment's bin/python, or unset it "
            f"and run `{INSTALL}`.",
            code="bad_compiler_python",
        )
    return str(_folder() / "bin/python") if (_folder() / _READY).exists() else None


def install() -> str:
    """Makes the environment unless it is there, and returns its interpreter."""
    folder = _folder()
    python = str(folder / "bin/python")
    if (folder / _READY).exists() and os.path.exists(python):
        return python
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError(
            "The TPU compiler is published for x86-64 Linux only. Run preflight on such a machine, "
            "in a container or under WSL; its other checks work here.",
            code="unsupported_platform",
        )
    _log.info("Installing the TPU compiler (1.2 GB) in %s.", folder)
    for command in (
        [_base_python(), "-m", "venv", "--clear", str(folder)],
        [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", "-r", str(_REQUIREMENTS)],
    ):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            shutil.rmtree(folder, ignore_errors=True)
            raise Failure(
                f"The TPU compiler could not be installed:\n{done.stdout[-2000:].strip()}",
                code="compiler_install_failed",
            )
    (folder / _READY).touch()
    return python


def _folder() -> Path:
    pins = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:8]
    return Path(storage.cache_folder(f"compiler-{pins}"))


def _base_python() -> str:
    if sys.version_info.minor in _MINORS:
        return sys.executable
    for minor in _MINORS:
        if found := shutil.which(f"python3.{minor}"):
            return found
    raise UserError(
        f"The TPU compiler needs Python 3.{_MINORS[0]} to 3.{_MINORS[-1]}, and none is on the "
        "PATH. Install one beside this Python, and run the command again.",
        code="unsupported_python",
    )
