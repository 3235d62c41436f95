"""Tells layers about the training step that is being traced.

The training step opens a context around the forward pass. Layers get their random seeds and the
cross-replica mean from it, and append their new moving statistics to it for the step to assign. So
a model does not depend on the engine, and its forward pass changes no variable.
"""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf


@dataclass(frozen=True)
class Context:
    seed: int
    step: tf.Tensor | int  # Counts micro-batches, so that each gets different random numbers.
    replica_id: tf.Tensor | int = 0
    # Averages a tensor over the replicas that share batch statistics. None if they are not shared.
    group_mean: Callable[[tf.Tensor], tf.Tensor] | None = None
    # Pairs of a moving statistic and its next value.
    updates: list[tuple[tf.Variable, tf.Tensor]] = field(default_factory=list)

    def key(self, purpose: str) -> tf.Tensor:
        """Returns a seed for stateless random ops, which differs by purpose, step and replica."""
        salt = zlib.crc32(f"{self.seed}/{purpose}".encode()) >> 2  # Leaves room in an int32.
        step = tf.cast(self.step, tf.int32)
        replica = tf.cast(self.replica_id, tf.int32)
        return tf.stack([step, salt + replica])


_local = threading.local()  # Mirrored strategies trace each replica in a thread of its own.


def current() -> Context | None:
    """Returns the context of the current training step, or None in evaluation and serving."""
    return getattr(_local, "context", None)


@contextlib.contextmanager
def entered(context: Context) -> Iterator[Context]:
    """Makes `context` the current one for this thread, inside the `with` block."""
    previous = current()
    _local.context = context
    try:
        yield context
    finally:
        _local.context = previous
