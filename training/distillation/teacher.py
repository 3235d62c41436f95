"""The teacher of a distilled run: one of our runs, or published weights."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from hparams import Config, catalog, overrides
from hparams.errors import UserError, abbreviate
from hparams.overrides import Overrides
from input_pipeline.soft_labels import classes_per_image
from input_pipeline.source import SoftLabels, Source, Split
from tpu_utils import checkpoints, storage
from tpu_utils.runtime import Device
from training import config_checks, engines, initial, losses, published
from training.device_settings import on_device
from training.distillation.location import find_teacher
from training.evaluation import evaluator, metrics
from training.evaluation.leakage import Leakage
from training.run.folder import Run, RunRecord
from training.run.history import History

AfterLoop = Callable[[int], None]  # Gets the number of steps in each loop of a pass.

MAX_IMAGES = 2**24  # An image's position comes back as a float32, which is exact only up to here.
# These are for the device and not for the model, so the teacher runs with the student's.
_DEVICE_KEYS = (
    "eval.batch_size",
    "runtime.iterations_per_loop",
    "runtime.transpose_input",
    "runtime.mixed_precision",
    "runtime.full_float32",
)
_PIXEL_KEYS = ("data.pixel_range", "data.bands")


def open_teacher(location: str, student: Config) -> Teacher:
    """Opens the model that --teacher names, and refuses one that does not fit the student."""
    run_and_checkpoint = find_teacher(location)
    if run_and_checkpoint is None:
        return _PublishedTeacher(location, student)
    run, which = run_and_checkpoint
    return _RunTeacher(location, student, run, which)


class Teacher(abc.ABC):
    """A trained classifier, which sees images through its own preprocessing.

    Its methods take the student's data, and answer in the student's class ids.
    """

    id: str  # A hash of its weights, which stays if it is moved.
    _prefix: str  # Its checkpoint, once `prepare` has been called.

    def __init__(self, location: str, config: Config, student: Config) -> None:
        self._location = location
        self.config = overrides.apply(config, _values(student, _DEVICE_KEYS))
        self.trained_on: History = initial.inherited_history(location)
        self._class_ids = _match_classes(location, _class_names(student), _class_names(self.config))
        _check_same_task(location, student, self.config)

    @abc.abstractmethod
    def prepare(self, device: Device, scratch: str) -> None:
        """Makes sure of a checkpoint that every host can read. `scratch` is a shared folder for it.

        Every worker must call it, and then wait for the chief, before the teacher is run.
        """

    @abc.abstractmethod
    def scores(self, source: Source, device: Device, after_loop: AfterLoop) -> metrics.Scores:
        """Scores the teacher on `source.eval`. Every worker must call it."""

    @abc.abstractmethod
    def describe_in(self, copy: Run) -> None:
        """Writes the teacher's config and model file, but not its weights, as another run's."""

    def soft_labels(self, source: Source, device: Device, after_loop: AfterLoop) -> SoftLabels:
        """Runs the teacher on `source.train`. Every worker must call it."""
        assert source.train is not None
        split = dataclasses.replace(source.train, returns_logits=True)
        totals = self._run_on(split, source, device, "Soft labels", after_loop)
        rows = metrics.logit_rows(totals)

        # Hosts return the rows in their own order. Padding has a negative index, so it sorts first.
        order = np.argsort(rows["position"])[-split.num_examples :]
        num_kept = classes_per_image(split.num_examples, source.num_classes)
        logits = rows["logits"][order, :num_kept].astype(np.float16)
        if not np.isfinite(logits).all():
            raise UserError(
                f"The teacher in {self._location} gives NaN or infinity for some of the images. "
                "Choose another --teacher.",
                code="teacher_not_finite",
            )
        student_ids = np.argsort(self._class_ids).astype(np.int32)
        classes = student_ids[rows["classes"][order, :num_kept].astype(np.int32)]
        return SoftLabels(classes, logits, is_sigmoid=losses.uses_sigmoid(self.config))

    def _scores_on(
        self, split: Split, knows_seen: bool, source: Source, device: Device, after_loop: AfterLoop
    ) -> metrics.Scores:
        totals = self._run_on(split, source, device, "Scoring the teacher", after_loop)
        scores = metrics.scores(totals, _class_names(self.config), knows_seen)
        scores["per_class"] = [scores["per_class"][class_id] for class_id in self._class_ids]
        return {
            "step": checkpoints.step_of(self._prefix),
            "split": split.name,
            **metrics.evaluation_settings(self.config),
            **scores,
        }

    def _run_on(
        self, split: Split, source: Source, device: Device, description: str, after_loop: AfterLoop
    ) -> metrics.Totals:
        with_own_ids = dataclasses.replace(source.format, class_ids=self._class_ids)
        engine = engines.for_device(device, dataclasses.replace(source, format=with_own_ids))
        config = on_device(self.config, device)
        return evaluator.evaluate_split(
            engine, device, config, split, self._prefix, description, after_loop
        )


class _RunTeacher(Teacher):
    def __init__(self, location: str, student: Config, run: Run, which: str | None) -> None:
        self._run = run
        self._prefix = run.checkpoint(which)
        self.id = initial.hash_weights(initial.load(location))
        super().__init__(location, run.read().config, student)

    def prepare(self, device: Device, scratch: str) -> None:
        device.check_reachable(teacher=self._run.folder)

    def scores(self, source: Source, device: Device, after_loop: AfterLoop) -> metrics.Scores:
        step = checkpoints.step_of(self._prefix)
        leakage = Leakage(self._run, source)
        with config_checks.without_warnings():  # The student's own evaluation warns of a leak.
            split, knows_seen = leakage.marked_split(step)
        scores = self._scores_on(split, knows_seen, source, device, after_loop)
        if self.config.is_probe(step):
            scores["probe"] = True
        return {**scores, **leakage.selection(step)}

    def describe_in(self, copy: Run) -> None:
        record = self._run.read()
        copy.write(dataclasses.replace(record, config=copy.keep_model_code(record.config)))


class _PublishedTeacher(Teacher):
    """A published classifier, or a model with a text tower, which takes the student's classes."""

    def __init__(self, location: str, student: Config) -> None:
        self._weights = initial.load(location)
        self.id = initial.hash_weights(self._weights)
        names = self._weights.class_names
        if self._weights.text_tower:
            names = tuple(_class_names(student))
            _check_single_label(location, student)
            published.check_zero_shot_names(self._weights.text_tower, names)
        if not names or self._weights.normalization_is_guessed:
            raise UserError(
                f"--teacher={location} does not say which classes it knows, or how it takes its "
                "images. Fit a probe on it, with `tputrain train --dataset_cfg=probe --init_from`, "
                f"and give that run. Or give {catalog.SIGLIP}, which needs only class names.",
                code="no_teacher",
            )
        settings = {**_values(student, _PIXEL_KEYS), "data.class_names": names}
        config = published.config_for(self._weights, len(names), settings)
        super().__init__(location, config, student)

    def prepare(self, device: Device, scratch: str) -> None:
        self._prefix = checkpoints.prefix(scratch, 0)
        if device.is_chief:
            storage.remove(scratch)
            weights = self._weights.for_classes(_class_names(self.config))
            published.save_checkpoint(on_device(self.config, device), weights, self._prefix)

    def scores(self, source: Source, device: Device, after_loop: AfterLoop) -> metrics.Scores:
        assert source.eval is not None
        knows_seen = False  # There is no record of the images that it was trained on.
        return self._scores_on(source.eval, knows_seen, source, device, after_loop)

    def describe_in(self, copy: Run) -> None:
        copy.write(RunRecord(self.config, recipe="auto", last_step=0))


