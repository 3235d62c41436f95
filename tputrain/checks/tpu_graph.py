"""Builds TPUEstimator's graphs for a TPU that is not there."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from hparams import Config
from input_pipeline.datasets import input_fn
from input_pipeline.source import Source
from tpu_utils.runtime import Device
from training.engines.estimator_engine import estimator, eval_params


def build(
    config: Config, source: Source, device: Device, mode: str, feed: Callable[..., Any] = input_fn
) -> tf.Graph:
    """The graph that `train` or `evaluate` would run, at the moment before it opens a session."""
    hook = _StopWhenBuilt()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_Built):
        params = {"source": source} if mode == "train" else eval_params(config, device, source)
        built = estimator(config, device, folder, summary_dir=folder, **params)
        # TPUEstimator has no argument for this. It asks the TPU once and keeps the answer, so
        # giving this one instance its answer leaves TensorFlow itself as it is.
        built._ctx._lazy_tpu_system_metadata_dict[built.config.master] = (
            tf.tpu.experimental.TPUSystemMetadata(
                num_cores=device.replicas,
                num_hosts=device.hosts,
                num_of_cores_per_host=device.replicas // device.hosts,
                topology=None,
                devices=(),
            )
        )
        if mode == "train":
            built.train(feed, hooks=[hook], max_steps=1)
        else:
            built.evaluate(feed, hooks=[hook], steps=1)
    return hook.graph


class _Built(Exception):
    pass


class _StopWhenBuilt(tf.compat.v1.train.SessionRunHook):
    def begin(self) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        raise _Built
