"""Batch norm and dropout that compute the same on every engine, device and Keras version.

Keras's layers do not: synchronised batch norm emits no cross-replica sum under TPUEstimator, its
moving variance differs between Keras 2 and 3, and dropout keeps random state that no checkpoint
holds. These layers read the training step's context. Without one, they run in inference mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from models import context
from tpu_utils import random


def tf_variable(weight: Any) -> tf.Variable:
    """Returns the plain tf.Variable that holds a Keras weight."""
    if isinstance(weight, tf.Variable):  # Keras 2, which wraps it under mixed precision.
        return getattr(weight, "_variable", weight)
    return weight.value


class BatchNorm(keras.layers.Layer):
    """Batch norm with the biased variance, over the context's group of replicas.

    The arguments and weights are those of Keras's BatchNormalization. The statistics are float32,
    and the output has the input's dtype.
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.9,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        gamma_initializer: Any = "ones",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.axis = axis
        self.momentum = momentum
        self.epsilon = epsilon
        self.center = center
        self.scale = scale
        self.gamma_initializer = gamma_initializer

    def build(self, input_shape: Sequence[int]) -> None:
        def add_vector(name: str, initializer: Any, trainable: bool = True) -> Any:
            shape = (input_shape[self.axis],)
            return self.add_weight(
                name=name, shape=shape, initializer=initializer, trainable=trainable
            )

        self.gamma = add_vector("gamma", self.gamma_initializer) if self.scale else None
        self.beta = add_vector("beta", "zeros") if self.center else None
        self.moving_mean = add_vector("moving_mean", "zeros", trainable=False)
        self.moving_variance = add_vector("moving_variance", "ones", trainable=False)

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        step = context.current()
        moving_mean = tf_variable(self.moving_mean)
        moving_variance = tf_variable(self.moving_variance)
        if step is None or not training or not self.trainable:
            return self._normalize(x, moving_mean, moving_variance)
        if step.group_mean is None and self._fused_data_format(x):
            y, mean, variance = self._fused_training(x)
        else:
            mean, variance = self._batch_moments(x, step)
            y = self._normalize_unfused(x, mean, variance)
        step.updates.append((moving_mean, self._next_average(moving_mean, mean)))
        step.updates.append((moving_variance, self._next_average(moving_variance, variance)))
        return y

    def _next_average(self, average: tf.Variable, batch_value: tf.Tensor) -> tf.Tensor:
        change = (tf.stop_gradient(batch_value) - average) * (1 - self.momentum)
        return average + change

    def _fused_data_format(self, x: tf.Tensor) -> str | None:
        """Returns the fused op's name for the layout of `x`, or None if the op cannot take it."""
        if x.shape.rank != 4:
            return None
        if self.axis in (1, -3):
            return "NCHW"
        if self.axis in (3, -1):
            return "NHWC"
        return None

    def _reduction_axes(self, x: tf.Tensor) -> list[int]:
        channel_axis = self.axis % x.shape.rank
        return [axis for axis in range(x.shape.rank) if axis != channel_axis]

    def _gamma_and_beta(self) -> tuple[tf.Tensor, tf.Tensor]:
        shape = self.moving_mean.shape
        gamma = tf_variable(self.gamma) if self.scale else tf.ones(shape)
        beta = tf_variable(self.beta) if self.center else tf.zeros(shape)
        return gamma, beta

    def _batch_moments(self, x: tf.Tensor, step: context.Context) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each channel's mean and variance, over all the replicas of the group."""
        x = tf.cast(x, tf.float32)
        axes = self._reduction_axes(x)
        if step.group_mean is None:
            return tf.nn.moments(x, axes)
        # Stacked, so that the replicas communicate only once.
        local = tf.stack([tf.reduce_mean(x, axes), tf.reduce_mean(tf.square(x), axes)])
        mean, mean_square = tf.unstack(step.group_mean(local), num=2)
        variance = tf.nn.relu(mean_square - tf.square(mean))  # Rounding can make it negative.
        return mean, variance

    def _normalize(self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        if self._fused_data_format(x):
            return self._fused_op(x, mean, variance, is_training=False)[0]
        return self._normalize_unfused(x, mean, variance)

    def gain_and_offset(self, mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """With these statistics, the layer computes `x * gain + offset` in each channel."""
        gamma, beta = self._gamma_and_beta()
        gain = gamma * tf.math.rsqrt(variance + self.epsilon)
        return gain, beta - mean * gain

    def _normalize_unfused(self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        gain, offset = self.gain_and_offset(mean, variance)
        broadcast_shape = [1] * x.shape.rank
        broadcast_shape[self.axis] = -1
        scaled = tf.cast(x, tf.float32) * tf.reshape(gain, broadcast_shape)
        return tf.cast(scaled + tf.reshape(offset, broadcast_shape), x.dtype)

    def _fused_training(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Normalises with this replica's batch. Returns the output, the mean and the variance."""
        y, mean, variance = self._fused_op(x, tf.zeros([0]), tf.zeros([0]), is_training=True)[:3]
        reduced_sizes = tf.gather(tf.shape(x), self._reduction_axes(x))
        count = tf.cast(tf.reduce_prod(reduced_sizes), tf.float32)
        return y, mean, variance * (count - 1) / count  # Undoes the op's Bessel correction.

    def _fused_op(
        self, x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, is_training: bool
    ) -> Any:
        gamma, beta = self._gamma_and_beta()
        return tf.raw_ops.FusedBatchNormV3(
            x=x,
            scale=gamma,
            offset=beta,
            mean=mean,
            variance=variance,
            epsilon=self.epsilon,
            data_format=self._fused_data_format(x),
            is_training=is_training,
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "axis": self.axis,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "center": self.center,
            "scale": self.scale,
            "gamma_initializer": self.gamma_initializer,
        }


class Dropout(keras.layers.Layer):
    """Dropout whose mask depends only on the seed, the step, the replica and the layer's name.

    The mask is shared along the axes where `noise_shape` is 1, and not where it is None. So
    (None, 1, 1, 1) on a residual branch is stochastic depth.
    """

    def __init__(
        self, rate: float, noise_shape: Sequence[int | None] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.rate = rate
        self.noise_shape = tuple(noise_shape) if noise_shape else None

    @tf.autograph.experimental.do_not_convert
    def call(self, x: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        step = context.current()
        if step is None or not training:
            return x
        shape = tf.shape(x)
        if self.noise_shape:
            shape = tf.stack([size or shape[axis] for axis, size in enumerate(self.noise_shape)])
        keep = random.uniform(shape, step.key(self.name)) >= self.rate
        scaled_mask = tf.cast(keep, tf.float32) / (1 - self.rate)
        return x * tf.cast(scaled_mask, x.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rate": self.rate, "noise_shape": self.noise_shape}
