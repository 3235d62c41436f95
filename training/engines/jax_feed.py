"""Prefetches a host's `tf.data` batches onto its JAX devices."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding

from training.engines.jax_programs import SHARDED

_CALLS_TO_PREFETCH = 2


class Feed:
    """Provides the input for each call of a compiled program, which runs several steps.

    `call_lengths` are the calls' numbers of steps, and no further batches are read. Each call's
    input is padded to `steps_per_call` steps, so that its shape never changes. In every step, the
    host's devices take one batch each in turn, as tf.distribute's replicas do.
    """

    def __init__(
        self, batches: Iterator, mesh: Mesh, steps_per_call: int, call_lengths: Iterable[int]
    ) -> None:
        self._batches = batches
        self._mesh = mesh
        self._steps_per_call = steps_per_call
        self._call_lengths = iter(call_lengths)
        self._reader = ThreadPoolExecutor(1)
        self._copiers = ThreadPoolExecutor(len(mesh.local_devices))
        self._prefetched: collections.deque[Future] = collections.deque()
        for _ in range(_CALLS_TO_PREFETCH):
            self._prefetch_next()

    def is_ready(self) -> bool:
        """Whether `take` would return without waiting."""
        return self._prefetched[0].done()

    def take(self) -> list[jax.Array]:
        """Returns the next call's input, with one array for each tensor of a batch."""
        self._prefetch_next()
        return self._prefetched.popleft().result()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._copiers.shutdown()

    def _prefetch_next(self) -> None:
        num_steps = next(self._call_lengths, None)
        if num_steps:
            self._prefetched.append(self._reader.submit(self._read, num_steps))

    def _read(self, num_steps: int) -> list[jax.Array]:
        devices = self._mesh.local_devices
        batches = [tf.nest.flatten(next(self._batches)) for _ in range(num_steps * len(devices))]

        def copy_to_device(index: int) -> list[jax.Array]:
            device_batches = batches[index :: len(devices)]
            # Each item holds one tensor of the batch, such as the images, for all the steps.
            by_tensor = zip(*device_batches, strict=True)
            arrays = [self._concatenate_and_pad(tensors) for tensors in by_tensor]
            return jax.device_put(arrays, devices[index])

        by_device = self._copiers.map(copy_to_device, range(len(devices)))
        return [global_array(self._mesh, shards) for shards in zip(*by_device, strict=True)]

    def _concatenate_and_pad(self, tensors: Sequence[tf.Tensor]) -> np.ndarray:
        arrays = [np.from_dlpack(tensor) for tensor in tensors]  # `numpy()` would make a copy.
        first = arrays[0]
        padded = np.zeros((len(first) * self._steps_per_call, *first.shape[1:]), first.dtype)
        np.concatenate(arrays, out=padded[: len(first) * len(arrays)])
        return padded


def global_array(mesh: Mesh, local_shards: Sequence[jax.Array]) -> jax.Array:
    """Builds an array that is sharded over all hosts' devices, from this host's shards."""
    shard_shape = local_shards[0].shape
    shape = (shard_shape[0] * mesh.size, *shard_shape[1:])
    sharding = NamedSharding(mesh, SHARDED)
    return jax.make_array_from_single_device_arrays(shape, sharding, list(local_shards))
