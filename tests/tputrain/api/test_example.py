"""The API page's example, from a wheel installed outside the checkout, beside a user's packages."""

import os
import subprocess
import sys

import nbclient
import nbformat
import pytest

from tests.shards import picture
from tests.test_install import OFFLINE, call, source  # noqa: F401
from tputrain.data.shapes import draw_folder

EXAMPLE = """
import io, os, sys
import numpy as np
from PIL import Image
import models
import tputrain

jpeg_bytes, pil_image = open("cat.jpg", "rb").read(), Image.open("cat.jpg")
array = np.asarray(pil_image)

run = tputrain.train(data_dir="photos", model_dir="run", export_dir="export", epochs=5)
scores = tputrain.evaluate(model_dir="run", data_dir="fresh-photos")
model = tputrain.load("export")
answers = model.predict(["cat.jpg", jpeg_bytes, pil_image, array])

fresh = model.predict("fresh-photos")
assert scores.acc_top1 == np.mean([row.class_name in row.file for row in fresh])
assert (run.step, scores.num_examples, scores.num_seen) == (10, 12, 0)
assert scores.step == run.model_step
assert np.ptp([answer.probability for answer in answers]) < 1e-6
import training, hparams
assert models.MINE and training.MINE and hparams.MINE and "tensorflow" not in sys.modules
assert tputrain.__file__.startswith(os.environ["SITE"])
scores
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "shell",
    [
        pytest.param("script", marks=pytest.mark.demo),
        "kernel",
    ],
)
def test_the_example_runs(source, tmp_path, monkeypatch, shell):  # noqa: F811
    pip, site, home = (sys.executable, "-m", "pip"), tmp_path / "site-packages", tmp_path / "home"
    call(*pip, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
    call(*pip, "install", *OFFLINE, "--no-compile", "--target", site, *tmp_path.glob("*.whl"))
    draw_folder(str(home / "photos"), per_class=5, side=16)
    draw_folder(str(home / "fresh-photos"), per_class=3, side=16, seed=1)
    (home / "cat.jpg").write_bytes(picture(0))
    for name in ("models", "training", "hparams"):
        (home / name).mkdir()
        (home / name / "__init__.py").write_text("MINE = True")
    (home / "yaml.py").write_text("raise SystemExit('The child has the current folder.')")
    monkeypatch.setenv("PYTHONPATH", f"{home}{os.pathsep}{site}")
    monkeypatch.setenv("SITE", str(site))

    if shell == "script":
        (home / "example.py").write_text(EXAMPLE)
        subprocess.run([sys.executable, "example.py"], cwd=home, check=True)
        return
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(EXAMPLE)])
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": home}}).execute()
    *progress, shown = notebook.cells[0].outputs
    assert "CPU" in "".join(output.text for output in progress)
    assert "<th>num_examples</th><td>12</td>" in shown.data["text/html"]
