"""`convert --beam_options`. No test submits a job to Dataflow."""

import functools
import os
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import finish, start, tputrain
from tests.tputrain.data import failing_tasks, following
from tests.tputrain.data.converting import class_folders, contents, make
from tputrain.api.requests import Convert
from tputrain.data.convert import beam, inputs, shards

pytest.importorskip("apache_beam")

from apache_beam.options.pipeline_options import PipelineOptions  # noqa: E402
from apache_beam.runners.portability.fn_api_runner import FnApiRunner  # noqa: E402
from apache_beam.runners.portability.stager import Stager  # noqa: E402

pytestmark = pytest.mark.both_stacks  # Only the current stack has Beam.

TWO_PROCESSES = "--runner=FnApiRunner --direct_running_mode=multi_processing --direct_num_workers=2"
DATAFLOW = "--runner=DataflowRunner --project=my-project --region=us-central1"
TEMP = "--temp_location=gs://bucket/temp"


class Elsewhere(FnApiRunner):
    """Is not among Beam's local runners, so it is treated as a remote one."""


class Broken(FnApiRunner):
    def run_pipeline(self, pipeline, options):
        raise RuntimeError("no quota")


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos", cat=24, dog=24)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder for temporary files."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def by_pool(photos, tmp_path, **flags):
    assert tputrain("convert", input=photos, data_dir=tmp_path / "pool", **flags).json
    return contents(tmp_path / "pool")


def instead_of_writing(monkeypatch, function, *arguments):
    """The workers' own `write_task` is still the real one."""
    monkeypatch.setattr(shards, "write_task", functools.partial(function, *arguments))


def test_beam_writes_what_the_pool_does(photos, tmp_path, temporary):
    """With no --runner, Beam itself would download Prism."""
    data = tmp_path / "data"
    flags = {"input": photos, "data_dir": data, "beam_options": "--direct_num_workers=1"}
    assert tputrain("convert", **flags).json
    assert contents(data) == by_pool(photos, tmp_path)
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_two_processes_convert_and_extend_as_the_pool_does(photos, tmp_path, monkeypatch):
    data = tmp_path / "data"
    # Beam's workers would import this in place of ours, if they looked in the working folder.
    make(tmp_path, "tpu_utils/__init__.py")
    if sys.version_info >= (3, 11):
        monkeypatch.chdir(tmp_path)

    def convert(**flags):
        process = start("convert", input=photos, data_dir=data, beam_options=TWO_PROCESSES, **flags)
        outcome = finish(process)
        assert outcome.json and "WARNING" not in outcome.err
        assert contents(data) == by_pool(photos, tmp_path, **flags)

    convert()
    before = contents(data)
    class_folders(photos, cat=30, bird=8)
    corrections = "file,label,exclude\ncat/0.jpg,dog,\ndog/1.jpg,,true\n"
    Path(photos, "tputrain-corrections.csv").write_text(corrections)
    convert(extend=True)
    assert any(name.startswith("train-part2") for name in contents(data).keys() - before.keys())


@pytest.mark.slow
def test_a_killed_task_is_run_again(photos, tmp_path, monkeypatch, temporary):
    expected = by_pool(photos, tmp_path)
    data, marks = tmp_path / "data", tmp_path / "marks"
    marks.mkdir()
    instead_of_writing(monkeypatch, failing_tasks.write_and_die, marks, True)
    assert tputrain("convert", input=photos, data_dir=data, beam_options=TWO_PROCESSES).json
    assert contents(data) == expected and sorted(os.listdir(data)) == sorted(expected)
    assert not list(temporary.iterdir())

    workers = {path.name: path.read_text().split() for path in marks.iterdir()}
    assert len(set(workers["train-00003-of-00008"])) == 2
    # Only the task that the other worker had in hand may have been begun twice too.
    assert sum(len(each) > 1 for each in workers.values()) <= 2


@pytest.mark.slow
def test_a_task_that_is_always_killed_ends_the_command(photos, tmp_path, monkeypatch):
    instead_of_writing(monkeypatch, failing_tasks.write_and_die, tmp_path, False)
    outcome = tputrain("convert", input=photos, data_dir=tmp_path / "data", beam_options="")
    assert (outcome.code, outcome.error_code) == (1, "worker_killed")
    assert not (tmp_path / "data/manifest.json").exists()


