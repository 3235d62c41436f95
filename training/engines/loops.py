"""Runs training in loops of several steps, for the strategy and JAX engines.

A loop is the steps that a device runs without returning to Python. Estimator runs its own loops.
"""

from __future__ import annotations

import gc
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hparams import Config
from tpu_utils import checkpoints
from training import summaries
from training.engines.base import AfterLoop, LiveState


def lengths(start: int, stop: int, max_length: int) -> Iterator[int]:
    """Splits the steps from `start` to `stop` into loops, and yields each one's length.

    All loops but the last end on a multiple of `max_length`: lengths(3, 12, 5) gives 2, 5, 2.
    """
    while start < stop:
        end = min(stop, (start // max_length + 1) * max_length)
        yield end - start
        start = end


class KeptIterator:
    """Keeps the training iterator during an evaluation, with its shuffle buffer and its cache."""

    def __init__(self, make_iterator: Callable[[Config, int], Any]) -> None:
        """`make_iterator(config, step)` returns the training batches from that step on."""
        self._make_iterator = make_iterator
        self._kept: dict[tuple[Config, int], Iterator] = {}

    def take(self, config: Config, step: int) -> Any:
        """Returns the kept iterator if it is for this config and step, and else a new one."""
        iterator = self._kept.pop((config, step), None)
        self.close()  # Free any other iterator first, since two caches may not fit in memory.
        return self._make_iterator(config, step) if iterator is None else iterator

    def keep(self, iterator: Iterator, config: Config, step: int) -> None:
        """Keeps an iterator whose next batch is that of `step`."""
        self._kept[config, step] = iterator

    def close(self) -> None:
        if self._kept:
            self._kept.clear()
            gc.collect()  # A dataset's traced functions hold its cache in a reference cycle.


def run(
    config: Config,
    checkpoint: str,
    until: int,
    run_loop: Callable[[int], None],
    live_state: LiveState,
    after_loop: AfterLoop,
    is_chief: bool,
) -> int:
    """Trains to step `until`, or until `after_loop` asks to stop. Returns the step it reached.

    `run_loop(num_steps)` trains the state, which must have been restored from `checkpoint`.
    """
    runtime = config.runtime
    step = checkpoints.step_of(checkpoint)
    if is_chief and not runtime.skip_host_call:
        writer = tf.summary.create_file_writer(posixpath.dirname(checkpoint), max_queue=1000)
    else:
        writer = tf.summary.create_noop_writer()
    try:
        for num_steps in lengths(step, until, runtime.iterations_per_loop):
            run_loop(num_steps)
            step += num_steps
            passed_a_logging_step = step % runtime.log_step_count_steps < num_steps
            if passed_a_logging_step:
                with writer.as_default():
                    readings = live_state.read(live_state.state.readings)
                    summaries.write_readings(config, step, readings)
            if after_loop(live_state):
                break
    finally:
        writer.close()
    return step
