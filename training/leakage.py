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
        past = history.read(self._run.folder).before(step)
        seen = past.has_seen(self._images)
        count = int(past.matches(self._images).sum()) if self._images else 0
        if count not in self._warned_of:
            self._warned_of.add(count)
            _log.warning(
                "%s of the %s %s images are among those that the run trains or has trained on, "
                "so their scores flatter it. Evaluate on images that were kept apart.",
                *(
                    "At least " * (seen is None) + f"{count:,}",
                    f"{split.num_examples:,}",
                    split.name,
                ),
            )
        if seen is None or not count:
            return split, seen is not None
        return dataclasses.replace(split, seen=seen.tobytes()), True
