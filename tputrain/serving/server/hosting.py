"""What a hosting service asks of the server, through environment variables.

Cloud Run and many others set PORT. Vertex AI sets those that start with AIP_.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from hparams.errors import UserError

DEFAULT_PORT = 8501


class Routes(NamedTuple):
    """More paths for TensorFlow Serving's predict call, and for the health check."""

    predict: str | None = None
    health: str | None = None


def port() -> int:
    """Returns the port to listen on when there is no --port."""
    for name in ("AIP_HTTP_PORT", "PORT"):
        text = os.environ.get(name, "").strip()
        if re.fullmatch(r"[0-9]{1,5}", text):
            return int(text)
        if text:
            raise _bad_variable(name, "a port's number, such as 8080")
    return DEFAULT_PORT


def export_dir() -> str:
    """Returns the folder to serve when there is no --export_dir, or "" if there is none."""
    return os.environ.get("AIP_STORAGE_URI", "")


def routes() -> Routes:
    return Routes(predict=_route("AIP_PREDICT_ROUTE"), health=_route("AIP_HEALTH_ROUTE"))


def _route(name: str) -> str | None:
    path = os.environ.get(name)
    if path and not re.fullmatch(r"/[\w./:~@=+-]*", path, re.ASCII):
        raise _bad_variable(name, "a plain path, such as /predict or /health")
    return path or None


def _bad_variable(name: str, expected: str) -> UserError:
    return UserError(
        f"The environment variable {name} is {os.environ[name]!r}. Unset it, or set it to "
        f"{expected}.",
        code="bad_environment_variable",
    )
