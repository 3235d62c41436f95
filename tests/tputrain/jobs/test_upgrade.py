"""Jobs that an earlier release submitted. Their VMs run that release's code."""

# ruff: noqa: F811
import dataclasses
import json
import time

import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT
from tests.tputrain.jobs.jobs import flags, job, submit_unwatched  # noqa: F401
from tests.tputrain.jobs.tpu_api import cloud  # noqa: F401
from tputrain import cli
from tputrain.jobs import ledger
from tputrain.jobs.upgrade import upgrade

HOME = "tputrain-jobs/cats"


def store_old_job(gcs, *more_arguments):
    """Puts the first release's record in the bucket, with more flags for `train`."""
    released = json.loads((ROOT / "tests/released/a28edab/job.json").read_text())
    text = released["objects"][f"{HOME}/job.json"]
    record = json.loads(text.replace(released["bucket"], gcs.bucket))
    *given, engine = record["arguments"]
    record["arguments"] = [*sorted([*given, *more_arguments]), engine]
    record["deadline"] = time.time() + 600
    gcs.put(f"{HOME}/job.json", json.dumps(record).encode())
    return record


def test_a_replacement_tpu_gets_the_flags_that_its_old_code_understands(cloud, gcs, flags):
    old_flags = ["--hparam_str=train.epochs=2,data.resize=x", "--sweeps=train.gclip=1"]
    record = store_old_job(gcs, *old_flags, "--archive_ckpt=False")
    gcs.put(f"{HOME}/{record['id']}/0-preempted", b"{}")

    result = job("status", model_dir=record["model_dir"], watch=True).json

    assert (result["state"], result["restarts"]) == ("finished", 1)
    assert cloud.calls("tputrain") == [["train", *record["arguments"], "--tpu=local"]]
    assert "tensorflow-metadata==1.17.3" in cloud.calls("pip")[0]


def test_the_upgraded_flags_are_valid_today(gcs):
    record = store_old_job(
        gcs,
        "--hparam_str=train.epochs=2,data.resize=x,runtime.strategy=tpu",
        "--sweeps=train.epochs=3",
        "--archive_ckpt=False",
        "--eval_name=test",
        "--export_to_tpu=True",
    )
    request = cli.parse(["train", *upgrade(record)["arguments"]]).request
    assert request.hparam_str == ("train.epochs=2", "train.epochs=3")


@pytest.mark.parametrize(
    ("old_flags", "hparam_str", "is_same"),
    [
        (["--export_to_tpu=True", "--eval_name=test", "--dataset_cfg=auto"], [], True),
        (
            ["--hparam_str=train.epochs=2,data.resize=x,train.gclip=1", "--sweeps=train.epochs=3"],
            ["train.epochs=2,train.gclip=1", "train.epochs=3"],
            True,
        ),
        (["--sweeps=INPUTS/sweeps/a.yaml"], ["a.yaml"], True),
        (
            ["--hparam_str=INPUTS/hparam_str/a.yaml", "--sweeps=INPUTS/sweeps/a.yaml"],
            ["a.yaml", "other/a.yaml"],
            True,
        ),
        (["--hparam_str=train.epochs=2", "--sweeps=train.gclip=1"], ["train.gclip=1"], False),
        (
            ["--hparam_str=train.epochs=2", "--sweeps=train.epochs=3"],
            ["train.epochs=3", "train.epochs=2"],
            False,
        ),
    ],
)
def test_the_equivalent_command_is_the_same_job(
    cloud, gcs, flags, tmp_path, monkeypatch, old_flags, hparam_str, is_same
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    for name in ("a.yaml", "other/a.yaml"):
        (tmp_path / name).write_text("train:\n  epochs: 2\n")
    inputs = gcs.url(HOME, "inputs")
    record = store_old_job(gcs, *[flag.replace("INPUTS", inputs) for flag in old_flags])
    cloud.has_capacity = False

    outcome = job("submit", **flags, hparam_str=hparam_str, watch=False)

    if is_same:
        assert outcome.json["tpus"] == [f"cats-{record['id']}-0"]
    else:
        assert outcome.refusal == "job_name_in_use"
    assert json.loads(gcs.objects[f"{HOME}/job.json"]) == record


def test_a_current_record_is_not_changed(cloud, gcs, flags):
    cloud.has_capacity = False
    submit_unwatched(flags, hparam_str=["train.epochs=2,train.gclip=1", "train.epochs=3"])
    stored = json.loads(gcs.objects[f"{HOME}/job.json"])
    loaded = dataclasses.asdict(ledger.load_job("cats", None))
    assert loaded == stored | {"vm_arguments": stored["arguments"]}


def test_a_job_on_a_runtime_without_pins_can_still_be_stopped(cloud, gcs):
    record = store_old_job(gcs) | {"runtime_version": "tpu-vm-tf-2.12.0"}
    gcs.put(f"{HOME}/job.json", json.dumps(record).encode())
    assert job("stop", model_dir=record["model_dir"]).json["state"] == "stopped"
