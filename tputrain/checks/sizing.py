"""Looks for what fits in a core's memory, with as few compilations as will do."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import NamedTuple

from tputrain.checks.compiler.client import Compiled

# The per-core batches worth having: those that fill a TPU's tiles, and the few below them.
BATCHES = (1, 2, 4, *range(8, 128, 8), *range(128, 8192 + 1, 128))
_HEADROOM = 0.9  # An extrapolation aims at this share of the memory.
_TRIES = 2


class Accumulation(NamedTuple):
    passes: int
    hbm_bytes: int | None  # None if this is an estimate, not compiled.


class Sizer(NamedTuple):
    compile: Callable[[int, int], Compiled]  # From a core's batch, and the passes that it takes.
    fixed_bytes: int
    limit_bytes: int

    def extrapolated(self, images: int, found: Compiled) -> float:
        """The images to a pass that should fit, if memory beyond the fixed part is linear."""
        room = _HEADROOM * self.limit_bytes - self.fixed_bytes
        return images * room / max(found.hbm_bytes - self.fixed_bytes, 1)

    def accumulation(self, batch: int, passes: int, found: Compiled) -> Accumulation | None:
        """More passes, for a batch that did not fit. None if one image to a pass is too much."""
        for attempt in range(_TRIES + 1):
            images = max(self.extrapolated(batch // passes, found), 1)
            counts = (n for n in range(passes + 1, batch + 1) if batch % n == 0)
            passes = next((count for count in counts if batch // count <= images), 0)
            if not passes:
                return None
            if attempt < _TRIES and (found := self.compile(batch, passes)).fits:
                return Accumulation(passes, found.hbm_bytes)
        return Accumulation(passes, None)

    def largest(self, images: int, passes: int, found: Compiled) -> int | None:
        """The most images to a pass, among `BATCHES`, that fit. `found` is for `images`."""
        low, high = -1, len(BATCHES)  # Indexes: the largest known to fit, the least known not to.
        if not found.fits:
            high = bisect.bisect_left(BATCHES, images)
        elif images in BATCHES:
            low = BATCHES.index(images)
        while high - low > 1:
            if low >= 0 and high < len(BATCHES):
                index = (low + high) // 2
            else:
                # Near the limit the compiler recomputes what it cannot keep, so the figure stops
                # growing with the batch. Only doubling or halving is sure to get past that.
                guess = self.extrapolated(images, found)
                guess = max(guess, 2 * images) if found.fits else min(guess, images / 2)
                index = min(max(bisect.bisect(BATCHES, guess) - 1, low + 1), high - 1)
            images = BATCHES[index]
            found = self.compile(images * passes, passes)
            low, high = (index, high) if found.fits else (low, index)
        return BATCHES[low] if low >= 0 else None
