"""Finds the evaluation images that a checkpoint was trained on, and warns of them."""

from __future__ import annotations

import dataclasses
import functools
import logging

from input_pipeline.source import Source, Split
from input_pipeline.sources import digests
from training import history
from training.runs import Run

_log = logging.getLogger(__name__)


class Leakage:
    def __init__(self, run: Run, source: Source) -> None:
        self._run, self._source = run, source
        self._warned_of = {0}

    @functools.cached_property
    def _images(self) -> digests.Digests | None:
        assert self._source.eval is not None
        return digests.of_split(self._source, self._source.eval)

    def marked_split(self, step: int) -> tuple[Split, bool]:
        """The evaluation split with its `seen`, and whether that could be known."""
        split = self._source.eval
        assert split is not None
        seen = history.read(self._run.folder).before(step).has_seen(self._images)
        if seen is None or not seen.any():
            return split, seen is not None
        if (count := int(seen.sum())) not in self._warned_of:
            self._warned_of.add(count)
            _log.warning(
                "%s of the %s %s images are among those that the run trains or has trained on, "
                "so their scores flatter it. Go by the score without them, or keep new images in "
                "a split of their own.",
                *(f"{count:,}", f"{len(seen):,}", split.name),
            )
        return dataclasses.replace(split, seen=seen.tobytes()), True
