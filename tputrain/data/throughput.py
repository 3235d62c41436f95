"""What an input pipeline costs its host, measured by taking batches as fast as they come."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from hparams import Config
from input_pipeline.input_fn import train_dataset
from input_pipeline.source import Source


class Throughput(NamedTuple):
    images_per_second: float
    cpu_ms_per_image: float  # Over all of the process's threads.
    bytes_per_image: float  # Of all that a batch holds, labels included.


def measure(batches: Iterator[Any], batch_size: int, seconds: float) -> Throughput:
    """Takes batches for about `seconds`. To be true, a measurement must follow straight on from
    another: the first pays for building the pipeline, and a pause lets its buffers fill."""
    started, cpu_started = time.perf_counter(), time.process_time()
    batch, images = next(batches), batch_size
    while time.perf_counter() - started < seconds:
        batch, images = next(batches), images + batch_size
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    size = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tf.nest.flatten(batch))
    return Throughput(images / elapsed, 1000 * cpu / images, size / batch_size)


def of_training(config: Config, source: Source, batch_size: int, seconds: float) -> Throughput:
    batches = iter(train_dataset(config, source, batch_size=batch_size))
    next(batches)  # Builds the pipeline and fills the shuffle buffer.
    measure(batches, batch_size, seconds / 4)
    return measure(batches, batch_size, seconds)
