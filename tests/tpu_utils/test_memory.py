import platform
import re
import threading
from pathlib import Path

import pytest

from hparams.facts import Facts
from hparams.resolve import Choices, resolve
from input_pipeline.source import RecordFormat, Shard, Source, Split
from tpu_utils import memory, topologies
from tpu_utils.runtime import Device
from training import advice
from training.plan import Plan


@pytest.mark.skipif(not Path("/proc/meminfo").exists(), reason="only Linux has /proc/meminfo")
@pytest.mark.parametrize(
    ("group", "file", "limit", "gib"),
    [
        ("0::/", "memory.max", "max", None),
        ("0::/", "memory.max", 2**30, 1),
        ("0::/slurm/job/step", "slurm/job/memory.max", 2**30, 1),
        ("0::/slurm/job/step", "slurm/other/memory.max", 2**30, None),
        ("4:memory:/docker/a", "memory/memory.limit_in_bytes", 2**30, 1),
        ("4:memory:/", "memory/memory.limit_in_bytes", 2**62, None),
    ],
)
def test_a_control_group_s_limit_counts(tmp_path, monkeypatch, group, file, limit, gib):
    for name, text in (("proc/self/cgroup", f"2:cpu:/\n{group}"), (f"sys/fs/cgroup/{file}", limit)):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    kib = int(re.findall(r"MemTotal: *(\d+)", Path("/proc/meminfo").read_text())[0])
    assert memory.of_this_host() == 1024 * (gib or round(kib / 2**20))


@pytest.mark.parametrize(("name", "gigabytes"), [("v3-8", 335), ("v3-32", 335), ("v5e-1", 48)])
def test_the_estimate_for_a_remote_host_is_a_lower_bound(name, gigabytes):
    assert 0.75 < Device.like(topologies.parse(name)).host_mb * 2**20 / (gigabytes * 1e9) < 1


@pytest.mark.parametrize(("device", "cache_mb"), [("cpu", 100_000), ("tpu", 200_000)])
def test_auto_fits_the_cache_to_the_host_and_warns_on_a_smaller_one(device, cache_mb, warned):
    facts = Facts(10**6, 400, ("a", "b"), device=device, host_mb=400_000)
    config = resolve(Choices(), facts)
    assert config.data.cache_mb == cache_mb
    split = Split("train", (Shard("a", range(10**6), 10**11),))
    plan = Plan(config, Source(RecordFormat("", ""), ("a", "b"), split, None, 400), "auto")
    advice.on_cache(plan, Device("jax", host_mb=400_000))
    assert warned == []
    advice.on_cache(plan, Device("jax", host_mb=16_000))
    assert warned == ["cache_exceeds_memory"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps freed memory so")
def test_what_another_thread_allocated_is_given_back():
    def resident_mib():
        return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    records = []
    reader = threading.Thread(target=lambda: records.extend(b"x" * n for n in [100_000] * 1000))
    reader.start()
    reader.join()
    records[:] = records[::50]  # Those that remain keep the heap from shrinking.
    before = resident_mib()
    memory.release_freed()
    assert resident_mib() < before - 80
