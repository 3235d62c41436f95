"""Training in loops of several steps, for the engines whose outer loop is ours."""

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


def lengths(step: int, until: int, most: int) -> Iterator[int]:
    """The loops from one step to another. Each ends on a multiple of `most`, but the last."""
    while step < until:
        before, step = step, min(until, (step // most + 1) * most)
        yield step - before


class KeptIterator:
    """The training input, which outlives a pause with its position, its buffers and its cache."""

    def __init__(self, make: Callable[[Config, int], Any]) -> None:
        """`make` gives a config's batches from a step on."""
        self._make = make
        self._paused: dict[tuple[Config, int], Iterator] = {}

    def take(self, config: Config, step: int) -> Any:
        batches = self._paused.pop((config, step), None)
        self.close()  # Before another is made: there is no room for two caches.
        return self._make(config, step) if batches is None else batches

    def keep(self, batches: Iterator, config: Config, step: int) -> None:
        """`batches` have given those of all earlier steps, and no more."""
        self._paused[config, step] = batches

    def close(self) -> None:
        if self._paused:
            self._paused.clear()
            gc.collect()  # A dataset's traced functions hold its cache in a cycle.


def run(
    config: Config,
    checkpoint: str,
    until: int,
    loop: Callable[[int], None],
    live_state: LiveState,
    after_loop: AfterLoop,
    is_chief: bool,
) -> int:
    """`loop` takes a number of steps, from a state that `checkpoint` was restored to.
    Returns the step reached."""
    step, runtime = checkpoints.step_of(checkpoint), config.runtime
    writer = tf.summary.create_noop_writer()
    if is_chief and not runtime.skip_host_call:
        writer = tf.summary.create_file_writer(posixpath.dirname(checkpoint), max_queue=1000)
    try:
        for count in lengths(step, until, runtime.iterations_per_loop):
            loop(count)
            step += count
            if step % runtime.log_step_count_steps < count:
                with writer.as_default():
                    readings = live_state.read(live_state.state.readings)
                    summaries.write_readings(config, step, readings)
            if after_loop(live_state):
                break
    finally:
        writer.close()
    return step
