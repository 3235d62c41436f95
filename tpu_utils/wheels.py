"""Packs tputrain as a wheel, for a TPU VM or for Beam's workers.

tputrain may be installed without its repository, and it is on no package index, so the wheel is
built from the installed files.
"""

from __future__ import annotations

import configparser
import importlib.metadata
import re
import tempfile
from pathlib import Path

from wheel.wheelfile import WheelFile

from tpu_utils.installation import PACKAGES, ROOT

WHEEL = "tputrain-0-py3-none-any.whl"

_TENSORFLOW_REQUIREMENT = re.compile(r"tensorflow(-cpu|-tpu)?(?![\w.-])")


def wheel() -> bytes:
    """Packs the running copy of tputrain as a wheel."""
    with tempfile.TemporaryDirectory() as scratch:
        wheel_path = Path(scratch, WHEEL)
        with WheelFile(wheel_path, "w") as archive:
            for path in _source_files():
                archive.writestr(path.relative_to(ROOT).as_posix(), path.read_bytes())
            for name, lines in _wheel_metadata().items():
                archive.writestr(f"{archive.dist_info_path}/{name}", "\n".join(lines) + "\n")
        return wheel_path.read_bytes()


def _source_files() -> list[Path]:
    paths = [ROOT / "main.py"]
    for package in PACKAGES:
        paths += (ROOT / package).rglob("*")
    return sorted(path for path in paths if path.is_file() and "__pycache__" not in path.parts)


def _wheel_metadata() -> dict[str, list[str]]:
    """The lines of each file in the wheel's dist-info folder."""
    requires = [f"Requires-Dist: {requirement}" for requirement in requirements()]
    return {
        "METADATA": ["Metadata-Version: 2.1", "Name: tputrain", "Version: 0", *requires],
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": ["[console_scripts]", "tputrain = main:run"],
    }


def requirements() -> list[str]:
    """Returns tputrain's requirements except TensorFlow, whose build the VM's pins choose."""
    return [line for line in _declared_requirements() if not _TENSORFLOW_REQUIREMENT.match(line)]


def _declared_requirements() -> list[str]:
    """Returns tputrain's requirements: setup.cfg's in a checkout, or else the installed ones."""
    setup = configparser.ConfigParser(interpolation=None)
    setup.read(ROOT / "setup.cfg", encoding="utf-8")
    if setup.get("metadata", "name", fallback="") == "tputrain":
        return setup["options"]["install_requires"].strip().splitlines()
    installed = importlib.metadata.requires("tputrain") or []
    return [line for line in installed if "extra ==" not in line]
