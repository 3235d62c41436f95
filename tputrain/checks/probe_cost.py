"""Estimates a probe's work: the images that it reads, and the time of its fit on one host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tpu_utils.runtime import Device
from training.plan import Plan
from training.probe import cross_validation, fitting, linear
from training.probe.workload import Workload

# Each array is a range: the fast case, then the slow one. docs/preflight.md gives their source.
_NUMPY_FLOPS_PER_SECOND = np.array([80e9, 20e9])  # On one core.
_SPEED_UP_FROM_THREADS = np.array([8, 1])
_GRADIENTS_PER_FOLD = np.array([100, 200])  # That L-BFGS computes, over all penalties.
# With few classes, reading the features takes longer than multiplying them. It costs as much as
# this many FLOPs for each value.
_FLOPS_TO_READ_FEATURE = 80


class ProbeCost(NamedTuple):
    images: int  # That the backbone runs on.
    fit_seconds: np.ndarray  # A range, for this machine's processor.


def estimate(plan: Plan, device: Device, width: int) -> ProbeCost:
    """`width` counts the pooled features."""
    workload = Workload(plan, device, width)
    config = workload.config
    num_examples = workload.num_examples

    seconds = workload.attention_flops / _NUMPY_FLOPS_PER_SECOND
    if config.model.pooling != "attention":
        seconds += _linear_seconds(num_examples, width, config.model.num_classes)
    preprocessings = 2 if fitting.tries_without_cropping(config) else 1
    return ProbeCost(preprocessings * num_examples, preprocessings * seconds)


def _linear_seconds(num_examples: int, width: int, num_classes: int) -> np.ndarray:
    components = min(num_examples, width)
    svd_flops = 6 * num_examples * width * components
    gradient_flops = num_examples * components * (4 * num_classes + _FLOPS_TO_READ_FEATURE)
    gradients = _GRADIENTS_PER_FOLD * cross_validation.num_used_folds(num_examples)
    seconds = (svd_flops + gradients * gradient_flops) / _NUMPY_FLOPS_PER_SECOND
    if linear.uses_threads(num_examples, width, num_classes):
        return seconds / _SPEED_UP_FROM_THREADS
    return seconds
