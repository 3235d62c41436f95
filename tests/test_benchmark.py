import itertools
import sys
import time

import pytest
import tensorflow as tf
from huggingface_hub import try_to_load_from_cache

from benchmarks import turns
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.report import Measurement
from tests import shards
from tests.conftest import tputrain
from tputrain.data import throughput

pytestmark = pytest.mark.any_stack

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


def benchmark(folder, settings="", **flags):
    shards.converted(folder, train=[[0, 1, 2] * 4])
    settings = f"eval.isize=33,train.batch_size=4,data.augname=None,{settings}"
    return tputrain("benchmark", data_dir=folder, hparam_str=settings, **flags).json


def test_the_command_measures_the_users_recipe(tmp_path):
    result = benchmark(tmp_path, seconds=1)
    # The pixels, a label, a weight, the mask, and the batch's one flag for waiting.
    assert result["bytes_per_image"] == 33 * 33 * 3 + 4 + 4 + 1 + 4 / 4
    assert result["images_per_second"] > 0


@pytest.mark.parametrize(("flags", "cores"), [({}, 25), ({"target_rate": 801}, 3)])
def test_the_host_needs_enough_whole_cores(tmp_path, monkeypatch, flags, cores):
    """A core supplies 400 images/s, whatever this machine's rate. The default target is 10,000."""
    measured = throughput.Throughput(images_per_second=70, cpu_ms_per_image=2.5, bytes_per_image=1)
    monkeypatch.setattr(throughput, "measure", lambda *_: measured)
    assert benchmark(tmp_path, **flags)["host_cores_needed"] == cores


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", ("cached", 1, 9)),
        ("data.cache=false", ("streamed", 0, 2)),
        ("train.isize=330,data.cache_mb=1", ("mixed", 3 / 12, 9)),  # 327 kB to an image.
    ],
)
def test_the_command_says_what_it_measured(tmp_path, monkeypatch, settings, expected):
    def measure(batches, batch_size, seconds):
        """Only the first epoch comes to an end."""
        return throughput.Throughput(1, 9 if len([*itertools.islice(batches, 5)]) < 5 else 2, 1)

    monkeypatch.setattr(throughput, "measure", measure)
    result = benchmark(tmp_path, settings)
    said = result["mode"], result["cached_share"], result["first_epoch_cpu_ms_per_image"]
    assert (said, result["cpu_ms_per_image"]) == (expected, 2)


def test_throughput_divides_both_clocks_by_the_images(monkeypatch):
    taken = []

    def batches():
        while True:
            taken.append(1)
            yield {"image": tf.zeros([8, 10], tf.uint8)}, tf.zeros([8], tf.int32)

    monkeypatch.setattr(time, "perf_counter", lambda: 0.5 * len(taken))
    monkeypatch.setattr(time, "process_time", lambda: 2.0 * len(taken))
    assert throughput.measure(batches(), 8, seconds=2) == (16, 250, 14)
    assert len(taken) == 4


def test_contenders_take_turns_after_a_warm_up(tmp_path):
    log = tmp_path / "log"
    commands = {name: [sys.executable, "-c", CONTENDER, "counting", name, log] for name in "ab"}
    results = turns.compete(commands, rounds=3)
    assert results == {name: [{"turn": 1}, {"turn": 2}, {"turn": 3}] for name in "ab"}
    assert log.read_text()[2:] == "ababab"


def test_a_contender_that_fails_is_named():
    with pytest.raises(SystemExit, match="broken ended before its turn"):
        turns.compete({"broken": [sys.executable, "-c", "exit(3)"]}, rounds=1)


def test_a_ratio_pairs_the_turns_of_a_round():
    results = {"a": [{"x": 2}, {"x": 30}, {"x": 8}], "b": [{"x": 1}, {"x": 15}, {"x": 16}]}
    assert turns.ratio(results, "a", "b", "x") == 2


@pytest.mark.parametrize(
    ("finding", "text"),
    [
        (Measurement("Cost", 2.21, most=2.2), "Cost: 2.21 (at most 2.2: MISSED)"),
        (Measurement("Speed", 1.09, least=1.1), "Speed: 1.09 (at least 1.1: MISSED)"),
        (Measurement("Bytes", 150_537, most=155_000), "Bytes: 150,537 (at most 155,000: met)"),
        (Measurement("Time", 3), "Time: 3"),
    ],
)
def test_a_finding_says_whether_it_meets_its_target(finding, text):
    assert str(finding) == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inptu"], "Choose from input"),
        (["--timm_python=/no/python"], "not a program"),
        (["input", f"--photos={__file__}"], "holds .jpg"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_every_benchmark_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.conversion.COUNTS", (2000, 4000))
    if not isinstance(try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"), str):
        pytest.skip("run `hf download timm/resnet18.a1_in1k` first")
    for seed in range(20):
        (tmp_path / f"{seed}.jpg").write_bytes(shards.picture(seed, (32, 32)))
    main([f"--photos={tmp_path}", f"--cifar={tmp_path}", "--rounds=1"])
    printed = capsys.readouterr().out
    assert printed.count("\n| --- |") == len(BENCHMARKS)
    assert "Bytes sent: 150,537 (at most 155,000: met)" in printed
    assert "Good requests that failed: 0 " in printed and "answered: 2 " in printed
