"""Searches for a batch size that fits in a core's memory, with few compilations.

All batch sizes here are per core. A micro-batch is the part of a batch that goes through the model
at once: the batch size divided by the number of gradient accumulation steps.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import NamedTuple

from tputrain.checks.compiler.client import Compiled

# The sizes worth trying: those that a TPU does not pad, and a few smaller ones.
BATCH_SIZES = (1, 2, 4, *range(8, 128, 8), *range(128, 8192 + 1, 128))
_TARGET_MEMORY_SHARE = 0.9
_MAX_COMPILATIONS = 2  # For one suggestion of gradient accumulation.


class Accumulation(NamedTuple):
    """A suggested number of gradient accumulation steps."""

    steps: int
    hbm_bytes: int | None  # None if the suggestion is an estimate that was not compiled.


class BatchSearch(NamedTuple):
    compile: Callable[[int, int], Compiled]  # Takes the batch size and the accumulation steps.
    fixed_bytes: int  # The memory that does not depend on the batch size.
    limit_bytes: int

    def suggest_accumulation(
        self, batch_size: int, accum_steps: int, compiled: Compiled
    ) -> Accumulation | None:
        """Finds more accumulation steps for a batch that did not fit, as `compiled` shows.

        Returns None if even a micro-batch of one image is too large.
        """
        compilations = 0
        while True:
            target = max(self._extrapolate(batch_size // accum_steps, compiled), 1)
            candidates = [
                steps
                for steps in range(accum_steps + 1, batch_size + 1)
                if batch_size % steps == 0 and batch_size // steps <= target
            ]
            if not candidates:
                return None
            accum_steps = candidates[0]
            if compilations == _MAX_COMPILATIONS:
                return Accumulation(accum_steps, hbm_bytes=None)
            compiled = self.compile(batch_size, accum_steps)
            compilations += 1
            if compiled.fits:
                return Accumulation(accum_steps, compiled.hbm_bytes)

    def estimate_smaller_batch(self, batch_size: int, compiled: Compiled) -> int | None:
        """Estimates which of `BATCH_SIZES` fits, for a batch that did not. None if none should."""
        limit = min(self._extrapolate(batch_size, compiled), batch_size - 1)
        return max((size for size in BATCH_SIZES if size <= limit), default=None)

    def largest_micro_batch(
        self, micro_batch: int, accum_steps: int, compiled: Compiled
    ) -> int | None:
        """Finds the largest of `BATCH_SIZES` that fits, or None if none does.

        The search starts from `micro_batch`, and `compiled` is the compiler's answer for it.
        """
        # Indexes into BATCH_SIZES: the largest known to fit, and the smallest known not to.
        low = -1
        high = len(BATCH_SIZES)
        if not compiled.fits:
            high = bisect.bisect_left(BATCH_SIZES, micro_batch)
        elif micro_batch in BATCH_SIZES:
            low = BATCH_SIZES.index(micro_batch)
        while high - low > 1:
            if low >= 0 and high < len(BATCH_SIZES):
                index = (low + high) // 2
            else:
                index = bisect.bisect(BATCH_SIZES, self._next_guess(micro_batch, compiled)) - 1
                index = min(max(index, low + 1), high - 1)
            micro_batch = BATCH_SIZES[index]
            compiled = self.compile(micro_batch * accum_steps, accum_steps)
            if compiled.fits:
                low = index
            else:
                high = index
        return BATCH_SIZES[low] if low >= 0 else None

    def _next_guess(self, micro_batch: int, compiled: Compiled) -> float:
        # Near the limit the compiler recomputes activations that it cannot keep, so memory stops
        # growing with the batch. Only doubling or halving is sure to get past that range.
        guess = self._extrapolate(micro_batch, compiled)
        if compiled.fits:
            return max(guess, 2 * micro_batch)
        return min(guess, micro_batch / 2)

    def _extrapolate(self, micro_batch: int, compiled: Compiled) -> float:
        """The micro-batch size that should fit, if memory grows linearly with it."""
        available = _TARGET_MEMORY_SHARE * self.limit_bytes - self.fixed_bytes
        used = max(compiled.hbm_bytes - self.fixed_bytes, 1)
        return micro_batch * available / used
