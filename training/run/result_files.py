"""A run's JSON files. They only record results, so a damaged one must not stand in its way."""

from __future__ import annotations

from typing import Any

from hparams import errors
from tpu_utils import storage


def read(path: str) -> Any:
    if not storage.exists(path):
        return None
    try:
        return storage.read_json(path)
    except ValueError:
        errors.warn(("%s is damaged, and is passed over.") % (path,), code="damaged_run_file")
        return None
