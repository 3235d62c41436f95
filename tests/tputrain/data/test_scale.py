"""What keeps a large listing out of memory and on every core, against plain lists and one core."""

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import ROOT, finish
from tests.tputrain.data.converting import class_folders, contents
from tputrain.api.requests import Convert
from tputrain.data.convert import group, inputs, listing, tasks
from tputrain.data.convert.pipeline import convert

forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")

# `convert` with three workers, however few the images and cores. They do ACTION at each record,
# and the command does FIRST before it begins.
FORKING = """
import glob, os, sys, time
import main
from tputrain.data.convert import shards, tasks

def record(*arguments, record=shards._record):
    open(f"workers/{os.getpid()}", "w").close()
    ACTION
    return record(*arguments)

tasks._MIN_IMAGES_TO_FORK, tasks.cores, shards._record = 1, lambda: 3, record
FIRST
main.run()
"""


def forking(folder, action="pass", first="pass"):
    (folder / "workers").mkdir()
    script = FORKING.replace("ACTION", action).replace("FIRST", first)
    return subprocess.Popen(
        [sys.executable, "-c", script, "convert", "--input=photos", "--data_dir=data", "--json"],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1))
def test_units_are_the_chains_of_shared_keys(keys):
    expected = []
    for at, (copy, name) in enumerate(keys):
        joined = [x for x in expected if any(keys[i][0] == copy or keys[i][1] == name for i in x)]
        expected = [x for x in expected if x not in joined] + [sorted(sum(joined, [at]))]
    firsts = group.connected([group.firsts(column + 1) for column in np.transpose(keys)])
    assert [np.flatnonzero(firsts == x).tolist() for x in np.unique(firsts)] == sorted(expected)


@pytest.mark.parametrize("labels", [None, pytest.param("labels.csv", marks=pytest.mark.slow)])
def test_a_listing_holds_no_python_object_for_each_image(tmp_path, monkeypatch, labels):
    held = []
    for count in (10, 600, 1400):  # The first fills Python's own caches.
        folder = tmp_path / str(count)
        folder.mkdir()
        monkeypatch.chdir(folder)
        names = [f"images/{'ab'[number % 2]}/{number}.jpg" for number in range(count)]
        for name in map(Path, names):
            name.parent.mkdir(parents=True, exist_ok=True)
            name.touch()
        Path("labels.csv").write_text("".join(f"{name[7:]},{name[7]}\n" for name in names))
        request = Convert(input="images", labels=labels)
        with contextlib.ExitStack() as stack:
            stack.callback(tracemalloc.stop)
            tracemalloc.start()
            listed = listing.read(inputs.open_all(request), request, [], (), ())
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        assert len(listed.table) == count
    assert (held[2] - held[1]) / 800 < 100 and listed.table.nbytes / count < 100


@forks
def test_workers_write_what_threads_do(tmp_path):
    source = class_folders(tmp_path / "photos", a=30, b=30)
    (tmp_path / "photos/a/bad.jpg").write_bytes(b"no image")
    process = forking(tmp_path)
    _, errors = process.communicate()
    workers = os.listdir(tmp_path / "workers")
    assert process.returncode == 0 and workers and str(process.pid) not in workers, errors
    convert(source, str(tmp_path / "clean"))
    assert contents(tmp_path / "data") == contents(tmp_path / "clean")


@forks
@pytest.mark.parametrize(
    "action, exit_code, code",
    [
        ("os.kill(os.getpid(), 9)", 1, "worker_killed"),
        pytest.param(
            "[open(path, 'w').close() for path in glob.glob('photos/*/*')]",
            2,
            "input_changed",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_worker_s_fault_is_explained(tmp_path, action, exit_code, code):
    class_folders(tmp_path / "photos", a=10, b=10)
    outcome = finish(forking(tmp_path, action))
    assert (outcome.code, outcome.error_code) == (exit_code, code)
    assert "Traceback" not in outcome.err  # A worker would print its own.
    assert os.listdir(tmp_path / "data") == ["convert.json"]


@forks
@pytest.mark.parametrize("stop", ["kill", pytest.param("ctrl-c", marks=pytest.mark.slow)])
def test_workers_end_with_the_command(tmp_path, stop):
    source = class_folders(tmp_path / "photos", a=10, b=10)
    process = forking(tmp_path, "time.sleep(0.2)")
    while process.poll() is None and not os.listdir(tmp_path / "workers"):
        time.sleep(0.01)
    if stop == "kill":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=30)  # A live worker would keep the pipe open.
    assert process.returncode == (-9 if stop == "kill" else 75) and "Traceback" not in errors
    assert sum(convert(source, str(tmp_path / "data")).splits.values()) == 20


@pytest.mark.slow
@forks
def test_threads_stand_in_where_processes_have_no_locks(tmp_path):
    class_folders(tmp_path / "photos", a=10, b=10)
    first = "tasks.multiprocessing.get_context('fork').Lock = lambda: open('no/dev/shm')"
    process = forking(tmp_path, first=first)
    _, errors = process.communicate()
    assert (process.returncode, os.listdir(tmp_path / "workers")) == (0, [str(process.pid)]), errors


@pytest.mark.slow
@forks
def test_a_full_disk_under_an_archive_is_named(tmp_path):
    shutil.make_archive(tmp_path / "set", "gztar", class_folders(tmp_path / "images", a=30, b=30))
    (tmp_path / "set.tar.gz").rename(tmp_path / "photos")
    first = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)); "
        "sys.dont_write_bytecode = True"
    )
    outcome = finish(forking(tmp_path, first=first))
    assert outcome.error_code == "disk_full" and "$TMPDIR" in outcome.err


def test_an_error_does_not_wait_for_the_end_of_another_task(monkeypatch):
    monkeypatch.setattr(tasks, "cores", lambda: 2)
    begun, finished = threading.Event(), []

    def work(task):
        if task == "bad":
            begun.wait()
            raise ValueError
        begun.set()
        for _ in range(1000):
            tasks.raise_if_stopped()
            time.sleep(0.01)
        finished.append(task)

    with pytest.raises(ValueError), tasks.run_here(work, ["bad", "long"], 2) as results:
        next(results)
    assert not finished
