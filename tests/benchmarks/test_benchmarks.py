"""The tools of benchmarks/, and that each benchmark still runs."""

import subprocess
import sys

import pytest
from huggingface_hub import try_to_load_from_cache

from benchmarks import processes, turns
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.report import Measurement, Summary
from tests import shards

CONTENDER = """
import itertools
from benchmarks import turns

def counting(name, log):
    numbers = itertools.count()
    def turn():
        with open(log, "a") as file:
            file.write(name)
        return {"turn": next(numbers)}
    return turn

turns.serve(counting)
"""
BACKGROUND_CONTENDER = """
import threading, time
from benchmarks import turns

def ticking():
    ticks = []
    def tick():
        while True:
            time.sleep(0.01)
            ticks.append(1)
    threading.Thread(target=tick, daemon=True).start()
    return lambda: {"ticks": len(ticks)}

def sleeping():
    return lambda: {"slept": time.sleep(0.3)}

turns.serve(ticking, sleeping)
"""


def test_contenders_take_turns_after_a_warm_up(tmp_path):
    log = tmp_path / "log"
    commands = {name: [sys.executable, "-c", CONTENDER, "counting", name, log] for name in "ab"}
    results = turns.compete(commands, rounds=3)
    assert results == {name: [{"turn": 1}, {"turn": 2}, {"turn": 3}] for name in "ab"}
    assert log.read_text()[2:] == "ababab"


def test_a_contender_does_no_work_between_its_turns():
    """The other contender's turn lasts while a background thread of the first one would count."""
    commands = {
        name: [sys.executable, "-c", BACKGROUND_CONTENDER, name] for name in ("ticking", "sleeping")
    }
    first, second = turns.compete(commands, rounds=2)["ticking"]
    assert second["ticks"] - first["ticks"] < 10  # It would be about 30 if it kept running.


def test_a_contender_that_fails_is_named():
    with pytest.raises(SystemExit, match="broken ended before its turn"):
        turns.compete({"broken": [sys.executable, "-c", "exit(3)"]}, rounds=1)


def test_a_ratio_pairs_the_turns_of_a_round():
    results = {"a": [{"x": 2}, {"x": 30}, {"x": 8}], "b": [{"x": 1}, {"x": 15}, {"x": 16}]}
    assert turns.ratio(results, "a", "b", "x") == 2  # The ratio of the medians would be 8 / 15.


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_peak_memory_counts_what_a_process_has_freed():
    script = "x = b'x' * (100 << 20); del x; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        peak = processes.memory_mib(process.pid, "VmHWM")
        resident = processes.memory_mib(process.pid, "VmRSS")
        process.communicate(b"\n")
    assert peak - resident == pytest.approx(100, abs=5)


@pytest.mark.parametrize(("cost", "exit_code"), [(2, 0), (4, 1)])
def test_a_missed_target_sets_the_exit_code(cost, exit_code, monkeypatch, capsys):
    def benchmark(conditions):
        results = {"ours": [{"cost": 1}, {"cost": cost}, {"cost": 9}]}
        return Summary(results, [Measurement("Cost", cost, maximum=3), Measurement("Other", 1)])

    monkeypatch.setitem(BENCHMARKS, "example", (benchmark, None))
    assert main(["example"]) == exit_code
    assert f"| ours | {cost} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("measurement", "text"),
    [
        (Measurement("Cost", 2.21, maximum=2.2), "Cost: 2.21 (at most 2.2: MISSED)"),
        (Measurement("Speed", 1.09, minimum=1.1), "Speed: 1.09 (at least 1.1: MISSED)"),
        (Measurement("Bytes", 150_537, maximum=155_000), "Bytes: 150,537 (at most 155,000: met)"),
        (Measurement("Time", 3), "Time: 3"),
    ],
)
def test_a_measurement_says_whether_it_meets_its_target(measurement, text):
    assert str(measurement) == text


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["inptu"], "inptu"),
        (["--timm_python=/no/python"], "/no/python"),
        (["input", f"--photos={__file__}"], "--photos"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(words, named, capsys):
    with pytest.raises(SystemExit) as raised:
        main(words)
    assert raised.value.code == 2
    assert named in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_every_benchmark_runs_and_meets_the_targets_that_are_not_timed(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("benchmarks.conversion.COUNTS", (2000, 4000))
    monkeypatch.setattr("benchmarks.labelling.IMAGE_COUNTS", (200, 400))
    if not isinstance(try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"), str):
        pytest.skip("run `hf download timm/resnet18.a1_in1k` first")
    for seed in range(20):
        (tmp_path / f"{seed}.jpg").write_bytes(shards.picture(seed, (32, 32)))
    main([f"--photos={tmp_path}", f"--cifar={tmp_path}", "--rounds=1"])
    printed = capsys.readouterr().out
    assert printed.count("\n| --- |") == len(BENCHMARKS)
    assert "Bytes sent: 150,537 (at most 155,000: met)" in printed
    assert "Valid requests that failed: 0 " in printed
    assert "Invalid requests that got the wrong status: 0 " in printed
    assert "Versions that answered: 2 " in printed
