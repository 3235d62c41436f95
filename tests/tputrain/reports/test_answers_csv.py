"""The CSV file of `eval`, and the files' names in the report."""

import csv
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from input_pipeline.datasets import eval_dataset
from tests import shards
from tests.conftest import tputrain
from tests.runs import checkpoint
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from tputrain.data import outputs, spreadsheet
from tputrain.data.shapes import CLASSES
from tputrain.reports import answers_csv
from training.evaluation import evaluator
from training.run import history, inference
from training.run.folder import Run


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def rows_of(folder, **keys):
    run = Run(folder)
    path = folder / "answers.csv"
    answers_csv.write(str(path), evaluator.for_run(run, keys, Device("strategy")), run.checkpoint())
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def spoil(folder, change):
    values = checkpoint(folder)
    changed = {name: change(value) for name, value in values.items() if "classifier" in name}
    checkpoints.save(str(folder / "model.ckpt-400"), values | changed)


def test_each_file_has_its_own_label_and_the_rows_agree_with_eval(run, shapes):
    spoil(run, lambda value: value[..., [1, 0, 2, 3]])
    rows = rows_of(run)
    by_class = [f"probability_{name}" for name in CLASSES]
    assert list(rows[0]) == ["file", "label", "answer", "probability", "correct", "seen", *by_class]
    files = sorted((shapes / "images/validation").glob("*/*.png"))
    for row, file in zip(rows, files, strict=True):
        assert str(file).endswith(row["file"]) and row["label"] == file.parent.name
        assert row["correct"] == str(row["answer"] == row["label"]) and row["seen"] == "False"
        assert 0.25 < float(row["probability"]) <= 1
        assert row[f"probability_{row['answer']}"] == row["probability"]
    wrong = [row for row in rows if row["correct"] == "False"]
    scores = tputrain("eval", model_dir=run, engine="strategy").json
    assert 24 < len(wrong) < 103 and scores["acc_top1"] == pytest.approx(1 - len(wrong) / 103)
    probabilities = [[float(row[column]) for column in by_class] for row in rows]
    labels = [CLASSES.index(row["label"]) for row in rows]
    area = roc_auc_score(labels, probabilities, multi_class="ovr")
    assert scores["roc_auc"] == pytest.approx(area, abs=1e-3)

    assert tputrain("report", model_dir=run).json
    page = re.sub("</?bdi>", "", (run / "report.html").read_text("utf-8"))
    named = re.findall(r'class="note file">(.*?)<', page)
    confidence = {row["file"]: float(row["probability"]) for row in wrong}
    assert [confidence[file] for file in named] == sorted(confidence.values(), reverse=True)[:24]


def test_columns_of_any_class_names_are_recognised_but_a_column_of_notes_is_not(tmp_path):
    path = str(tmp_path / "answers.csv")
    names = ["a,b", 'say "x"', "two\nlines", "crane", "crane", *(f"{x:ש>99}" for x in range(95))]
    columns = spreadsheet.probability_columns(names)
    assert len(set(columns)) == 100 and not spreadsheet.probability_columns([*names, "one more"])
    spreadsheet.write(path, [*outputs.ANSWER_COLUMNS, *columns], [])
    assert outputs.ANSWERS.matches(path)
    spreadsheet.write(path, [*outputs.ANSWER_COLUMNS, *columns, "notes"], [])
    assert not outputs.ANSWERS.matches(path)


def test_seen_is_true_for_training_images_and_empty_where_unknown(run):
    assert {row["seen"] for row in rows_of(run, **{"eval.split": "train"})} == {"True"}
    (run / history.FILE_NAME).unlink()
    assert {row["seen"] for row in rows_of(run)} == {""}


@pytest.mark.both_stacks
def test_others_records_with_several_labels_odd_names_or_none(run, tmp_path):
    records = shards.rows([[0, 3], *([index % 4] for index in range(11))])
    records[0]["filename"], records[1]["filename"] = b"=1+1", b'caf\xe9,\n"x".png'
    shards.write(tmp_path / "data/validation-0.tfrecord", records)
    rows = rows_of(run, **{"data.data_dir": str(tmp_path / "data"), "data.multiclass": True})
    unnamed = [f"validation-0.tfrecord:{index}" for index in range(2, 12)]
    assert [row["file"] for row in rows] == ["'=1+1", 'caf\\xe9,\n"x".png', *unnamed]
    assert [row["label"] for row in rows] == [f"{CLASSES[0]}|{CLASSES[3]}", *(CLASSES * 3)[:11]]
    assert all(row["correct"] == str(row["answer"] in row["label"].split("|")) for row in rows)


def test_logits_that_are_not_finite_answer_nothing(run):
    spoil(run, lambda value: np.full_like(value, np.finfo(np.float32).max))
    cells = {(row["answer"], row["probability"], row["correct"]) for row in rows_of(run)}
    assert cells == {("", "", "False")}


def test_no_string_goes_to_a_device(trained):
    config = Run(trained).read().config
    dataset = eval_dataset(config, inference.open_for_scoring(config), batch_size=8)
    assert tf.string not in [spec.dtype for spec in tf.nest.flatten(dataset.element_spec)]