def _values(config: Config, keys: Sequence[str]) -> Overrides:
    return {name: overrides.get(config, name) for name in keys}


def _class_names(config: Config) -> Sequence[str]:
    return config.data.class_names or [str(index) for index in range(config.model.num_classes)]


def _match_classes(
    location: str, names: Sequence[str], teacher_names: Sequence[str]
) -> tuple[int, ...]:
    """Returns the teacher's id for each of the data's classes. Each side must have all of them."""
    matches = initial.match_class_names(names, teacher_names)
    matched_ids = set(matches.values())
    only_in_data = [name for index, name in enumerate(names) if index not in matches]
    only_in_teacher = [name for index, name in enumerate(teacher_names) if index not in matched_ids]
    differences = []
    if only_in_data:
        differences.append(f"Only the data has {abbreviate(only_in_data)}.")
    if only_in_teacher:
        differences.append(f"Only the teacher has {abbreviate(only_in_teacher)}.")
    if len(matched_ids) < len(matches):
        differences.append("Several of the data's classes match one of the teacher's.")
    if differences:
        raise UserError(
            f"The teacher in {location} has other classes than the data. {' '.join(differences)} "
            "Classes are matched by name. Rename them, or train the teacher on this --data_dir.",
            code="teacher_classes_differ",
        )
    return tuple(matches[index] for index in range(len(names)))


def _check_single_label(location: str, student: Config) -> None:
    """By itself, a name's probability is low even where it fits, so it would teach "absent"."""
    if student.data.multiclass:
        raise UserError(
            f"From names alone, {location} can choose one class for an image, but the data is "
            "multi-label. Fit a probe on it, with `tputrain train --dataset_cfg=probe "
            "--init_from`, and give that run as --teacher.",
            code="teacher_does_not_fit",
        )


def _check_same_task(location: str, student: Config, teacher: Config) -> None:
    """Refuses a teacher whose answers or pixels mean something else than the student's."""
    ranges = {student.data.pixel_range, teacher.data.pixel_range} - {None}
    if bool(student.data.multiclass) != bool(teacher.data.multiclass):
        difference = "Only one of them is multi-label"
    elif student.data.bands != teacher.data.bands:
        difference = "They take other --bands from each image"
    elif len(ranges) > 1:
        difference = "They have another --pixel_range"
    else:
        return
    raise UserError(
        f"The teacher in {location} does not fit the data. {difference}. Train the teacher on this "
        "--data_dir.",
        code="teacher_does_not_fit",
    )
