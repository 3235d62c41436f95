"""What an input pipeline costs its host, measured by taking batches as fast as they come."""

from __future__ import annotations

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from hparams import Config
from input_pipeline import cache
from input_pipeline.datasets import train_dataset
from input_pipeline.source import Shard, Source, count

# The sample whose first epoch is timed: its images for each second of the measurement, the most
# memory that they may take, and its fewest batches.
_SAMPLE_RATE, _SAMPLE_BYTES, _SAMPLE_BATCHES = 100, 1 << 30, 3
_SAMPLE_TO_A_CORE = 16  # At least, since each core is an image ahead when the clock starts.


class Throughput(NamedTuple):
    images_per_second: float
    cpu_ms_per_image: float  # Over all of the process's threads.
    bytes_per_image: float  # Of all that a batch holds, labels included.


class Epochs(NamedTuple):
    first: Throughput
    later: Throughput
    cached_share: float = 0.0  # Of the images.


def measure(batches: Iterator[Any], batch_size: int, seconds: float) -> Throughput:
    """Takes batches for about `seconds`, or to their end. To be true, a measurement must follow
    straight on from another: the first pays for building the pipeline, and a pause lets its
    buffers fill."""
    started, cpu_started, images = time.perf_counter(), time.process_time(), 0
    for batch in batches:  # noqa: B007
        images += batch_size
        if time.perf_counter() - started >= seconds:
            break
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    size = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tf.nest.flatten(batch))
    return Throughput(images / elapsed, 1000 * cpu / images, size / batch_size)


def of_training(
    config: Config, source: Source, batch_size: int, seconds: float, num_hosts: int = 1
) -> Epochs:
    """An epoch may take an hour, and its cache more memory than this machine has. So where a host
    caches images, a sample stands for its data, with as large a share of it cached."""
    assert source.train is not None
    shards = source.train.host_shards(0, num_hosts)
    budget = cache.budget(config, source, shards)
    if not budget.num_images:
        batches = iter(train_dataset(config, source, batch_size=batch_size))
        next(batches)  # Builds the pipeline and fills the shuffle buffer.
        streamed = _settled(batches, batch_size, seconds)
        return Epochs(streamed, streamed)

    fits = _SAMPLE_BYTES // (3 * budget.most_pixels)
    batch_size = max(1, min(batch_size, fits // _SAMPLE_BATCHES))
    least = _SAMPLE_TO_A_CORE * (os.cpu_count() or 1)
    wanted = min(count(shards), max(least, min(fits, round(_SAMPLE_RATE * seconds))))
    steps, share = max(_SAMPLE_BATCHES, wanted // batch_size), budget.num_images / count(shards)
    sample = dataclasses.replace(source.train, shards=tuple(_sample(shards, steps * batch_size)))
    budget = budget._replace(num_images=round(share * sample.num_examples))
    source = dataclasses.replace(source, train=sample)
    batches = iter(train_dataset(config, source, batch_size=batch_size, budget=budget))
    next(batches)
    first = measure(itertools.islice(batches, steps - 1), batch_size, math.inf)
    return Epochs(first, _settled(batches, batch_size, seconds), share)


def _settled(batches: Iterator[Any], batch_size: int, seconds: float) -> Throughput:
    measure(batches, batch_size, seconds / 4)
    return measure(batches, batch_size, seconds)


def _sample(shards: Sequence[Shard], size: int) -> Iterator[Shard]:
    """The first records, over and over if they are too few."""
    for shard in itertools.cycle(shards):
        yield shard.first(size)
        if (size := size - len(shard.records)) <= 0:
            return
