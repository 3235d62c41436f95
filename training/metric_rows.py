"""Hands each new row of metrics.json to a listener. The Python API's `on_metrics` uses it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

listener: Callable[[dict[str, Any]], None] | None = None


def publish(kind: str, row: Mapping[str, Any]) -> None:
    """`kind` is "training" or "evaluation"."""
    if listener:
        # Through JSON, so that the listener gets plain values, and none of NumPy's.
        listener({"kind": kind, **json.loads(json.dumps(row))})
