import subprocess
import sys

from tests.conftest import ROOT

# It stops before ONNX Runtime loads, so that a failure sends no telemetry either.
SCRIPT = """
import os, sys

def stop_at_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(stop_at_import)
from tputrain.serving.formats import single_file
single_file.module("onnx")
"""


def test_telemetry_is_turned_off_before_onnx_runtime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # The tests' own environment sets it.
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, text=True) == "1\n"
