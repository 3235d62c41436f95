"""The error that a process leaves for the program that supervises it."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT, tputrain


@pytest.fixture
def result(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUTRAIN_RESULT_FILE", str(tmp_path / "result.json"))
    return tmp_path / "result.json"


def test_a_user_errors_message_is_recorded(result):
    outcome = tputrain("train", model_dri="x")
    assert outcome.code == 2
    assert outcome.err == f"Error: {json.loads(result.read_bytes())['error']}\n"


def test_a_record_that_cannot_be_written_changes_nothing(result):
    result.mkdir()
    assert tputrain("trian").refusal == "unknown_name"


def test_a_stall_is_recorded(result):
    script = (
        "import threading\nfrom tpu_utils import guards\n"
        "with guards.watchdog(0.002, lambda: False): threading.Event().wait()"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, timeout=60).returncode == 1
    assert "0.002 minutes" in json.loads(result.read_bytes())["error"]
