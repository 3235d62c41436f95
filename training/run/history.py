"""Records which images a run has trained on, so that evaluation can detect leakage.

The record covers every resume, and the run that this one was fine-tuned from. An image is
identified by a digest of 8 bytes.
"""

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
from training.run import upgrade

FILE_NAME = "trained_on.npz"

_EMPTY_DIGESTS = np.zeros(0, DTYPE)
_BEFORE_THE_RUN = -1  # The step that is recorded for what the initial weights were trained on.


class _Change(NamedTuple):
    """A change of the training images. Only the difference is stored, to save space."""

    step: int  # The checkpoints after this step have trained on the new images.
    kind: str | None  # What the digests were computed from. None if the images are unknown.
    added: np.ndarray = _EMPTY_DIGESTS
    removed: np.ndarray = _EMPTY_DIGESTS


@dataclass(frozen=True)
class History:
    changes: tuple[_Change, ...] = ()

    def before(self, step: int) -> History:
        """Returns the part of the history that produced the checkpoint of `step`."""
        return History(tuple(change for change in self.changes if change.step < step))

    def inherited(self) -> History:
        """Returns the history that a new run has if it starts from this run's weights."""
        return History(tuple(change._replace(step=_BEFORE_THE_RUN) for change in self.changes))

    def with_training_on(self, step: int, images: Digests | None) -> History:
        """Returns this history, extended by training on `images` from `step` onwards.

        Warns if a resumed run's images have changed.
        """
        if images:
            current = self._latest_training_digests()
            added = np.setdiff1d(images.values, current)
            removed = np.setdiff1d(current, images.values)
            change = _Change(step, images.kind, added, removed)
        else:
            change = _Change(step, None)

        is_comparable = bool(self.changes) and self.changes[-1].kind == change.kind
        if is_comparable and len(change.added) == 0 and len(change.removed) == 0:
            return self
        if is_comparable and step > 0:
            errors.warn(
                f"The training images have changed since step {step}: {len(change.added):,} are "
                f"new, and {len(change.removed):,} are gone. Training continues on the "
                "current images.",
                code="training_images_changed",
            )
        return History((*self.changes, change))

    def differs_from(self, images: Digests | None) -> bool:
        """Whether `images` differ from the most recent training images. False if unknown."""
        if not images or not self.changes or self.changes[-1].kind != images.kind:
            return False
        return not np.array_equal(np.unique(images.values), self._latest_training_digests())

    def matches(self, images: Digests) -> np.ndarray:
        """Returns, for each image, whether its digest has ever been in the training data."""
        additions = [change.added for change in self.changes]
        return np.isin(images.values, np.concatenate([_EMPTY_DIGESTS, *additions]))

    def has_seen(self, images: Digests | None) -> np.ndarray | None:
        """Like `matches`, but returns None if that could miss some images.

        It could if digests are unknown, or of different kinds: one image then has two digests.
        """
        if images is None or any(change.kind != images.kind for change in self.changes):
            return None
        return self.matches(images)

    def _latest_training_digests(self) -> np.ndarray:
        """Replays the changes, to get the digests of the most recent training images."""
        images = _EMPTY_DIGESTS
        for change in self.changes:
            images = np.union1d(np.setdiff1d(images, change.removed), change.added)
        return images


def read(folder: str) -> History:
    """Reads a run's history. If the file is missing or damaged, the images count as unknown."""
    stored = _read_changes(storage.join(folder, FILE_NAME))
    return History(tuple(_Change(**change) for change in upgrade.history(stored)))


def _read_changes(path: str) -> list[dict[str, Any]] | None:
    if not storage.exists(path):
        return None
    content = io.BytesIO(storage.read_bytes(path))
    changes = []
    try:
        with np.load(content) as arrays:
            for index, (step, kind) in enumerate(json.loads(arrays["changes"].item())):
                added = arrays[f"added_{index}"]
                removed = arrays[f"removed_{index}"]
                changes.append({"step": step, "kind": kind, "added": added, "removed": removed})
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        errors.warn(
            f"{path} is damaged, so it is ignored. Evaluation cannot tell whether this run "
            "was trained on the images that it scores. The checkpoints are not affected.",
            code="damaged_run_file",
        )
        return None
    return changes


def write(folder: str, history: History) -> None:
    steps_and_kinds = [(change.step, change.kind) for change in history.changes]
    arrays: dict[str, Any] = {"changes": json.dumps(steps_and_kinds)}
    for index, change in enumerate(history.changes):
        arrays[f"added_{index}"] = change.added
        arrays[f"removed_{index}"] = change.removed
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_bytes(storage.join(folder, FILE_NAME), content.getvalue())
