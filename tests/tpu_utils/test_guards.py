"""The error that a process leaves for the program that supervises it."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT, tputrain

pytestmark = pytest.mark.any_stack


@pytest.fixture
def result(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUTRAIN_RESULT_FILE", str(tmp_path / "result.json"))
    return tmp_path / "result.json"


def test_a_mistake_is_recorded_whole(result):
    outcome = tputrain("train", "--json", model_dri="x")
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err == f"Error: {json.loads(result.read_bytes())['error']}\n"


def test_a_record_that_cannot_be_written_changes_nothing(result):
    result.mkdir()
    assert "Did you mean" in tputrain("trian").error


def test_a_stall_is_recorded(result):
    script = (
        "import threading\nfrom tpu_utils import guards\n"
        "with guards.watchdog(0.002, lambda: False): threading.Event().wait()"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=60).returncode == 1
    assert json.loads(result.read_bytes())["error"].startswith("no progress for 0.002 minutes")
