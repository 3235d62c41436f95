"""Lowers the engines' own steps for a TPU. Nothing is run, and neither JAX nor libtpu is needed."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

from hparams import Config, overrides
from input_pipeline.datasets import eval_dataset, eval_steps, train_dataset
from input_pipeline.source import Source
from tpu_utils.runtime import Device
from tputrain.checks import arithmetic
from tputrain.checks.compiler.client import MOST_REPLICAS, Compiled, Loop, compile_hlo
from training.device_settings import on_device
from training.engines import tracing
from training.plan import Plan
from training.state import TrainState, model_for

if TYPE_CHECKING:
    from jax.stages import Lowered

PROBE, TRAINING, EVALUATION = "the probe", "training", "evaluation"


class Step(NamedTuple):
    hlo: tracing.Hlo
    replicas: int
    images: int  # Of one core.
    passes: int
    loop: Loop | None  # The JAX engine's, around the step.

    def work(self) -> arithmetic.Work:
        return arithmetic.count(self.hlo.program, self.images, self.passes)

    def lowered(self) -> Lowered:
        """The JAX engine's program, lowered for TPUs that are not there. This needs JAX."""
        import jax

        from training.engines import jax_programs

        assert self.loop
        jax.config.update("jax_platforms", "cpu")  # Or JAX may claim this machine's TPU or GPU.
        mesh = jax.sharding.AbstractMesh((self.replicas,), (jax_programs.AXIS,))
        program, arguments = jax_programs.with_arguments(self.hlo, mesh, *self.loop)
        return program.trace(*arguments).lower(lowering_platforms=("tpu",))

    def compiled(self, generation: str, what: str) -> Compiled:
        title = f"Compiling {what} for {generation}"
        loop = self.loop and (self.hlo[1:], self.loop)
        found = compile_hlo(self.hlo.program, generation, self.replicas, title, looped=loop)
        # The passes are a loop, whose body the compiler counts once.
        return found._replace(flops=found.flops and found.flops * self.passes)


class Steps:
    """A run's steps as one of `replicas` TPU cores runs them: in its precision, and with
    cross-replica sums. The training step is the last stage's, whose images are the largest."""

    def __init__(self, plan: Plan, device: Device, replicas: int | None = None) -> None:
        self._plan, self._device = plan, device
        self._replicas = replicas or device.replicas
        self._is_jax = device.engine == "jax"
        self.config: Config = on_device(plan.config, device)

    def for_compiler(self) -> Steps:
        if self._replicas <= MOST_REPLICAS:
            return self
        return Steps(self._plan, self._device, MOST_REPLICAS)

    @functools.cached_property
    def _state(self) -> TrainState:
        return TrainState(self.config)

    @property
    def state_bytes(self) -> int:
        """The memory that no batch size changes: weights, optimizer slots and averages."""
        return sum(v.shape.num_elements() * v.dtype.size for v in self._state.saved.values())

    @functools.cached_property
    def train(self) -> Step | None:
        """None for a run that only fits a probe."""
        train = self.config.train
        if train.probe == "only":
            return None
        return self.train_at(train.batch_size // self._device.replicas, train.grad_accum_steps)

    def train_at(self, images: int, passes: int) -> Step:
        plan, config = self._plan, overrides.apply(self.config, {"train.grad_accum_steps": passes})
        spec = train_dataset(config, plan.source, batch_size=images).element_spec
        traced = tracing.train(
            config, plan.num_images, self._state, self._replicas, spec, self._is_jax
        )
        return self._step(traced, images, passes, Loop(config.runtime.iterations_per_loop))

    @functools.cached_property
    def eval(self) -> Step | None:
        return self._forward(self._plan.source) if self._plan.evaluates else None

    @functools.cached_property
    def probe(self) -> Step | None:
        return self._forward(for_probe(self._plan.source)) if self.config.train.probe else None

    @property
    def named(self) -> dict[str, Step]:
        steps = {PROBE: self.probe, TRAINING: self.train, EVALUATION: self.eval}
        return {name: step for name, step in steps.items() if step}

    def _forward(self, source: Source) -> Step:
        config, split = self.config, source.eval
        assert split is not None
        images = config.eval.batch_size // self._device.replicas
        spec = eval_dataset(config, source, batch_size=images).element_spec
        model = model_for(config, config.eval.isize)
        traced = tracing.evaluation(config, split.num_examples, model, spec, self._is_jax)
        steps = eval_steps(config, split, self._device.hosts)
        loop = Loop(config.runtime.iterations_per_loop, tuple(traced.is_rows), steps)
        return self._step(traced, images, 1, loop)

    def _step(self, traced: tracing.Traced, images: int, passes: int, loop: Loop) -> Step:
        return Step(traced.hlo, self._replicas, images, passes, loop if self._is_jax else None)


def for_probe(source: Source) -> Source:
    """A probe evaluates the training split, and keeps its features."""
    assert source.train is not None
    return dataclasses.replace(source, eval=dataclasses.replace(source.train, keeps_features=True))
