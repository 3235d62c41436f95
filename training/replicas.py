"""Averages values across replicas. Each engine gives the training step a `Replica`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hparams.model_config import ModelConfig

Mean = Callable[[tf.Tensor], tf.Tensor]
# Sums a tensor across replicas, separately within each of the given groups of replica ids.
CrossReplicaSum = Callable[[tf.Tensor, list[list[int]]], tf.Tensor]


@dataclass(frozen=True)
class Replica:
    """One copy of the model in data-parallel training. The defaults describe a single device."""

    id: tf.Tensor | int = 0
    # Averages each tensor of a list across all replicas.
    mean: Callable[[list[tf.Tensor]], list[tf.Tensor]] = list
    # Averages across the replicas that share batch norm statistics. None if they are not shared.
    group_mean: Mean | None = None
    # Whether these two functions may be called inside a `tf.while_loop`.
    supports_while_loop: bool = True


def on_tpu(
    model: ModelConfig,
    num_replicas: int,
    cross_replica_sum: CrossReplicaSum = tf.compat.v1.tpu.cross_replica_sum,
    replica_id: tf.Tensor | None = None,
) -> Replica:
    """Returns the current TPU core or JAX device. Call it inside the replicated computation."""
    from tensorflow.compiler.tf2xla.python import xla

    if num_replicas == 1:
        return Replica()

    def mean_in_groups(tensor: tf.Tensor, size: int) -> tf.Tensor:
        groups = np.arange(num_replicas).reshape(-1, size).tolist()
        return cross_replica_sum(tensor, groups) / size

    # Batch norm groups are as large as allowed, but must divide the replicas evenly.
    max_size = 1 if model.bn_type == "local" else model.bn_group_size
    group_size = max(size for size in range(1, max_size + 1) if num_replicas % size == 0)

    def mean(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return [mean_in_groups(tensor, num_replicas) for tensor in tensors]

    def group_mean(tensor: tf.Tensor) -> tf.Tensor:
        return mean_in_groups(tensor, group_size)

    if replica_id is None:
        replica_id = tf.reshape(xla.replica_id(), [])
    return Replica(id=replica_id, mean=mean, group_mean=group_mean if group_size > 1 else None)


def mirrored(model: ModelConfig) -> Replica:
    """Returns the current replica of a tf.distribute strategy over CPUs or GPUs."""
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return Replica()

    def mean(value: tf.Tensor | list[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
        return context.all_reduce(tf.distribute.ReduceOp.MEAN, value)

    return Replica(
        id=context.replica_id_in_sync_group,
        mean=mean,
        group_mean=None if model.bn_type == "local" else mean,
        supports_while_loop=False,
    )
