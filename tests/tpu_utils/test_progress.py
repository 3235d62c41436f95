"""Progress in a log file, and in a notebook."""

import sys
import types

import pytest
from tqdm import tqdm

from tpu_utils import progress


@pytest.fixture
def clock(monkeypatch):
    """A clock that the test sets."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def count_to_100(clock, **options):
    """Takes one second for each item, and logs a message halfway."""
    options |= {"bar_format": "{desc} {n}", "mininterval": 0, "miniters": 1}
    with progress.bar("Reading", 100, "image", **options) as bar:
        for second in range(1, 101):
            clock.now = second
            bar.update()
            if second == 50:
                tqdm.write("Halfway.", file=sys.stderr)


def test_a_log_gets_a_plain_line_every_30_seconds_and_at_the_end(clock, capsys):
    count_to_100(clock)
    assert capsys.readouterr().err == "Reading 30\nHalfway.\nReading 60\nReading 90\nReading 100\n"


def test_a_temporary_bar_has_no_final_line(clock, capsys):
    count_to_100(clock, leave=False)
    assert capsys.readouterr().err == "Reading 30\nHalfway.\nReading 60\nReading 90\n"


@pytest.mark.parametrize("options", [{"delay": 2}, {"disable": True}])
def test_quick_or_hidden_work_logs_nothing(options, capsys):
    assert list(progress.bar("Reading", 3, "image", iterable="abc", **options)) == ["a", "b", "c"]
    assert capsys.readouterr().err == ""


def test_a_notebook_keeps_its_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "is_watched", True)
    progress.bar("Reading", 3, "image").close()
    assert capsys.readouterr().err.startswith("\rReading")
