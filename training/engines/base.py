"""What an engine does: drive the shared steps. All else belongs to the trainer and the monitor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from hparams import Config
from input_pipeline.source import Split
from training.evaluation.metrics import Totals
from training.state import TrainState


class LiveState(NamedTuple):
    """A state in training, with the engine's ways to reach its variables."""

    state: TrainState
    read: Callable[[Any], Any]  # From a nest of variables to the same nest of arrays.
    save: Callable[[str], None]  # Writes a checkpoint with this prefix.


AfterLoop = Callable[[LiveState], bool]  # Returns whether to stop.


class Diverged(Exception):
    """The weights stopped being finite in the loop under way, at a step that is not known."""


class Engine(Protocol):
    def train(self, config: Config, checkpoint: str, until: int, after_loop: AfterLoop) -> None:
        """Trains from a checkpoint towards a step. It may return early, and be called again."""

    def evaluate(
        self, config: Config, split: Split, checkpoint: str, progress: Callable[[int], None]
    ) -> Totals:
        """`progress` hears of each loop's number of steps."""

    def any_worker(self, flag: bool) -> bool:
        """Whether any worker's flag is set. Every worker must call it, so it is a barrier too."""

    def barrier(self) -> None:
        self.any_worker(False)

    def close(self) -> None:
        """Frees the training input, which may hold much of the host's memory."""
        return

    def profile(self, folder: str) -> contextlib.AbstractContextManager:
        """Writes a trace of the block for TensorBoard."""
        return tf.profiler.experimental.Profile(folder)
