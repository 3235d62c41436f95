"""The images on which an export is calibrated, fitted and scored."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hparams import Config, errors, overrides
from hparams.errors import UserError
from hparams.keys import Affects
from input_pipeline import sources
from input_pipeline.datasets import Batch
from input_pipeline.source import Shard, Source, Split, count
from input_pipeline.sources import identity
from tpu_utils import progress
from training.evaluation import examples
from training.evaluation.leakage import Leakage
from training.probe import out_of_fold
from training.run import history, inference
from training.run.folder import Run

_CALIBRATION_IMAGES = 128
_CALIBRATION_SHARDS = 16
_CENTROID_IMAGES = 5000
_MIN_IMAGES_PER_CENTROID = 50


class ExportData:
    """The evaluation and training images of the data set that `config` names, opened on first use.

    With a `run`, evaluation images that it had trained on by `step` are flagged as `seen`.
    `model_class_names` is for published weights, whose classes may differ from the data's.
    """

    def __init__(
        self,
        config: Config,
        run: Run | None = None,
        step: int = 0,
        model_class_names: Sequence[str] | None = None,
    ) -> None:
        self._config = config
        self._run = run
        self._step = step
        self._model_class_names = model_class_names
        # Whether it is known which evaluation images were trained on. `eval_source` sets it.
        self.knows_seen = False

    @property
    def has_model_classes(self) -> bool:
        """Whether the data's labels are the model's classes, so that the model can be scored."""
        return self._model_class_names in (None, self.eval_source.class_names)

    @functools.cached_property
    def eval_source(self) -> Source:
        source = _open(self._config)
        if self._run is None:
            return source
        split, self.knows_seen = Leakage(self._run, source).marked_split(self._step)
        return dataclasses.replace(source, eval=split)

    @property
    def eval_split(self) -> Split:
        assert self.eval_source.eval is not None
        return self.eval_source.eval

    @property
    def num_unseen(self) -> int:
        """The number of evaluation images that the model was not trained on."""
        return self.eval_split.num_examples - sum(self.eval_split.seen or b"")

    @property
    def train_split_is_eval_split(self) -> bool:
        return self._is_eval_split(self._train_source)

    @functools.cached_property
    def has_validation_split(self) -> bool:
        split = sources.open_source(self._config, download=False).eval
        return split is not None and split.name != "test"

    @property
    def is_probe(self) -> bool:
        """Whether the model is a probe, from a run that did no fine-tuning after it."""
        return self._config.train.probe == "only" and self._config.is_probe(self._step)

    @functools.cached_property
    def probe_predictions(self) -> out_of_fold.OutOfFold | None:
        """A probe's out-of-fold predictions, if they are like the float model's for this data."""
        if self._run is None or not self.is_probe:
            return None
        saved = self._run.read()
        run_config = saved.config
        for key in ["data.data_dir", "eval.split", *overrides.keys_affecting(Affects.EVALUATION)]:
            if overrides.get(self._config, key) != overrides.get(run_config, key):
                return None
        if run_config.eval.tta:  # The probe averaged features, where an export averages logits.
            return None
        # Initial weights from another run may have been trained on the held-out folds.
        if history.read(self._run.folder).before(0).changes:
            return None
        # The folder's images or labels may have changed since the probe was fitted.
        source = sources.open_source(run_config, eval=False, download=False)
        assert source.train is not None
        if identity.data_set_id(source, source.train) != saved.data_set_id_at(self._step):
            return None
        return out_of_fold.read(self._run.folder)

    def eval_batches(self, progress_label: str) -> Iterator[Batch]:
        """Yields every evaluation image. The feature `seen`, if present, flags those trained on."""
        return self._batches(self.eval_source, progress_label)

    def calibration_images(self) -> np.ndarray:
        """Returns a sample of the training images, for measuring int8's activation ranges."""
        if self.train_split_is_eval_split:
            errors.warn(
                f"The int8 ranges are measured on the {self.eval_split.name} split, and the model "
                "is scored on the same split, so its scores may be too optimistic. Use --split to "
                "score it on another one.",
                code="calibrated_on_scored_split",
            )
        all_shards = self._train_split.shards
        shards = all_shards[:: math.ceil(len(all_shards) / _CALIBRATION_SHARDS)]
        batches = self._subsample(shards, count(shards) // _CALIBRATION_IMAGES, "Calibrating")
        return np.concatenate([features["image"] for features, _ in batches])

    def centroid_batches(self) -> Iterator[Batch]:
        """Yields a sample of the training images that is large enough for the rarest class."""
        split = self._train_split
        class_sizes = [size for size in split.class_counts or () if size > 0]
        if class_sizes:
            smallest_class = min(class_sizes)
        else:
            smallest_class = split.num_examples // self._train_source.num_classes
        stride = min(
            split.num_examples // _CENTROID_IMAGES, smallest_class // _MIN_IMAGES_PER_CENTROID
        )
        return self._subsample(split.shards, stride, "Finding centroids")

    @functools.cached_property
    def _train_source(self) -> Source:
        """The training split, opened as a source's `eval` so that it is read with no augmentation.

        A run falls back on its own data if the given data has no separate training split.
        """
        use_train_split = {"eval.split": self._config.train.split or "train"}
        config = overrides.apply(self._config, use_train_split)
        if self._run is None:
            return _open(config)
        try:
            source = _open(config)
        except UserError:
            source = None
        if source is not None and not self._is_eval_split(source):
            return source
        return _open(overrides.apply(self._run.read().config, use_train_split))

    @property
    def _train_split(self) -> Split:
        assert self._train_source.eval is not None
        return self._train_source.eval

    def _is_eval_split(self, source: Source) -> bool:
        try:
            return source.eval is not None and source.eval.shards == self.eval_split.shards
        except UserError:  # There is no evaluation split, and quantising does not need one.
            return False

    def _subsample(
        self, shards: Sequence[Shard], stride: int, progress_label: str
    ) -> Iterator[Batch]:
        """Yields about one in every `stride` records of these training shards."""
        stride = _prime_stride(stride)
        sampled = [shard.every(stride, index % stride) for index, shard in enumerate(shards)]
        split = Split(self._train_split.name, tuple(shard for shard in sampled if shard.records))
        return self._batches(dataclasses.replace(self._train_source, eval=split), progress_label)

    def _batches(self, source: Source, progress_label: str) -> Iterator[Batch]:
        assert source.eval is not None
        total = source.eval.num_examples
        with progress.bar(progress_label, total, "image", leave=False, delay=5) as bar:
            for features, labels in examples.batches(self._config, source, total):
                yield features, labels
                bar.update(len(labels))


def _prime_stride(limit: int) -> int:
    """Returns the largest odd prime up to `limit`, or else 1.

    Records may cycle through the classes. A stride that shares a factor with the length of that
    cycle would miss some of them.
    """
    for stride in range(limit, 2, -1):
        if all(stride % divisor for divisor in range(2, math.isqrt(stride) + 1)):
            return stride
    return 1


def _open(config: Config) -> Source:
    try:
        return inference.open_for_scoring(config, download=False)
    except UserError as error:
        if type(error) is not UserError:  # Callers catch its subclasses by type.
            raise
        raise UserError(
            f"{error} (--data_dir and --split say where the images are.)", code=error.code
        ) from error
