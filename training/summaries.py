"""TensorBoard events."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.histogram import metadata

from hparams import Config
from training.layer_outputs import LayerOutputs
from training.state import READINGS

_BUCKETS = 30


def write_readings(config: Config, step: tf.Tensor | int, readings: tf.Tensor) -> None:
    """Writes a step's readings to the default writer, in a host call or eagerly."""
    for index, tag in enumerate(READINGS):
        tf.summary.scalar(tag, readings[index], step)
    tf.summary.scalar("model/resolution", config.train_size, step)


def write_scores(folder: str, scores: Mapping[str, Any]) -> None:
    writer = tf.summary.create_file_writer(folder)
    group = "eval_tta" if scores.get("tta") else "eval"
    with writer.as_default():
        for name, value in scores.items():
            if isinstance(value, float):
                tf.summary.scalar(f"{group}/{name}", value, scores["step"])
    writer.close()


def write_tensors(
    folder: str,
    step: int,
    weights: Mapping[str, np.ndarray],
    gradients: Mapping[str, np.ndarray],
    outputs: LayerOutputs,
) -> None:
    """Histograms of the trained weights, their gradients and the layers' outputs, and a picture of
    each kernel that looks at colours. `weights` are all the model's."""
    writer = tf.summary.create_file_writer(folder, max_queue=1000)
    with writer.as_default(step):
        for name, gradient in gradients.items():
            _histogram(f"weights/{name}", value := weights[name])
            _histogram(f"gradients/{name}", gradient)
            if value.ndim == 4 and value.shape[2] == 3:
                tf.summary.image(f"kernels/{name}", _tiled(value)[None])
        outputs.visit(weights, lambda name, value: _histogram(f"outputs/{name}", value))
    writer.close()


def _histogram(tag: str, values: np.ndarray) -> None:
    """`tf.summary.histogram` would take 240 bytes for each value, of which there are millions."""
    counts, edges = np.histogram(values[np.isfinite(values)].astype(np.float64), _BUCKETS)
    buckets = np.stack([edges[:-1], edges[1:], counts], 1)
    tf.summary.write(tag, buckets, metadata=metadata.create_summary_metadata(None, None))


def _tiled(kernel: np.ndarray, columns: int = 8, zoom: int = 8) -> np.ndarray:
    """[H, W, 3, filters] as one picture in which zero is grey."""
    filters = np.moveaxis(kernel, -1, 0) / (2 * np.abs(kernel).max() or 1) + 0.5
    filters = filters.repeat(zoom, 1).repeat(zoom, 2)
    filters = np.pad(filters, [(0, -len(filters) % columns), (1, 1), (1, 1), (0, 0)])
    rows = filters.reshape(-1, columns, *filters.shape[1:])
    return np.vstack([np.hstack(list(row)) for row in rows])
