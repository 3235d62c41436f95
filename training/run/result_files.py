"""A run's JSON files. They only record results, so a damaged one must not stand in its way."""

from __future__ import annotations

import logging
from typing import Any

from tpu_utils import storage

_log = logging.getLogger(__name__)


def read(path: str) -> Any:
    if not storage.exists(path):
        return None
    try:
        return storage.read_json(path)
    except ValueError:
        _log.warning("%s is damaged, and is passed over.", path)
        return None
