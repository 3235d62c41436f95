"""What a distilled run keeps in MODEL_DIR/distillation, so that it can do without its teacher.

    teacher.json     Which teacher it was, and its scores.
    teacher/         The teacher's config, and the images that it was trained on. No weights.
    soft_labels.npz  The teacher's answers for the training images.
    selection.npz    Which of the unlabelled images are trained on.
    scratch/         A published teacher's checkpoint, only while the teacher is running.
    shards/          The unlabelled images, if `train` converted them from a folder.

A result is stored with a `key`, the hash of what it was computed from.
"""

from __future__ import annotations

import dataclasses
import io
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from hparams import errors
from input_pipeline.source import SoftLabels
from tpu_utils import storage
from training.distillation.unlabelled import Selection
from training.run.archive import read_scores_file
from training.run.folder import Run


@dataclass(frozen=True)
class TeacherRecord:
    id: str
    location: str
    scores: dict[str, Any] | None = None
    scores_key: str | None = None


class Stored:
    """Only the holder of the run's lock may call the methods that write."""

    def __init__(self, run: Run) -> None:
        self.folder = storage.join(run.folder, "distillation")
        self.teacher_run = Run(storage.join(self.folder, "teacher"))
        self.shards_folder = storage.join(self.folder, "shards")
        self.scratch_folder = storage.join(self.folder, "scratch")
        self._teacher_path = storage.join(self.folder, "teacher.json")
        self._soft_labels_path = storage.join(self.folder, "soft_labels.npz")
        self._selection_path = storage.join(self.folder, "selection.npz")

    def clear(self) -> None:
        """Removes what a distilled run has stored, and no other file of the folder."""
        if not storage.exists(self._teacher_path):
            return
        storage.remove(self.teacher_run.folder)
        storage.remove(self.shards_folder)
        storage.remove(self.scratch_folder)
        storage.remove(self._soft_labels_path)
        storage.remove(self._selection_path)
        storage.remove(self._teacher_path)

    def read_teacher(self) -> TeacherRecord | None:
        stored = read_scores_file(self._teacher_path, "The run's teacher is then unknown.")
        return TeacherRecord(**stored) if stored else None

    def write_teacher(self, record: TeacherRecord) -> None:
        storage.write_json(self._teacher_path, dataclasses.asdict(record))

    def read_soft_labels(self, key: str) -> SoftLabels | None:
        """Returns None unless those of this key are stored."""
        arrays = _read_arrays(self._soft_labels_path)
        if arrays is None or str(arrays["key"]) != key:
            return None
        return SoftLabels(arrays["classes"], arrays["logits"], bool(arrays["is_sigmoid"]))

    def write_soft_labels(self, soft_labels: SoftLabels, key: str) -> None:
        _write_arrays(self._soft_labels_path, {"key": key, **vars(soft_labels)})

    def read_selection(self) -> Selection | None:
        arrays = _read_arrays(self._selection_path)
        return Selection(arrays["uses"], str(arrays["key"])) if arrays else None

    def write_selection(self, selection: Selection) -> None:
        earlier = self.read_selection()
        if earlier is None or earlier.key != selection.key:
            _write_arrays(self._selection_path, vars(selection))


def _read_arrays(path: str) -> dict[str, np.ndarray] | None:
    if not storage.exists(path):
        return None
    try:
        with np.load(io.BytesIO(storage.read_bytes(path))) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        errors.warn(f"{path} is damaged, so it is computed again.", code="damaged_run_file")
        return None


def _write_arrays(path: str, arrays: dict[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    storage.write_bytes(path, content.getvalue())
