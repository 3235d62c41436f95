"""How long a run would take on a TPU, and what that would cost. docs/preflight.md has the basis.

A range is an array of the least and the most.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hparams.config import PROBE_STEP
from tpu_utils.topologies import Topology
from tputrain.checks import chips
from tputrain.checks.arithmetic import Work
from tputrain.checks.lowering import EVALUATION, PROBE, TRAINING
from training import stages
from training.monitor import checkpoint_interval
from training.plan import Plan
from training.probe import fitting

_OVER_ROOFLINE = np.array([2, 6])  # Published runs took 3 to 5 times the roofline's time.
_OVER_HOST_COST = np.array([0.7, 2])  # Another processor, and threads that share its cores.
_CPU_FLOPS = np.array([50e9, 15e9])  # A second, of one core.
# The rest are seconds, and are assumed.
_STEP = np.array([0.0002, 0.002])  # Cross-replica sums and small ops.
_PAUSE = np.array([1, 10])  # To write a checkpoint, or to begin an evaluation.
_BOOT = np.array([180, 600])  # The VM's start, and the install.
_CPU_START = np.array([15, 60])  # Of `train` on this machine: to load TensorFlow, and to trace.
_COMPILE = np.array([20, 180])  # Of each program.


class Part(NamedTuple):
    """Images that go through one program."""

    work: Work
    images: int
    scale: float = 1  # Their pixels, over those of the images that `work` was counted for.

    @property
    def core_steps(self) -> float:
        return self.images * self.scale / self.work.images


class Workload(NamedTuple):
    """What a run has left to do."""

    parts: list[Part]
    steps: int
    pauses: int
    cpu_ms_per_image: float  # On average.

    @property
    def images(self) -> int:
        return sum(part.images for part in self.parts)

    @property
    def flops(self) -> float:
        return sum(part.work.flops * part.core_steps for part in self.parts)

    @property
    def input_seconds(self) -> float:
        """Of one core of this machine."""
        return self.images * self.cpu_ms_per_image / 1000

    def cpu_seconds(self, cores: int) -> np.ndarray:
        return _CPU_START + (self.flops / _CPU_FLOPS + self.input_seconds) / cores


class Forecast(NamedTuple):
    topology: Topology
    chip_price: np.ndarray
    # Seconds. The chips and the hosts work at the same time.
    start_up: np.ndarray
    chips: np.ndarray
    hosts: np.ndarray
    pauses: np.ndarray

    @property
    def training(self) -> np.ndarray:
        return np.maximum(self.chips, self.hosts) + self.pauses

    @property
    def seconds(self) -> np.ndarray:
        return self.start_up + self.training

    @property
    def dollars(self) -> np.ndarray:
        return self.seconds / 3600 * self.topology.chips * self.chip_price

    @property
    def limited_by(self) -> str:
        return "host" if middle(self.hosts) > middle(self.chips) else "chips"


def middle(ends: np.ndarray) -> float:
    return math.sqrt(ends[0] * ends[1])


def workload(
    plan: Plan,
    start: int,
    works: Mapping[str, Work],
    first_ms: float,
    later_ms: float,
    *,
    engine: str,
) -> Workload:
    """From step `start` on. `works` is by the names of `Steps.named`. An image costs its host
    `later_ms` in training once the input has run for an epoch, and otherwise `first_ms`."""
    config, last = plan.config, plan.last_step
    due = stages.evaluation_steps(config, plan.num_images, plan.num_eval_images)
    pauses = sum(each > start or each == last for each in due)  # The last is always scored anew.
    parts, step, later = [], start, 0
    if config.train.probe and start < PROBE_STEP:
        parts.append(Part(works[PROBE], (1 + fitting.tries_both_views(config)) * plan.num_images))
        step = PROBE_STEP
    for stage in stages.stages(config, plan.num_images):
        if (end := min(stage.end, last)) > step:
            scale = (stage.config.train_size / config.train_size) ** 2
            parts.append(Part(works[TRAINING], (end - step) * config.train.batch_size, scale))
            restarts = [each for each in due if step < each < end and engine == "estimator"]
            spans = np.diff([step, *restarts, end]) * config.train.batch_size
            later += np.maximum(spans - plan.num_images, 0).sum()
            step = end
    if pauses:
        parts.append(Part(works[EVALUATION], pauses * plan.num_eval_images))
    pauses += (step - start) // checkpoint_interval(config)
    share = float(later / max(1, sum(part.images for part in parts)))
    return Workload(parts, step - start, pauses, first_ms + share * (later_ms - first_ms))


def forecast(load: Workload, topology: Topology, chip_price: float | None = None) -> Forecast:
    chip = chips.CHIPS[topology.generation]
    roofline = sum(
        part.core_steps * part.work.least_seconds(chip.flops_per_second, chip.bytes_per_second)
        for part in load.parts
    )
    return Forecast(
        topology,
        np.array(chip.dollars if chip_price is None else (chip_price, chip_price)),
        start_up=_BOOT + len(load.parts) * _COMPILE,
        chips=roofline / topology.chips * _OVER_ROOFLINE + load.steps * _STEP,
        hosts=load.input_seconds / chips.vcpus(topology) * _OVER_HOST_COST,
        pauses=load.pauses * _PAUSE,
    )
