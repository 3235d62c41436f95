"""What a native library says as it ends the process is shown, and its other output is not."""

import subprocess
import sys

import pytest

import tputrain
from tests.conftest import ROOT, finish, start
from tests.tputrain.api.stand_ins import export_that, prepare_child

NOISE = r"os.write(2, b'I0000 00:00:1.2 3 port.cc:153] oneDNN is on.\n')"
COMPLAINT = rf"{NOISE}; os.write(2, b'libfoo: no such device \xff\n')"
ENDS = {
    "abort": ("os.abort()", "Aborted"),
    "exit": ("ctypes.CDLL(None).exit(1)", "code 1"),
    "exit_0": ("ctypes.CDLL(None).exit(0)", "code 0"),
    "quick_exit": ("ctypes.CDLL(None)._exit(7)", "code 7"),
    "segfault": ("ctypes.string_at(0)", "Segmentation fault"),
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", "memory"),
}


def command(statements, *flags):
    program = export_that(statements) + "import main; main.run()"
    return subprocess.Popen(
        [sys.executable, "-c", program, "export", "--json", *flags],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("name", ENDS)
def test_the_command_shows_what_the_library_said(name):
    outcome = finish(command(f"{COMPLAINT}; {ENDS[name][0]}"))
    assert outcome.err.count("libfoo: no such device") == 1 and "oneDNN" not in outcome.err
    assert outcome.out == ""


@pytest.mark.parametrize("name", ENDS)
def test_the_api_raises_what_the_library_said(name, monkeypatch):
    end, cause = ENDS[name]
    prepare_child(monkeypatch, export_that(f"{COMPLAINT}; {end}"))
    with pytest.raises(tputrain.Failure, match=f"(?s){cause}.*libfoo: no such device") as raised:
        tputrain.export()
    assert raised.value.code == "process_crashed" and "oneDNN" not in str(raised.value)


def test_an_exit_without_a_word_is_reported():
    assert "crashed in native code" in finish(command("ctypes.CDLL(None).exit(1)")).err


def test_a_fatal_message_is_shown_before_the_process_is_gone():
    process = command(r"os.write(2, b'F0000 00:00:1.2 3 a.cc:4] Check failed\n'); os.read(0, 1)")
    try:
        assert any("Check failed" in line for line in process.stderr)
        assert process.poll() is None
    finally:
        finish(process)


def test_a_segfault_shows_where_it_was_when_verbose_too(monkeypatch, capsys):
    assert "in string_at" in finish(command("ctypes.string_at(0)", "--verbose")).err
    prepare_child(monkeypatch, export_that("ctypes.string_at(0)"))
    with pytest.raises(tputrain.Failure):
        tputrain.export(verbose=True)
    assert "in string_at" in capsys.readouterr().err


STALL = """from tpu_utils import guards
with guards.watchdog(0.002, lambda: False):
    signal.pause()"""
CONNECTED = """from tpu_utils import guards
guards.disconnect = print
raise errors.Failure("A host is lost.", code="lost")"""


@pytest.mark.parametrize(
    "end", ["raise errors.UserError('Wrong.', code='wrong')", STALL, CONNECTED]
)
def test_an_end_on_purpose_is_no_crash_however_much_was_logged(end):
    outcome = finish(command(f"for _ in range(10_000): {COMPLAINT}\n{end}"))
    assert outcome.err.startswith("Error: ") and outcome.err.count("\n") == 1


@pytest.mark.jax
def test_an_unknown_xla_flag_is_named(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--no_such_flag=true")
    flags = {"data_dir": shapes / "data", "model_dir": tmp_path, "model_name": "toy"}
    outcome = finish(start("train", engine="jax", **flags))
    assert outcome.code == 1 and "--no_such_flag" in outcome.err
    with pytest.raises(tputrain.Failure, match="--no_such_flag"):
        tputrain.train(engine="jax", **flags)
