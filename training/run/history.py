"""Which images a run has trained on, through its resumes and the run that it started from."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hparams import errors
from input_pipeline.sources.digests import DTYPE, Digests
from tpu_utils import storage

FILE_NAME = "trained_on.npz"

_NOTHING = np.zeros(0, DTYPE)
_INHERITED = -1  # The step of what the starting weights were trained on.


class _Change(NamedTuple):
    """How the training images differ from those before. Only differences take up room."""

    step: int  # Later checkpoints have trained on the new set.
    kind: str | None  # Of the digests; None where the images are not known.
    added: np.ndarray = _NOTHING
    removed: np.ndarray = _NOTHING


@dataclass(frozen=True)
class History:
    changes: tuple[_Change, ...] = ()

    def before(self, step: int) -> History:
        """What the checkpoint of this step has been through."""
        return History(tuple(change for change in self.changes if change.step < step))

    def inherited(self) -> History:
        return History(tuple(change._replace(step=_INHERITED) for change in self.changes))

    def then(self, step: int, images: Digests | None) -> History:
        """Training goes on from `step` with these images. Says how they differ from the last."""
        change = _Change(step, None)
        if images:
            latest = self._latest()
            added, removed = (
                np.setdiff1d(*pair) for pair in ((images.values, latest), (latest, images.values))
            )
            change = _Change(step, images.kind, added, removed)
        last = self.changes[-1] if self.changes else None
        if last and last.kind == change.kind:
            if not (len(change.added) or len(change.removed)):
                return self
            if step:
                errors.warn(
                    ("The training images have changed since step %d: %s are new, and %s are gone.")
                    % (*(step, f"{len(change.added):,}", f"{len(change.removed):,}"),),
                    code="training_images_changed",
                )
        return History((*self.changes, change))

    def differs_from(self, images: Digests | None) -> bool:
        """Whether these are known not to be the images of the latest training."""
        if not (images and self.changes and self.changes[-1].kind == images.kind):
            return False
        return not np.array_equal(np.unique(images.values), self._latest())

    def matches(self, images: Digests) -> np.ndarray:
        """Whether each image is known to have been in the training data."""
        return np.isin(images.values, np.concatenate([_NOTHING, *(c.added for c in self.changes)]))

    def has_seen(self, images: Digests | None) -> np.ndarray | None:
        """The matches, or None if there may be more: digests of two kinds need not agree."""
        if images is None or any(change.kind != images.kind for change in self.changes):
            return None
        return self.matches(images)

    def _latest(self) -> np.ndarray:
        images = _NOTHING
        for change in self.changes:
            images = np.union1d(np.setdiff1d(images, change.removed), change.added)
        return images


def read(folder: str) -> History:
    """A run without the record, such as one of format 1, trained on images that are not known."""
    path = storage.join(folder, FILE_NAME)
    if storage.exists(path):
        content = io.BytesIO(storage.read_bytes(path))
        try:
            with np.load(content) as saved:
                return History(
                    tuple(
                        _Change(step, kind, saved[f"added_{index}"], saved[f"removed_{index}"])
                        for index, (step, kind) in enumerate(json.loads(saved["changes"].item()))
                    )
                )
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            errors.warn(("%s is damaged, and is passed over.") % (path,), code="damaged_run_file")
    return History((_Change(_INHERITED, None),))


def write(folder: str, history: History) -> None:
    arrays: dict[str, Any] = {"changes": json.dumps([change[:2] for change in history.changes])}
    for index, change in enumerate(history.changes):
        arrays |= {f"added_{index}": change.added, f"removed_{index}": change.removed}
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_bytes(storage.join(folder, FILE_NAME), content.getvalue())
