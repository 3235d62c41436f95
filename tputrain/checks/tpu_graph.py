"""Builds TPUEstimator's graphs for a TPU, on a machine that has none."""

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
    """Returns the graph that TPUEstimator would run in `mode`, which is "train" or "eval".

    `feed` is the input function.
    """
    params = {"source": source} if mode == "train" else eval_params(config, device, source)
    hook = _CaptureGraph()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_GraphCaptured):
        tpu_estimator = estimator(config, device, folder, summary_dir=folder, **params)
        _describe_tpu(tpu_estimator, device)
        if mode == "train":
            tpu_estimator.train(feed, hooks=[hook], max_steps=1)
        else:
            tpu_estimator.evaluate(feed, hooks=[hook], steps=1)
    return hook.graph


def _describe_tpu(tpu_estimator: Any, device: Device) -> None:
    """Tells the estimator the TPU's size, so that it does not connect to a TPU to ask.

    TPUEstimator has no argument for this. It caches the answer, so filling this one instance's
    cache works without patching TensorFlow.
    """
    metadata = tf.tpu.experimental.TPUSystemMetadata(
        num_cores=device.replicas,
        num_hosts=device.hosts,
        num_of_cores_per_host=device.replicas // device.hosts,
        topology=None,
        devices=(),
    )
    tpu_estimator._ctx._lazy_tpu_system_metadata_dict[tpu_estimator.config.master] = metadata


class _GraphCaptured(Exception):
    pass


class _CaptureGraph(tf.compat.v1.train.SessionRunHook):
    """Keeps the finished graph, and stops the estimator before it opens a session."""

    def begin(self) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        raise _GraphCaptured
