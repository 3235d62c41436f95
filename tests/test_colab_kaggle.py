"""The notebook for Colab and Kaggle runs as it is written, on virtual devices."""

import html
import json
import shutil
import sys

import nbclient
import nbformat
import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, tputrain
from tests.test_install import OFFLINE, SANDBOX, call, python_on_path, source  # noqa: F401
from tests.tputrain.jobs.test_job_install import index  # noqa: F401
from tests.tputrain.jobs.tpu_api import cloud  # noqa: F401
from tpu_utils import wheels
from tputrain.jobs import pins

ON_COLAB = """
import sys, types

downloads = []
sys.modules["google.colab"] = types.ModuleType("google.colab")
sys.modules["google.colab"].files = types.SimpleNamespace(download=downloads.append)
del TRAINING["init_from"]
TRAINING |= {"use_tpu": False, "model_name": "toy", "epochs": 80, "batch_size": 32, "lr": 0.1}
TRAINING["hparam_str"] = "data.augname=None,eval.every_steps=1000"
"""
ON_KAGGLE = 'os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Interactive"'
FINDINGS = """
loaded = sorted({"jax", "tensorflow"} & set(sys.modules))
print(json.dumps({"run": run, "downloads": downloads, "loaded": loaded}))
"""
# Stands in for tputrain. Like Jupyter's stop button, it interrupts the kernel's process group.
INTERRUPTED = """
import os, signal, sys, time

try:
    time.sleep(1)
    os.killpg(0, signal.SIGINT)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(1)
    print("Wrote a checkpoint.", file=sys.stderr)
    sys.exit(75)
"""


@pytest.fixture
def cells(tmp_path, monkeypatch):
    """The notebook's code cells. The first three are the parameters, helpers and the install."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    book = nbformat.read(ROOT / "docs/colab-kaggle.ipynb", as_version=4)
    code = [cell for cell in book.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    return [cell.source for cell in code]


def execute(sources, folder, **options):
    """The outputs of each cell."""
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in sources])
    nbclient.execute(book, cwd=str(folder), timeout=900, **options)
    return [cell.outputs for cell in book.cells]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def test_it_installs_a_tpu_vms_pins_and_nothing_else(cells, cloud, tmp_path):  # noqa: F811
    parameters, helpers, install = cells[:3]
    (tmp_path / wheels.WHEEL).write_bytes(wheels.wheel())
    stand_ins = f"os.environ.update({cloud.vm_env!r}); WHEEL = {wheels.WHEEL!r}"
    execute([parameters, helpers, stand_ins, install], tmp_path)

    (venv,), (pip,) = cloud.calls("venv"), cloud.calls("pip")
    folder = tmp_path / "tputrain-notebook/venv"
    assert venv == ["--clear", "--python", pins.STACKS["jax"].python, str(folder)]
    assert pip[:3] == ["install", "--python", str(folder / "bin/python")]
    assert pip[3:] == ["--no-deps", wheels.WHEEL, *pins.read("jax")]
    names = {package.split("==")[0] for package in pip}
    assert "tensorflow-cpu" in names and "tensorflow" not in names


def test_an_interrupted_cell_waits_for_the_checkpoint_and_fails(cells, tmp_path):
    program = f"PROGRAM = {[sys.executable, '-c', INTERRUPTED]!r}"
    outputs = execute([cells[1], program, 'tputrain("train")'], tmp_path, allow_errors=True)[-1]
    assert "Wrote a checkpoint." in printed(outputs)
    assert "exit code 75" in outputs[-1].evalue


@pytest.mark.slow
def test_from_photos_to_a_downloaded_model(index, cells, source, shapes, tmp_path, monkeypatch):  # noqa: F811
    """With the real install, in a session whose own packages and limits would break it."""
    python_on_path(pins.STACKS["jax"].python)
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    shutil.make_archive(tmp_path / "photos", "zip", shapes / "images/train")
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "tensorflow.py").write_text("raise SystemExit('The session has this TensorFlow.')")
    (theirs / "limits.txt").write_text("numpy<2")
    with monkeypatch.context() as session:
        session.setenv("PYTHONPATH", str(theirs))
        session.setenv("UV_CONSTRAINT", str(theirs / "limits.txt"))
        session.setenv("UV_SYSTEM_PYTHON", "true")
        session.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
        parameters, helpers, *rest = cells
        sandboxed = f"PROGRAM = {SANDBOX!r} + PROGRAM"
        sources = [parameters, ON_COLAB, helpers, sandboxed, *rest, ON_KAGGLE, rest[-1], FINDINGS]
        outputs = execute(sources, tmp_path)

    venv = tmp_path / "tputrain-notebook/venv"
    installed = {path.name.split("-")[0] for path in venv.glob("lib/*/site-packages/*.dist-info")}
    assert "tensorflow_cpu" in installed and "tensorflow" not in installed
    shutil.rmtree(venv)  # Gigabytes, which pytest would keep.

    found = json.loads(printed(outputs[-1]))
    assert (found["run"]["engine"], found["run"]["device"]) == ("jax", "8 CPU devices")
    assert found["run"]["eval"]["num_examples"] == 32
    assert found["loaded"] == []  # So the notebook's own process leaves the TPU free.
    (shown,) = [
        x.data["text/html"] for cell in outputs for x in cell if "text/html" in x.get("data", {})
    ]
    assert (tmp_path / "run/report.html").read_text(encoding="utf-8") in html.unescape(shown)
    (download,) = found["downloads"]  # Colab's, and none on Kaggle.
    shutil.unpack_archive(download, tmp_path / "model")
    photos = sorted((shapes / "images/validation").glob("*/*.png"))
    answers = tputrain("predict", *photos, export_dir=tmp_path / "model").json["predictions"]
    right = [x["class_name"] == photo.parent.name for x, photo in zip(answers, photos, strict=True)]
    assert sum(right) > 0.5 * len(photos)  # Chance is a quarter.
