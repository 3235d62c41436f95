"""Carries a host's `tf.data` batches to its JAX devices, ahead of the steps that take them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import tensorflow as tf
from jax.sharding import Mesh, NamedSharding

from training.engines.jax_programs import SPLIT

_CALLS_AHEAD = 2


class Feed:
    """Gives the batches of one call after another, each with room for `room` steps.

    At each step the host's devices take a batch in turn, as tf.distribute's replicas do. It reads
    no further than `counts`, the calls' numbers of steps, ask for.
    """

    def __init__(self, batches: Iterator, mesh: Mesh, room: int, counts: Iterable[int]) -> None:
        self._batches, self._mesh, self._room = batches, mesh, room
        self._counts = iter(counts)
        self._reader = ThreadPoolExecutor(1)
        self._copiers = ThreadPoolExecutor(len(mesh.local_devices))
        self._ahead: collections.deque[Future] = collections.deque()
        for _ in range(_CALLS_AHEAD):
            self._order()

    def is_ready(self) -> bool:
        return self._ahead[0].done()

    def take(self) -> list[jax.Array]:
        self._order()
        return self._ahead.popleft().result()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._copiers.shutdown()

    def _order(self) -> None:
        if count := next(self._counts, 0):
            self._ahead.append(self._reader.submit(self._read, count))

    def _read(self, count: int) -> list[jax.Array]:
        devices = self._mesh.local_devices
        batches = [tf.nest.flatten(next(self._batches)) for _ in range(count * len(devices))]

        def copy(index: int) -> list[jax.Array]:
            columns = zip(*batches[index :: len(devices)], strict=True)
            return jax.device_put(list(map(self._joined, columns)), devices[index])

        shards = zip(*self._copiers.map(copy, range(len(devices))), strict=True)
        return [over_replicas(self._mesh, parts) for parts in shards]

    def _joined(self, tensors: Sequence[tf.Tensor]) -> np.ndarray:
        first, *_ = parts = [np.from_dlpack(tensor) for tensor in tensors]  # `numpy()` would copy.
        joined = np.zeros((len(first) * self._room, *first.shape[1:]), first.dtype)
        np.concatenate(parts, out=joined[: len(first) * len(parts)])
        return joined


def over_replicas(mesh: Mesh, parts: Sequence[jax.Array]) -> jax.Array:
    """One array of all hosts' parts, given this host's, which are on its devices."""
    length, *rest = parts[0].shape
    shape = (length * mesh.size, *rest)
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, SPLIT), list(parts))
