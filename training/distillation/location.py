"""Finds what --teacher and --unlabelled_dir name, without TensorFlow, so mistakes show at once."""

from __future__ import annotations

from hparams import catalog
from hparams.errors import UserError
from tpu_utils import access, hub, storage
from training.run.folder import Run, run_at


def find_teacher(location: str) -> tuple[Run, str | None] | None:
    """Returns the teacher's run, and the argument for its `checkpoint` method.

    Returns None for published weights.
    """
    run_and_checkpoint = run_at(location)
    if run_and_checkpoint is None:
        if _is_published(location):
            return None
        raise UserError(
            f"--teacher={location} holds no model. Give the --model_dir of a model that `tputrain "
            f"train` has trained on these classes, or {catalog.SIGLIP}, which needs only their "
            "names.",
            code="no_teacher",
        )
    run, which = run_and_checkpoint
    run.unread_checkpoint(which)  # Refuses a run that has not trained.
    return run, which


def has_teacher(location: str) -> bool:
    """Whether there is still a trained model."""
    run_and_checkpoint = run_at(location)
    if run_and_checkpoint is None:
        return _is_published(location)
    return run_and_checkpoint[0].has_trained()


def _is_published(location: str) -> bool:
    return hub.is_hub(location) or storage.exists(storage.join(location, hub.WEIGHTS))


def check_unlabelled_folder(folder: str) -> None:
    access.check(folder, write=False)
    if not storage.is_folder(folder):
        raise UserError(
            f"There is no folder {folder}. Check --unlabelled_dir. `tputrain convert "
            "--labels=none` makes one from an archive.",
            code="no_unlabelled_images",
        )
