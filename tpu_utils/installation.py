"""The location, the packages and the version of this installation of tputrain."""

import configparser
import importlib.metadata
from pathlib import Path

ROOT = Path(__file__).parent.parent  # A checkout, or site-packages.
PACKAGES = ("hparams", "input_pipeline", "models", "tpu_utils", "tputrain", "training")


def version() -> str:
    try:
        return importlib.metadata.version("tputrain")
    except importlib.metadata.PackageNotFoundError:  # A checkout that was never installed.
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg", encoding="utf-8")
        return setup["metadata"]["version"]
