"""Replaces the work of `export`, for tests of what surrounds every command."""

import contextlib
import textwrap

import pytest

import tputrain
from tputrain.api import child


@contextlib.contextmanager
def refused(code, match=None):
    """The block must raise one of the API's errors, with this code."""
    with pytest.raises((tputrain.UserError, tputrain.Failure), match=match) as raised:
        yield
    assert raised.value.code == code


def export_that(statements):
    """A program after which `export` runs `statements`, and dumps no core."""
    body = textwrap.indent(statements, "    ")
    return (
        "import ctypes, os, resource, signal\n"
        "from hparams import errors\n"
        "from tputrain.commands import export\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"def run(request):\n{body}\n"
        "export.run = run\n"
    )


def prepare_child(monkeypatch, program):
    """Runs `program` in the API's child process, before it takes a request."""
    worker = "import tputrain.worker"
    start = child._START.replace(worker, f"exec({program!r}); {worker}")
    monkeypatch.setattr(child, "_START", start)
