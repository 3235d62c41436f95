"""Finds or installs the Python environment of the TPU compiler."""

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
_PYTHON_MINOR_VERSIONS = (11, 12, 13, 14)  # Those that the pinned JAX supports.
_READY_FILE = "ready"  # Written last, so that an interrupted install is never used.


def find() -> str | None:
    """Returns the compiler's Python: the one in `VARIABLE`, else the installed one, else None."""
    configured = os.environ.get(VARIABLE)
    if configured:
        python = shutil.which(os.path.expanduser(configured))
        if python is None:
            raise UserError(
                f"{VARIABLE}={configured} is not a program. Set it to an environment's bin/python, "
                f"or unset it and run `{INSTALL}`.",
                code="bad_compiler_python",
            )
        return os.path.abspath(python)
    if (_folder() / _READY_FILE).exists():
        return str(_folder() / "bin/python")
    return None


def install() -> str:
    """Installs the environment if it is missing, and returns the path of its Python."""
    folder = _folder()
    python = str(folder / "bin/python")
    if (folder / _READY_FILE).exists() and os.path.exists(python):
        return python
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError(
            "The TPU compiler is published for x86-64 Linux only. Run preflight on such a machine, "
            "in a container or under WSL; its other checks work here.",
            code="unsupported_platform",
        )
    _log.info("Installing the TPU compiler (1.2 GB) in %s.", folder)
    create = [_base_python(), "-m", "venv", "--clear", str(folder)]
    pip = [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
    for command in (create, [*pip, "-r", str(_REQUIREMENTS)]):
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            shutil.rmtree(folder, ignore_errors=True)
            raise Failure(
                "The TPU compiler could not be installed. Fix what pip reports below, and run the "
                f"command again.\n{done.stdout[-2000:].strip()}",
                code="compiler_install_failed",
            )
    (folder / _READY_FILE).touch()
    return python


def _folder() -> Path:
    """The environment's folder. Its name changes whenever the requirements do."""
    digest = hashlib.sha256(_REQUIREMENTS.read_bytes()).hexdigest()[:8]
    return Path(storage.cache_folder(f"compiler-{digest}"))


def _base_python() -> str:
    """Finds a Python from which the environment can be created."""
    if sys.version_info.minor in _PYTHON_MINOR_VERSIONS:
        return sys.executable
    for minor in _PYTHON_MINOR_VERSIONS:
        python = shutil.which(f"python3.{minor}")
        if python:
            return python
    raise UserError(
        f"The TPU compiler needs Python 3.{_PYTHON_MINOR_VERSIONS[0]} to "
        f"3.{_PYTHON_MINOR_VERSIONS[-1]}, and none is on the PATH. Install one in addition to this "
        "Python, and run the command again.",
        code="unsupported_python",
    )
