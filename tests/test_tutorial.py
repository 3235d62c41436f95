"""The tutorial notebook and the API page's sweep run as they are written."""

import csv
import html
import json
import re

import nbclient
import nbformat
import pytest
import yaml

from tests.conftest import ROOT

FINDINGS = """
import json
found = {"run": run, "scores": scores, "answers": answers, "page": page}
print(json.dumps({name: result.to_json() for name, result in found.items()}))
"""


@pytest.mark.slow
@pytest.mark.demo
def test_the_tutorial_runs_in_a_kernel(tmp_path):
    book = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    cells = [cell for cell in book.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    book.cells.append(nbformat.v4.new_code_cell(FINDINGS))
    nbclient.execute(book, cwd=str(tmp_path), timeout=900)

    found = json.loads("".join(output.text for output in book.cells[-1].outputs))
    # A fifth of 180, as nearly as whole groups of near-duplicates allow.
    assert 33 <= found["run"]["eval"]["num_examples"] <= 39
    scores = found["scores"]
    assert (scores["num_examples"], scores["num_seen"]) == (30, 0)
    assert scores["acc_top1"] >= 0.9
    with open(tmp_path / "answers.csv", encoding="utf-8-sig", newline="") as file:
        assert len(list(csv.DictReader(file))) == 30
    assert [row["class_name"] for row in found["answers"]["predictions"]] == ["dots", "stripes"]

    shown = {
        cell.source.splitlines()[-1]: output.data.get("text/html")
        for cell in cells
        for output in cell.outputs
        if output.output_type == "execute_result"
    }
    assert all(shown[name].startswith("<table") for name in ("run", "scores", "answers"))
    saved = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "stripes" in saved and saved in html.unescape(shown["page"])


@pytest.mark.slow
def test_the_sweep_of_the_api_page_runs(shapes, tmp_path, monkeypatch):
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(import optuna\n.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(shapes / "data")
    names = {}
    exec(program, names)

    trials = names["study"].trials
    assert len(trials) == 3
    for trial in trials:
        run = tmp_path / f"sweep/{trial.number}"
        train = yaml.safe_load((run / "config.yaml").read_text())["train"]
        assert train["lr_base"] * train["batch_size"] / 256 == pytest.approx(trial.params["lr"])
        assert train["weight_decay"] == pytest.approx(trial.params["weight_decay"])
        evaluations = json.loads((run / "metrics.json").read_text())["evaluations"]
        assert trial.value == evaluations[-1]["acc_top1"]
    assert "<svg" in (tmp_path / "sweep.html").read_text(encoding="utf-8")
