"""What earlier releases stored still opens, and gives the answers that it gave."""

# ruff: noqa: F811
import json
import re
import shutil

import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, tputrain
from tests.tputrain.jobs.jobs import (
    flags,  # noqa: F401
    job,  # noqa: F401
)
from tests.tputrain.jobs.tpu_api import cloud  # noqa: F401

RELEASED = ROOT / "tests/released"
RECORDED = sorted(path.parent for path in RELEASED.glob("*/answers.json"))
# These say where and how a command ran, not what it found.
CIRCUMSTANCES = {
    "data_dir",
    "model_dir",
    "export_path",
    "preview",
    "engine",
    "device",
    "already_done",
}
CORRECTED = {"a28edab": {"global_ap"}}
# The first release and the last also keep a multi-label run, images and a job's record.
FULL = [RELEASED / "a28edab", RELEASED / "format-4"]
RELEASES = [
    pytest.param(path, id=path.name, marks=[] if path in FULL else [pytest.mark.slow])
    for path in RECORDED
]
ONLY_FULL = pytest.mark.parametrize("release", FULL, indirect=True, ids=lambda path: path.name)


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """A release's folder. The working folder is a copy of it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    shutil.copytree(FULL[0] / "images", "images", dirs_exist_ok=True)  # All drew the same.
    return request.param


def leaves(value, path=()):
    """A JSON value's scalars, by the keys and indices that lead to them."""
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}


def keys(value, path=()):
    """A JSON value's keys, each with those above it and with the kind of its value. A key that was
    null says nothing of its kind."""
    if isinstance(value, list):
        return {key for child in value for key in keys(child, path)}
    if isinstance(value, dict):
        return {path}.union(*(keys(child, (*path, key)) for key, child in value.items()))
    if value is None:
        return {path}
    return {path, (*path, "is text" if isinstance(value, str) else "is a number or a flag")}


def repeat(release, name, **more):
    """Runs a recorded command, which must give every key that it gave. Returns both answers."""
    recorded = json.loads((release / "answers.json").read_text())[name]
    outcome = tputrain(*recorded["command"].split(), **more)
    assert outcome.code == recorded["code"], outcome.err
    now = json.loads(outcome.out)
    assert not keys(recorded["json"]) - keys(now)
    return now, recorded["json"]


def assert_same_answer(release, name, **more):
    now, then = map(leaves, repeat(release, name, **more))
    ignored = CIRCUMSTANCES | CORRECTED.get(release.name, set())
    then = {path: value for path, value in then.items() if path[-1] not in ignored}
    assert {path: now.get(path) for path in then} == pytest.approx(then, abs=1e-4)


def test_data_is_described_as_it_was(release):
    assert_same_answer(release, "inspect")


@ONLY_FULL
@pytest.mark.parametrize("name", ["convert", "convert-multi"])
def test_a_conversion_is_recognised_as_done(release, name):
    assert_same_answer(release, name)
    assert repeat(release, name)[0]["already_done"]


@pytest.mark.both_stacks
def test_a_run_gives_the_scores_that_it_gave(release):
    assert_same_answer(release, "eval", engine="strategy")


@ONLY_FULL
def test_a_multi_label_run_gives_the_scores_that_it_gave(release):
    assert_same_answer(release, "eval-multi", engine="strategy")


@pytest.mark.parametrize(
    "engine",
    ["strategy", pytest.param("estimator", marks=[pytest.mark.estimator, pytest.mark.slow])],
)
def test_a_run_resumes_to_the_scores_that_its_release_reached(release, engine):
    """The scores of step 40 follow from the stored weights, optimizer state, schedule and order."""
    now, then = repeat(release, "resume", engine=engine, hparam_str="eval.cost_share=0")
    last = now.get("last", now["eval"])
    assert now["step"] == then["step"] == 40
    assert last["loss"] == pytest.approx(then["eval"]["loss"], abs=1e-4)
    before = json.loads((release / "answers.json").read_text())["eval"]["json"]
    assert last["loss"] != pytest.approx(before["loss"], abs=1e-3)


@pytest.mark.both_stacks
def test_an_export_predicts_as_it_did(release):
    assert_same_answer(release, "predict")


@pytest.mark.slow
def test_a_new_export_of_a_run_predicts_as_the_old_one_did(release, engine):
    shutil.rmtree("export")
    assert_same_answer(release, "export", engine=engine)
    assert_same_answer(release, "predict")


@pytest.mark.slow
@pytest.mark.parametrize("release", FULL[-1:], indirect=True, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["report", "preflight", "benchmark"])
def test_json_keys_stay(release, name, monkeypatch):
    """`repeat` holds each key to a value of the type that it had."""
    monkeypatch.delenv("TPUTRAIN_COMPILER_PYTHON", raising=False)
    repeat(release, name)


@ONLY_FULL
def test_a_jobs_record_opens_and_its_json_keys_stay(release, gcs, flags):
    stored = (release / "job.json").read_text()
    recorded = json.loads(stored.replace(json.loads(stored)["bucket"], gcs.bucket))
    for name, text in recorded["objects"].items():
        gcs.put(name, text.encode())
    then = recorded["answers"]
    for action in ("status", "logs", "stop"):
        assert job(action, model_dir=flags["model_dir"]).json.items() >= then[action].items()
    assert keys(then["dry_run"]) <= keys(job("submit", **flags, dry_run=True).json)
    assert keys(then["submit"]) <= keys(job("submit", **flags).json)


@pytest.mark.slow
@pytest.mark.estimator
def test_the_documented_estimator_program_runs(shapes, tmp_path, monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(shapes / "data")
    exec(program, {})
    assert (tmp_path / "my-run/model.ckpt-2.index").exists()
    assert list(tmp_path.glob("my-export/*/saved_model.pb"))
