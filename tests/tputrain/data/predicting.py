"""Loads the released export once for all tests, because each load takes seconds."""

import functools

import pytest

from tests.conftest import ROOT
from tputrain.api.requests import Load
from tputrain.commands import load

_load = load.run


@functools.cache
def _released_export():
    return _load(Load(export_dir=ROOT / "tests/released/format-4/export"))


@pytest.fixture(autouse=True)
def shared_export(monkeypatch):
    """Import it into a module whose `predict` commands all use this export, or a copy of it."""
    monkeypatch.setattr(load, "run", lambda _: _released_export())
