"""The `jax` engine: TensorFlow traces the step, and JAX runs it, with a process to each host."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding

from hparams import Config
from input_pipeline.datasets import eval_dataset, eval_steps, train_dataset
from input_pipeline.source import Source, Split
from tpu_utils import checkpoints, storage
from tpu_utils.runtime import Device
from training.engines import jax_programs, loops, tracing
from training.engines.base import AfterLoop, Engine, LiveState
from training.engines.jax_feed import Feed, over_replicas
from training.evaluation import metrics
from training.state import TrainState, model_for, scored_variables

# Inside a loop, XLA has no fast CPU kernel for a convolution's gradients.
LOOPS_ON = {"tpu", "gpu"}


class JaxEngine(Engine):
    def __init__(self, device: Device, source: Source) -> None:
        self._device, self._source, self._mesh = device, source, device.mesh
        # Tracing and compiling take long, so the programs are kept from one call to the next.
        self._trainer = functools.lru_cache(1)(self._make_trainer)
        self._scorer = functools.lru_cache(1)(self._make_scorer)
        self._eval_dataset = functools.lru_cache(1)(self._make_eval_dataset)
        self._input = loops.KeptIterator(lambda *start: iter(self._train_dataset(*start)))

    def train(self, config: Config, checkpoint: str, until: int, after_loop: AfterLoop) -> None:
        _keep_programs_in(storage.join(posixpath.dirname(checkpoint), "compilation_cache"))
        state, traced, program = self._trainer(config)
        checkpoints.restore(checkpoint, state.saved)
        values = self._replicated(traced.captured)
        places = {each.ref(): index for index, each in enumerate(traced.captured)}

        def read(variables: Any) -> Any:
            def latest(variable: tf.Variable) -> Any:
                index = places.get(variable.ref())
                return variable.numpy() if index is None else values[index].addressable_data(0)

            found = jax.device_get(tf.nest.map_structure(latest, variables))
            return tf.nest.map_structure(_as_type_of, variables, found)

        step, length = checkpoints.step_of(checkpoint), config.runtime.iterations_per_loop
        room = jax_programs.steps_per_call(traced.hlo, self._steps_wanted(config))
        iterator = self._input.take(config, step)
        counts = (n for c in loops.lengths(step, until, length) for n in loops.lengths(0, c, room))
        # What `tf.data` knows of waiting is about the feed, which reads in bursts.
        features, _ = spec = iterator.element_spec
        starved_at = list(map(id, tf.nest.flatten(spec))).index(id(features["starved"]))
        flags = [self._on_every_replica(np.full(room, x, np.float32)) for x in (0, 1)]

        def loop(steps: int) -> None:
            nonlocal values
            running = None
            for count in loops.lengths(0, steps, room):
                was_late, batches = not feed.is_ready(), feed.take()
                batches[starved_at] = flags[was_late and (running is None or running.is_ready())]
                values, queued = program(values, batches, np.int32(count))
                jax.block_until_ready(running)  # Or the input of every call would pile up.
                running = queued

        live_state = LiveState(state, read, lambda at: checkpoints.save(at, read(state.saved)))
        with contextlib.closing(Feed(iterator, self._mesh, room, counts)) as feed:
            is_chief = self._device.is_chief
            step = loops.run(config, checkpoint, until, loop, live_state, after_loop, is_chief)
        if step == until:  # Or the feed has read ahead.
            self._input.keep(iterator, config, step)

    def close(self) -> None:
        self._input.close()

    def _make_trainer(self, config: Config) -> tuple[TrainState, tracing.Traced, Callable]:
        assert self._source.train is not None
        state, spec = TrainState(config), self._train_dataset(config, 0).element_spec
        num_images = self._source.train.num_examples
        traced = tracing.train(config, num_images, state, self._device.replicas, spec)
        return state, traced, jax_programs.training(traced.hlo, self._mesh)

    def _train_dataset(self, config: Config, step: int) -> tf.data.Dataset:
        place = self._place(config.train.batch_size)
        return train_dataset(config, self._source, start_step=step, **place)

    def evaluate(
        self, config: Config, split: Split, checkpoint: str, progress: Callable[[int], None]
    ) -> metrics.Totals:
        dataset = self._eval_dataset(config, split)
        spec = tf.data.DatasetSpec.from_value(dataset)
        variables, traced, program = self._scorer(config, split.num_examples, spec)
        checkpoints.restore(checkpoint, variables)
        weights = self._replicated(traced.captured)
        steps = eval_steps(config, split, self._device.hosts)
        room = jax_programs.eval_steps_per_call(traced.hlo, self._steps_wanted(config), steps)
        calls = -(-steps // room)

        def each_step(feed: Feed) -> Iterator[metrics.Totals]:
            for count in loops.lengths(0, steps, room):
                found = jax.device_get(program(weights, feed.take()))
                for index in range(count):
                    yield tf.nest.pack_sequence_as(traced.results, [x[index] for x in found])
                progress(count)

        with contextlib.closing(Feed(iter(dataset), self._mesh, room, [room] * calls)) as feed:
            return metrics.merged(each_step(feed))

    def _make_eval_dataset(self, config: Config, split: Split) -> tf.data.Dataset:
        source = dataclasses.replace(self._source, eval=split)
        return eval_dataset(config, source, **self._place(config.eval.batch_size))

    def _make_scorer(
        self, config: Config, num_examples: int, spec: tf.data.DatasetSpec
    ) -> tuple[dict[str, tf.Variable], tracing.Traced, Callable]:
        model = model_for(config, config.eval.isize)
        traced = tracing.evaluation(config, num_examples, model, spec.element_spec)
        program = jax_programs.evaluation(traced.hlo, self._mesh, traced.is_rows)
        return scored_variables(config, model), traced, program

    def any_worker(self, flag: bool) -> bool:
        if self._device.hosts == 1:
            return flag
        return bool(multihost_utils.process_allgather(np.int32(flag)).any())

    def profile(self, folder: str) -> contextlib.AbstractContextManager:
        return jax.profiler.trace(folder)

    def _steps_wanted(self, config: Config) -> int:
        return config.runtime.iterations_per_loop if self._device.kind in LOOPS_ON else 1

    def _place(self, batch_size: int) -> dict[str, Any]:
        place = {"host": jax.process_index(), "num_hosts": self._device.hosts}
        return place | {"batch_size": batch_size // self._device.replicas}

    def _replicated(self, tensors: list[tf.Variable | tf.Tensor]) -> list[jax.Array]:
        sharding = NamedSharding(self._mesh, jax_programs.WHOLE)
        return [jax.make_array_from_process_local_data(sharding, x.numpy()) for x in tensors]

    def _on_every_replica(self, part: np.ndarray) -> jax.Array:
        devices = self._mesh.local_devices
        return over_replicas(self._mesh, [jax.device_put(part, device) for device in devices])


def _as_type_of(variable: tf.Variable, value: np.ndarray) -> np.ndarray:
    return np.array(value, variable.dtype.as_numpy_dtype)


def _keep_programs_in(folder: str) -> None:
    """With the run, so that the VM that replaces a preempted one does not compile them again."""
    chosen = os.environ.get("JAX_COMPILATION_CACHE_DIR", folder)
    if chosen != jax.config.jax_compilation_cache_dir:
        compilation_cache.set_cache_dir(chosen)
        compilation_cache.reset_cache()