@pytest.mark.slow
def test_a_tasks_error_comes_back_as_the_pool_gives_it(photos, tmp_path, monkeypatch, temporary):
    flags = {"input": photos, "data_dir": tmp_path / "data"}
    instead_of_writing(monkeypatch, failing_tasks.write_to_full_disk)
    expected = tputrain("convert", **flags)
    outcome = tputrain("convert", beam_options="", **flags)
    assert expected.code and (outcome.code, outcome.out) == (expected.code, expected.out)

    instead_of_writing(monkeypatch, failing_tasks.write_changed, Path(photos, "cat/5.jpg"))
    assert tputrain("convert", beam_options="", **flags).refusal == "input_changed"
    assert not list(temporary.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_worker_outlives_a_killed_command(photos, tmp_path):
    def children(pid):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        found = [child for path in lists for child in path.read_text().split()]
        return found + [below for child in found for below in children(child)]

    def running(pids, word):
        found = []
        for pid in pids:
            try:
                if word in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(pid)
            except OSError:  # It has ended.
                pass
        return found

    process = start("convert", input=photos, data_dir=tmp_path / "data", beam_options=TWO_PROCESSES)
    workers = []
    while not workers:
        assert process.poll() is None
        time.sleep(0.1)
        try:
            family = children(process.pid)
        except OSError:  # A thread has just ended.
            continue
        workers = running(family, b"sdk_worker_main")
    process.kill()
    finish(process)
    time.sleep(2)
    assert not running(family, b"beam")


@pytest.mark.slow
def test_a_remote_runner_works_through_buckets(photos, tmp_path, gcs):  # noqa: F811
    from tpu_utils import storage

    for path in Path(photos).rglob("*.jpg"):
        storage.write_bytes(gcs.url("photos", str(path.relative_to(photos))), path.read_bytes())

    def convert(runner):
        options = f"--runner={__name__}.{runner} --temp_location={gcs.url('temp')}"
        flags = {"input": gcs.url("photos"), "data_dir": gcs.url("data"), "beam_options": options}
        outcome = tputrain("convert", **flags)
        assert not storage.names_in(gcs.url("temp"))
        return outcome

    failed = convert("Broken")
    assert (failed.code, failed.error_code) == (1, "beam_failed") and "no quota" in failed.out
    assert convert("Elsewhere").json
    expected = by_pool(photos, tmp_path)
    del expected["convert.json"]  # It tells the files by their times of change.
    assert {name: storage.read_bytes(gcs.url("data", name)) for name in expected} == expected


@pytest.mark.parametrize(
    "options",
    [
        "--direct_num_worker=2",
        "--direct_num_workers=two",
        "--direct_running_mode=fast",
        "--runner=Nonsense",
        "--runner=no.such.Runner",
        "FnApiRunner",
        "--job_name='open",
        "--help",
        DATAFLOW,
        f"{DATAFLOW} --temp_location=/tmp",
        f"--runner=DataflowRunner --region=us-central1 {TEMP}",
    ],
)
def test_bad_flags_are_refused_before_the_input_is_opened(options, monkeypatch):
    monkeypatch.setattr(inputs, "open_all", None)
    outcome = tputrain("convert", "--dry_run", input="gs://bucket/photos", beam_options=options)
    assert outcome.refusal == "bad_beam_options"


@pytest.mark.parametrize(
    "source, data_dir",
    [("photos", "gs://bucket/data"), ("hf://datasets/a/b", ""), ("gs://bucket/photos", "data")],
)
def test_remote_workers_need_buckets(source, data_dir, monkeypatch):
    monkeypatch.setattr(inputs, "open_all", None)
    flags = {"input": source, "data_dir": data_dir, "beam_options": f"{DATAFLOW} {TEMP}"}
    assert tputrain("convert", "--dry_run", **flags).refusal == "unreachable_by_workers"


@pytest.mark.parametrize("kind", ["archive", "shards", "idx"])
def test_what_only_this_process_unpacks_is_refused(kind, photos, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8)
    labels = np.arange(40, dtype=np.uint8) % 2
    if kind == "archive":
        source = shutil.make_archive(source / "photos", "zip", photos)
    elif kind == "shards":
        np.savez(source / "set.npz", x=pixels, y=labels)
    else:
        for name, array in {"images-idx3": pixels, "labels-idx1": labels}.items():
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (source / f"train-{name}-ubyte").write_bytes(header + array.tobytes())
    outcome = tputrain("convert", input=source, data_dir=tmp_path / "data", beam_options="")
    assert outcome.refusal == "unreachable_by_workers"
    assert not (tmp_path / "data").exists()
    [command] = following.offered(outcome)
    assert following.run(command).json


def test_a_missing_extra_is_named(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam.options", None)
    outcome = tputrain("convert", input=photos, data_dir=tmp_path / "data", beam_options="")
    assert outcome.refusal == "missing_extra" and "[beam]" in outcome.error


@pytest.mark.parametrize(
    "own, sends_package",
    [("", True), ("--sdk_container_image=a/b:c", False), ("--extra_package=mine.whl", False)],
)
def test_dataflows_workers_get_tputrain_unless_the_user_installs_it(own, sends_package):
    request = Convert(data_dir="gs://bucket/data", beam_options=f"{DATAFLOW} {TEMP} {own}")
    assert beam.runner(request).sends_package == sends_package


def test_beam_stages_the_package(tmp_path):
    options = PipelineOptions([*beam.package_flags(str(tmp_path)), "--sdk_location=container"])
    resources = Stager.create_job_resources(
        options, tempfile.mkdtemp(), log_submission_env_dependencies=False
    )
    staged = {name: path for path, name, _ in Stager.extract_staging_tuple_iter(resources)}
    with zipfile.ZipFile(staged["tputrain-0-py3-none-any.whl"]) as wheel:
        assert "tputrain/data/convert/beam.py" in wheel.namelist()
    requirements = Path(staged["requirements.txt"]).read_text().split()
    assert f"numpy=={np.__version__}" in requirements
    assert requirements[0].startswith("tensorflow==2.")
