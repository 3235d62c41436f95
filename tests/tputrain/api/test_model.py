"""A loaded model under threads and forks, and with images in every kind of container."""

import io
import json
import mmap
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import tputrain
from tests.conftest import ROOT
from tests.runs import wait_for
from tests.tputrain.api.stand_ins import refused

RELEASE = ROOT / "tests/released/a28edab"
PATHS = sorted(RELEASE.glob("images/validation/*/0000.png"))
CONTENT = PATHS[1].read_bytes()
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def model():
    with tputrain.load(RELEASE / "export") as model:
        yield model


def ask(model, index):
    """An answer names its file, so another caller's cannot pass for it."""
    (answer,) = model.predict(PATHS[index])
    assert answer.file == str(PATHS[index]) and answer.probability


def ask_often(model, index):
    for _ in range(20):
        ask(model, index)


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


def test_threads_get_their_own_answers(model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask_often, [model] * 4, range(4)))


def test_a_fork_and_its_parent_get_their_own_answers(model):
    is_ready = FORK.Event()

    def work():
        model.predict(PATHS[0])
        is_ready.set()
        for _ in range(5):
            ask_often(model, 0)
        model.close()

    fork = FORK.Process(target=work, daemon=True)  # As a DataLoader's worker is.
    fork.start()
    is_ready.wait(120)
    for _ in range(5):
        ask_often(model, 1)
    assert exit_code(fork) == 0
    ask_often(model, 1)


@pytest.mark.slow
def test_a_fork_in_the_middle_of_a_call(model, monkeypatch):
    is_inside, may_go_on = threading.Event(), threading.Event()
    show_log = model._child._show_log

    def paused():
        is_inside.set()
        may_go_on.wait()
        show_log()

    monkeypatch.setattr(model._child, "_show_log", paused)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(ask, model, 2)
        is_inside.wait()
        fork = FORK.Process(target=ask_often, args=(model, 3))
        fork.start()
        may_go_on.set()
    call.result()
    assert exit_code(fork) == 0


FORKING = """
import os, signal, sys, tputrain
model = tputrain.load(sys.argv[1])
for end in (model.close, sys.exit, lambda: os.kill(os.getpid(), signal.SIGKILL)):
    if os.fork() == 0:
        end()
        sys.exit()
    os.wait()
print(model.predict(sys.argv[2])[0].class_name, model._child._process.pid, flush=True)
if os.fork() == 0:
    sys.stdin.read()
os._exit(0)
"""


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_model_lives_as_long_as_the_process_that_loaded_it_whatever_its_forks_do():
    command = [sys.executable, "-c", FORKING, RELEASE / "export", PATHS[0]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as caller:
        answer, worker = caller.stdout.readline().split()
        assert answer == "circle"
        wait_for(lambda: not is_running(worker))  # While the last fork lives on.


@pytest.mark.slow
def test_a_model_can_be_sent_to_a_spawned_process(model):
    spawned = multiprocessing.get_context("spawn").Process(target=ask_often, args=(model, 2))
    spawned.start()
    assert exit_code(spawned) == 0


@pytest.mark.slow
def test_closing_lets_a_call_under_way_finish_and_a_crash_costs_one_call(monkeypatch):
    model = tputrain.load(RELEASE / "export")
    os.kill(model._child._process.pid, signal.SIGKILL)
    with refused("process_crashed"):
        model.predict(PATHS[0])
    ask(model, 0)

    child = model._child
    show_log = child._show_log

    def close_first():  # As a signal's handler, or another thread, might.
        model.close()
        show_log()

    monkeypatch.setattr(child, "_show_log", close_first)
    ask(model, 1)
    assert child._process.returncode == 0
    with refused("model_closed"):
        model.predict(PATHS[1])


@pytest.mark.slow
def test_a_fork_does_not_answer_with_another_model(tmp_path):
    shutil.copytree(RELEASE / "export", tmp_path / "export")
    path = tmp_path / "export/1/assets.extra/tputrain.json"

    def work():
        with refused("export_replaced"):
            model.predict(PATHS[0])

    with tputrain.load(tmp_path / "export") as model:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"class_names": list("abcd")}))
        fork = FORK.Process(target=work)
        fork.start()
        assert exit_code(fork) == 0


class Stream:
    """The least that a file can be, as an HTTP response's body is."""

    def read(self):
        return CONTENT


def written(file):
    file.write(CONTENT)
    return file


FILES = {
    "named": lambda: written(tempfile.NamedTemporaryFile()),  # noqa: SIM115
    "spooled": lambda: written(tempfile.SpooledTemporaryFile()),  # noqa: SIM115
    "bytes_io": lambda: written(io.BytesIO()),
    "mmap": lambda: written(mmap.mmap(-1, len(CONTENT))),
    "stream": Stream,
    "memoryview": lambda: memoryview(CONTENT),
}


@pytest.mark.parametrize("kind", FILES)
def test_any_open_file_stands_for_its_whole_content(model, kind):
    (expected,) = model.predict(CONTENT)
    assert list(model.predict(FILES[kind]())) == [expected]
    first, second = model.predict([FILES[kind](), PATHS[0]])
    assert first.probability == pytest.approx(expected.probability)
    assert second.class_name == "circle"


def closed(thing):
    thing.close()
    return thing


FAULTS = {
    "truncated": (lambda: Image.open(io.BytesIO(CONTENT[:-200])), "truncated"),
    "closed_image": (lambda: closed(Image.open(PATHS[0])), "closed"),
    "no_pixels": (lambda: Image.new("RGB", (0, 0)), "empty"),
    "closed_file": (lambda: closed(io.BytesIO(CONTENT)), "closed"),
    "text_file": (lambda: io.StringIO(str(PATHS[0])), "'rb'"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_an_image_that_cannot_be_read_fails_only_its_row(model, kind):
    make, reason = FAULTS[kind]
    first, bad, last = model.predict([PATHS[0], make(), Image.open(PATHS[1])])
    assert (first.class_name, last.class_name) == ("circle", "cross")
    assert bad.file == "images[1]" and reason in bad.error
    with refused("no_readable_image", reason):
        model.predict(make())


def test_a_clear_image_is_white_in_every_mode(model):
    clear = [Image.new(mode, (24, 24)) for mode in ("RGBA", "RGBa", "PA")]
    answers = model.predict([Image.new("RGB", (24, 24), "white"), *clear])
    assert [row.probability for row in answers] == pytest.approx([answers[0].probability] * 4)


def test_an_argument_that_cannot_be_sent_is_a_mistake(model):
    with refused("unsupported_argument"):
        model.predict([threading.Lock()])
    ask(model, 0)
