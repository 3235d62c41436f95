"""Plans a run's distillation: opens its teacher and its unlabelled images. Nothing is written."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np

from hparams import Config
from hparams.errors import UserError
from hparams.overrides import Overrides
from input_pipeline import sources
from input_pipeline.soft_labels import placeholder
from input_pipeline.source import JoinedSplit, SoftLabels, Source
from input_pipeline.sources import digests, identity
from training.distillation.location import has_teacher
from training.distillation.stored import Stored, TeacherRecord
from training.distillation.teacher import MAX_IMAGES, Teacher, open_teacher
from training.distillation.unlabelled import FindOverlap, Unlabelled, open_unlabelled
from training.run import history
from training.run.folder import Run


@dataclass(frozen=True)
class Distillation:
    teacher: Teacher | None  # None if it is gone, and the run has only what it has stored.
    record: TeacherRecord  # Its scores are None if they are not those of the evaluation split.
    teacher_history: history.History
    unlabelled: Unlabelled | None
    soft_labels_key: str
    soft_labels: SoftLabels | None  # None until they are computed.

    def training_source(self, config: Config, labelled: Source) -> Source:
        """Returns the data with the unlabelled images in its training split, and soft labels.

        Until those are computed, a placeholder stands for them.
        """
        assert labelled.train is not None
        split = labelled.train
        if self.unlabelled:
            split = JoinedSplit.of(labelled.train, self.unlabelled.split)
        soft_labels = self.soft_labels
        if soft_labels is None:
            soft_labels = placeholder(split.num_examples, labelled.num_classes)
        if config.train.class_weights:  # An unlabelled image counts for its likeliest class.
            likeliest = soft_labels.classes[labelled.train.num_examples :, 0]
            counts = np.bincount(likeliest, minlength=labelled.num_classes)
            counts += sources.class_counts(labelled, labelled.train)
            split = dataclasses.replace(split, class_counts=tuple(counts.tolist()))
        return dataclasses.replace(labelled, train=split, soft_labels=soft_labels)

    def check_can_train(self) -> None:
        """Raises if the soft labels must be computed, and the teacher is gone."""
        if self.soft_labels is None and self.teacher is None:
            raise UserError(
                "The run has no soft labels for these training images, and its teacher is no "
                f"longer in {self.record.location}. Give the images that the run had, or the same "
                "--teacher. With another teacher, choose a new --model_dir.",
                code="teacher_gone",
            )


def unlabelled_images(
    config: Config, source: Source, run: Run | None, find_overlap: FindOverlap | None
) -> Unlabelled | None:
    """Returns the run's unlabelled images. Without `find_overlap`, none can be used."""
    if not config.data.unlabelled_dir or find_overlap is None:
        return None
    earlier = Stored(run).read_selection() if run else None
    return open_unlabelled(config, source, find_overlap, earlier)


def make(
    config: Config,
    source: Source,
    unlabelled: Unlabelled | None,
    run: Run | None,
    user: Overrides,
) -> Distillation | None:
    """Returns None for a run without a teacher. `user` has the command's own settings."""
    location = config.train.teacher
    if not location:
        return None
    assert source.train is not None
    _check_count(source.train.num_examples, unlabelled)
    stored = Stored(run) if run else None
    earlier = stored.read_teacher() if stored else None

    teacher = _teacher_unless_gone(location, config, earlier)
    if run and run.has_trained():
        teacher = _same_teacher(run, teacher, earlier, names_teacher="train.teacher" in user)
    if teacher:
        teacher_id = teacher.id
        teacher_history = teacher.trained_on
    else:
        assert stored and earlier
        teacher_id = earlier.id
        teacher_history = history.read(stored.teacher_run.folder)

    scores_key = None
    if source.eval:
        scores_key = _hash(teacher_id, source.class_names, digests.fingerprint(source, source.eval))
    scores = earlier.scores if earlier and earlier.scores_key == scores_key else None
    soft_labels_key = _hash(
        teacher_id,
        source.class_names,
        digests.fingerprint(source, source.train),
        unlabelled.records_id if unlabelled else None,
    )
    return Distillation(
        teacher=teacher,
        record=TeacherRecord(teacher_id, location, scores, scores_key),
        teacher_history=teacher_history,
        unlabelled=unlabelled,
        soft_labels_key=soft_labels_key,
        soft_labels=stored.read_soft_labels(soft_labels_key) if stored else None,
    )


def _check_count(num_labelled: int, unlabelled: Unlabelled | None) -> None:
    num_images = num_labelled
    if unlabelled:
        num_images += unlabelled.num_used
    if num_images > MAX_IMAGES:
        raise UserError(
            f"There are {num_images:,} training images, but a teacher can label at most "
            f"{MAX_IMAGES:,}. Use a subset of the data.",
            code="too_many_images",
        )


def _teacher_unless_gone(
    location: str, config: Config, earlier: TeacherRecord | None
) -> Teacher | None:
    """Returns None if the run has had its teacher from this location, which now has none."""
    if earlier and earlier.location == location and not has_teacher(location):
        return None
    return open_teacher(location, config)


def _same_teacher(
    run: Run, teacher: Teacher | None, earlier: TeacherRecord | None, names_teacher: bool
) -> Teacher | None:
    """Returns the teacher of a run that has begun, or None if another has taken its place."""
    if earlier is None:
        raise UserError(
            f"{run.folder} has lost the record of its teacher, so it cannot be trained further. "
            f"Choose a new --model_dir; --init_from={run.folder} starts from this run's model.",
            code="damaged_run_file",
        )
    if teacher is None or teacher.id == earlier.id:
        return teacher
    if not names_teacher:
        return None
    raise UserError(
        f"{run.folder} has learnt from another model than --teacher now holds. To go on with the "
        "run's stored soft labels, leave out --teacher. To learn from this teacher, give a new "
        "--model_dir.",
        code="other_teacher",
    )


def _hash(*parts: object) -> str:
    return identity.short_hash([repr(parts).encode()])
