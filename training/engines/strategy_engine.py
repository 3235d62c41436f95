"""The `strategy` engine: tf.distribute, with several steps to a call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from hparams import Config
from input_pipeline.datasets import Batch, distributed, eval_steps
from input_pipeline.source import Source, Split
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from training import replicas
from training.engines import loops
from training.engines.base import AfterLoop, Engine, LiveState
from training.evaluation import metrics
from training.state import TrainState, model_for, scored_variables
from training.step import train_step

_SUM = tf.distribute.ReduceOp.SUM


class StrategyEngine(Engine):
    def __init__(self, device: Device, source: Source) -> None:
        self._device, self._source, self._strategy = device, source, device.strategy
        # Tracing and compiling take long, so the loops are kept from one call to the next.
        self._trainer = functools.lru_cache(1)(self._make_trainer)
        self._scorer = functools.lru_cache(1)(self._make_scorer)
        self._eval_dataset = functools.lru_cache(1)(self._make_eval_dataset)
        self._input = loops.KeptIterator(
            lambda config, step: iter(distributed(device.strategy, config, source, step))
        )

    def train(self, config: Config, checkpoint: str, until: int, after_loop: AfterLoop) -> None:
        state, loop = self._trainer(config)
        checkpoints.restore(checkpoint, state.saved)
        batches = self._input.take(config, checkpoints.step_of(checkpoint))
        live_state = LiveState(state, _read, lambda prefix: checkpoints.save(prefix, state.saved))

        def run_loop(count: int) -> None:
            loop(batches, tf.constant(count))

        is_chief = self._device.is_chief
        step = loops.run(config, checkpoint, until, run_loop, live_state, after_loop, is_chief)
        self._input.keep(batches, config, step)

    def close(self) -> None:
        self._input.close()

    def _make_trainer(self, config: Config) -> tuple[TrainState, Callable]:
        assert self._source.train is not None
        num_images = self._source.train.num_examples
        with self._strategy.scope():
            state = TrainState(config, on_cpu=self._device.kind == "cpu")

        def step(batch: Batch) -> None:
            if self._device.kind == "tpu":
                replica = replicas.on_tpu(config.model, self._device.replicas)
            else:
                replica = replicas.mirrored(config.model)
            train_step(config, num_images, state, replica, batch)

        @tf.function
        def loop(batches: Iterator, count: tf.Tensor) -> None:
            for _ in tf.range(count):
                self._strategy.run(step, (next(batches),))

        return state, loop

    def evaluate(
        self, config: Config, split: Split, checkpoint: str, progress: Callable[[int], None]
    ) -> metrics.Totals:
        variables, loop = self._scorer(config, split)
        checkpoints.restore(checkpoint, variables)
        batches = iter(self._eval_dataset(config, split))
        steps = eval_steps(config, split, self._device.hosts)

        def each_loop() -> Iterator[metrics.Totals]:
            for count in loops.lengths(0, steps, config.runtime.iterations_per_loop):
                yield _read(loop(batches, tf.constant(count)))
                progress(count)

        return metrics.merged(each_loop())

    def _make_eval_dataset(self, config: Config, split: Split) -> tf.distribute.DistributedDataset:
        return distributed(self._strategy, config, dataclasses.replace(self._source, eval=split))

    def _make_scorer(self, config: Config, split: Split) -> tuple[dict[str, tf.Variable], Callable]:
        strategy = self._strategy
        with strategy.scope():
            model = model_for(config, config.eval.isize)
        like = metrics.totals_like(config, split)

        def step(batch: Batch) -> dict[str, tf.Tensor]:
            return metrics.eval_step(config, split.num_examples, model, batch)

        @tf.function
        def loop(batches: Iterator, count: tf.Tensor) -> dict[str, tf.Tensor]:
            rows = {k: tf.TensorArray(tf.float32, count) for k in filter(metrics.is_rows, like)}
            sums = {k: tf.zeros(v.shape, tf.float64) for k, v in like.items() if k not in rows}
            for index in tf.range(count):
                found = strategy.run(step, (next(batches),))
                rows = {
                    k: kept.write(index, strategy.gather(found[k], 0)) for k, kept in rows.items()
                }
                sums = {
                    name: total + tf.cast(strategy.reduce(_SUM, found[name], None), tf.float64)
                    for name, total in sums.items()
                }
            return sums | {name: kept.concat() for name, kept in rows.items()}

        return scored_variables(config, model), loop

    def any_worker(self, flag: bool) -> bool:
        if self._device.hosts == 1 or self._device.kind == "tpu":  # One process drives a pod.
            return flag
        votes = self._strategy.run(lambda: tf.constant(float(flag)))
        return bool(self._strategy.reduce(_SUM, votes, None) > 0)


def _read(values: Any) -> Any:
    return tf.nest.map_structure(lambda value: value.numpy(), values)
