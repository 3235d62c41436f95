"""`tputrain benchmark`, which measures the input pipeline."""

import itertools
import time

import pytest
import tensorflow as tf

from tests import shards
from tests.conftest import tputrain
from tputrain.data import throughput


def benchmark(folder, settings="", **flags):
    shards.converted(folder, train=[[0, 1, 2] * 4])
    settings = f"eval.isize=33,train.batch_size=4,data.augname=None,{settings}"
    return tputrain("benchmark", data_dir=folder, hparam_str=settings, **flags).json


def test_the_command_measures_batches_of_the_users_image_size(tmp_path):
    result = benchmark(tmp_path, "train.isize=40", seconds=1)
    # The pixels, a label, a weight, the mask, and the batch's one flag for waiting.
    assert result["bytes_per_image"] == 40 * 40 * 3 + 4 + 4 + 1 + 4 / 4
    assert result["image_size"] == 40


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
def test_the_first_epoch_is_reported_apart_only_if_images_are_cached(
    tmp_path, monkeypatch, settings, expected
):
    def measure(batches, batch_size, seconds):
        """Reports 9 ms for the first epoch, the only batches that end, and 2 ms for the others."""
        is_first_epoch = len(list(itertools.islice(batches, 5))) < 5
        return throughput.Throughput(1, 9 if is_first_epoch else 2, 1)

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
