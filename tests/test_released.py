"""What earlier releases offered and stored, and programs written against them, keep working."""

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
from tputrain import cli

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
# The quick tests take the first release and the last.
RELEASES = [
    pytest.param(path, id=path.name, marks=[pytest.mark.slow] * (path in RECORDED[1:-1]))
    for path in RECORDED
]


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """A release's folder. The working folder is a copy of it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return request.param


def leaves(value, path=()):
    """A JSON value's scalars, by the keys and indices that lead to them."""
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}


def keys(value, path=()):
    """A JSON value's keys, each with those above it."""
    if isinstance(value, list):
        return {key for child in value for key in keys(child, path)}
    children = value.items() if isinstance(value, dict) else ()
    return {path}.union(*(keys(child, (*path, key)) for key, child in children))


def repeat(release, name, **more):
    """Runs a recorded command, which must give every key that it gave. Returns both answers."""
    recorded = json.loads((release / "answers.json").read_text())[name]
    outcome = tputrain(*recorded["command"].split(), **more)
    assert outcome.code == recorded["code"], outcome.err
    now = json.loads(outcome.out)
    assert keys(recorded["json"]) <= keys(now)
    return now, recorded["json"]


def assert_same_answer(release, name, **more):
    now, then = map(leaves, repeat(release, name, **more))
    ignored = CIRCUMSTANCES | CORRECTED.get(release.name, set())
    then = {path: value for path, value in then.items() if path[-1] not in ignored}
    assert {path: now.get(path) for path in then} == pytest.approx(then, abs=1e-4)


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda path: path.name)
def test_every_flag_is_still_taken(recorded):
    for command, words in json.loads((recorded / "flags.json").read_text()).items():
        for word in words:
            parsed = cli.parse([command, word]).flags
            assert sum(parsed[name].present for name in parsed) == 1, (command, word)


@pytest.mark.any_stack
@pytest.mark.parametrize("name", ["convert", "convert-multi", "inspect"])
def test_data_is_described_as_it_was(release, name):
    assert_same_answer(release, name)


@pytest.mark.parametrize("name", ["eval", "eval-multi", "resume"])
def test_a_run_gives_the_scores_that_it_gave(release, name, engine):
    assert_same_answer(release, name, engine=engine, sweeps="eval.cost_share=0")  # Only the last.


def test_an_export_and_a_new_one_of_its_run_predict_as_they_did(release, engine):
    assert_same_answer(release, "predict")
    shutil.rmtree("export")
    assert_same_answer(release, "export", engine=engine)
    assert_same_answer(release, "predict")


@pytest.mark.any_stack
@pytest.mark.parametrize("name", ["report", "preflight", "benchmark"])
def test_json_keys_stay(release, name, monkeypatch):
    monkeypatch.delenv("TPUTRAIN_COMPILER_PYTHON", raising=False)
    repeat(release, name)


@pytest.mark.any_stack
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


@pytest.mark.any_stack
@pytest.mark.parametrize(
    "engine",
    ["strategy", pytest.param("estimator", marks=[pytest.mark.estimator, pytest.mark.slow])],
)
def test_the_first_shards_and_run_open_whole(tmp_path, engine):
    release = RELEASED / "format-1"
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    given = {"data_dir": tmp_path / "data", "model_dir": tmp_path / "run", "engine": engine}
    assert tputrain("inspect", data_dir=tmp_path / "data").json["problems"] == []
    best = json.loads((release / "run/archive/best.json").read_text())
    scores = tputrain("eval", checkpoint="best", **given).json
    assert leaves(scores["per_class"]).items() >= leaves(best["per_class"]).items()
    assert scores["loss"] == pytest.approx(best["loss"], abs=1e-4)
    resumed = tputrain("train", **given)
    assert resumed.json["step"] > best["step"] and f"from step {best['step']}" in resumed.err


def programs():
    """Each Estimator program that has been documented, today's included, once."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    found = {re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]: "docs"}
    found |= {(release / "program.py").read_text(): release.name for release in RECORDED}
    return [pytest.param(program, id=name) for program, name in found.items()]


@pytest.mark.estimator
@pytest.mark.parametrize("program", programs())
def test_a_documented_estimator_program_runs(program, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(shapes / "data")
    exec(program, {})
    assert (tmp_path / "my-run/model.ckpt-2.index").exists()
    assert list(tmp_path.glob("my-export/*/saved_model.pb"))
