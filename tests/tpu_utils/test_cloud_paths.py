"""The commands with every path in a bucket, through the real clients, while requests fail."""

# ruff: noqa: F811
import csv
import io
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import tputrain
from tests.gcs_api import ACCOUNT, checksum
from tests.tputrain.data.converting import picture

CLASSES = ["cat", "dog"]
SETTINGS = b"""
train: {isize: 32, batch_size: 4, epochs: 2}
eval: {isize: 32}
runtime: {iterations_per_loop: 2}
"""


@pytest.fixture
def run(gcs, tmp_path, monkeypatch):
    """Runs commands in one fresh process, whose TensorFlow has read the short retry delays."""
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda *words, **flags: process.submit(tputrain, *words, **flags).result()
    assert list(tmp_path.iterdir()) == []  # os.path would have made a local folder named gs:


def up_to_step(step, flags):
    return flags | {"hparam_str": [flags["hparam_str"], f"train.max_steps={step}"]}


@pytest.mark.slow
def test_from_images_to_predictions_in_a_bucket(gcs, run):
    for split, count in (("train", 6), ("validation", 3)):
        for name in (f"photos/{split}/{kind}/{i}.jpg" for kind in CLASSES for i in range(count)):
            gcs.put(name, picture(name, (20, 20)))
    gcs.put("settings.yaml", SETTINGS)
    data, model, export = (gcs.url(name) for name in ("data", "run", "export"))
    gcs.fail_every = 23

    def flaky(*words, **flags):
        before = gcs.failures
        outcome = run(*words, **flags)
        assert outcome.code == 0, outcome.err
        assert gcs.failures > before
        return outcome

    converted = flaky("convert", input=gcs.url("photos"), data_dir=data, num_shards=2).json
    assert (converted["classes"], converted["splits"]) == (CLASSES, {"train": 12, "validation": 6})
    assert gcs.written[-1] == "data/manifest.json"
    for split in json.loads(gcs.objects["data/manifest.json"])["splits"].values():
        for shard in split["shards"]:
            assert shard["crc32c"] == checksum(gcs.objects[f"data/{shard['name']}"])

    assert flaky("inspect", data_dir=data, preview=gcs.url("grid.png")).json["problems"] == []
    assert gcs.objects["grid.png"].startswith(b"\x89PNG")

    train = {"data_dir": data, "model_dir": model, "model_name": "toy"}
    train["hparam_str"] = gcs.url("settings.yaml")
    before = gcs.written
    gcs.access = "none"
    assert run("inspect", data_dir=data).refusal == "permission_denied"
    assert run("train", **train | {"hparam_str": ""}).refusal == "permission_denied"
    assert run("eval", model_dir=model).refusal == "permission_denied"
    gcs.access = "read"
    refused = run("train", **train)
    assert refused.refusal == "permission_denied"
    assert ACCOUNT in refused.error and model in refused.error
    assert gcs.written == before
    gcs.access = "write"
    assert flaky("train", **up_to_step(2, train)).json["step"] == 2
    resumed = flaky("train", **up_to_step(4, train))
    assert resumed.json["step"] == 4 and "step 2" in resumed.err
    assert {"config.yaml", "model.ckpt-4.index"} <= set(gcs.names("run"))

    scores = flaky("eval", model_dir=model).json
    assert (scores["step"], scores["num_examples"]) == (4, 6)
    assert scores["loss"] == pytest.approx(resumed.json["eval"]["loss"])

    assert flaky("export", model_dir=model, export_dir=export).json["export_path"] == f"{export}/1"
    assert gcs.written[-1] == "export/1/saved_model.pb"

    images, table = gcs.url("photos/validation"), gcs.url("answers.csv")
    rows = flaky("predict", images, export_dir=export, csv=table).json["predictions"]
    right = [row["file"].split("/")[-2] == row["class_name"] for row in rows]
    assert len(right) == 6 and sum(right) / 6 == pytest.approx(scores["acc_top1"])
    saved = csv.DictReader(io.StringIO(gcs.objects["answers.csv"].decode("utf-8-sig")))
    assert [row["file"] for row in saved] == [row["file"] for row in rows]

    tuned = train | {"model_dir": gcs.url("tuned"), "init_from": model}
    assert flaky("train", **up_to_step(2, tuned)).json["step"] == 2
    assert not [name for name in gcs.names() if ".claim" in name or ".partial" in name]
