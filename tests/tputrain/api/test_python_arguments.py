"""The arguments that only Python can give: `on_metrics`, and a dictionary of overrides."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import tputrain
from hparams import overrides
from tests.conftest import ROOT
from tests.tputrain.api.stand_ins import refused
from tpu_utils import checkpoints
from tputrain import cli
from tputrain.api.requests import Train
from tputrain.commands.common import settings


def test_a_dictionary_gives_the_overrides_that_it_holds():
    values = {
        "train": {"lr_base": np.float32(0.5), "isize": None, "weight_decay_exclude": ".*(a|b).*"},
        "data.flip": False,
        "data.class_names": ["a, b", "c=d", "קטן"],
        "model.widths": (8,),
        "data.data_dir": Path("/photos/a,b"),
    }
    request = Train(hparam_str=["train.seed=3,data.flip=true", {}, values])
    expected = {"train.seed": 3, **overrides.convert_types(values)}
    assert settings.user_overrides(request) == expected
    # Error messages offer this command line, and jobs run it.
    assert settings.user_overrides(cli.parse(request.command_line()).request) == expected
    assert Train(hparam_str={}) == Train()


@pytest.mark.parametrize(
    "values",
    [
        {"data.data_dir": "photos,train.epochs=1"},
        {"data.data_dir": "'photos'"},
        {"data.class_names": ["a|b", "c"]},
        {"data.class_names": ["(a", "b)"]},
    ],
    ids=str,
)
def test_a_value_that_would_be_misread_is_refused(values):
    with refused("bad_override"):
        tputrain.train(hparam_str=values)


def test_on_metrics_must_be_a_function():
    with refused("bad_flag_value", "on_metrics"):
        tputrain.train(on_metrics="print")


def train(shapes, folder, on_metrics, max_steps):
    hparams = {
        "train": {"batch_size": 16, "max_steps": max_steps},
        "runtime": {"iterations_per_loop": 2, "log_step_count_steps": 2},
        "eval": {"every_steps": 4, "cost_share": 0},
    }
    flags = {"data_dir": shapes / "data", "model_name": "toy", "engine": "strategy"}
    return tputrain.train(model_dir=folder, hparam_str=hparams, on_metrics=on_metrics, **flags)


def test_on_metrics_gets_every_row_in_the_callers_process(shapes, tmp_path):
    calls = []
    train(shapes, tmp_path, lambda row: calls.append((os.getpid(), row)), max_steps=8)

    processes, rows = zip(*calls, strict=True)
    assert set(processes) == {os.getpid()}
    assert [(row["kind"][0], row["step"]) for row in rows] == [
        ("t", 2), ("t", 4), ("e", 4), ("t", 6), ("t", 8), ("e", 8),
    ]  # fmt: skip
    stored = json.loads((tmp_path / "metrics.json").read_text())
    training = [row for row in rows if row["kind"] == "training"]
    assert training == [{"kind": "training", **row} for row in stored["training"]]
    assert rows[-1] == {"kind": "evaluation", **stored["evaluations"][-1]}


@pytest.mark.slow
def test_an_error_in_on_metrics_stops_the_run_with_a_checkpoint(shapes, tmp_path):
    steps = []

    def fail(row):
        steps.append(row["step"])
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(shapes, tmp_path, fail, max_steps=400)
    assert len(steps) == 1 and steps[0] <= max(checkpoints.steps(str(tmp_path))) < 400


@pytest.mark.slow
@pytest.mark.demo
def test_the_mlflow_example_runs(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # mlflow-skinny has no database, so this keeps the runs in files.
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(import mlflow\n.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(shapes / "data")
    exec(program, {})

    logged = mlflow.last_active_run()
    stored = json.loads((tmp_path / "run/metrics.json").read_text())
    history = mlflow.MlflowClient().get_metric_history(logged.info.run_id, "training/loss")
    curve = [(row["step"], row["loss"]) for row in stored["training"]]
    assert curve and sorted((point.step, point.value) for point in history) == curve
    assert logged.data.metrics["evaluation/acc_top1"] == stored["evaluations"][-1]["acc_top1"]
    assert logged.data.params["train.epochs"] == "2"
