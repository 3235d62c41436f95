"""The images on which an export is calibrated, fitted and scored."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from hparams import Config, errors, overrides
from hparams.errors import UserError
from input_pipeline.datasets import Batch
from input_pipeline.source import Shard, Source, Split, count
from tpu_utils import progress
from training.evaluation import examples
from training.evaluation.leakage import Leakage
from training.run import inference
from training.run.folder import Run

_CALIBRATION_IMAGES, _CALIBRATION_SHARDS = 128, 16
_CENTROID_IMAGES, _IMAGES_TO_A_CENTROID = 5000, 50


class Samples:
    """`config` names the data. With a `run`, images that its checkpoint of `step` was trained on
    are marked in the evaluation split, and its own data stands in for training images that are
    missing, or that are the evaluation split.
    `class_names` are the model's, where `config` does not hold the data to them."""

    knows_seen = False

    def __init__(
        self,
        config: Config,
        run: Run | None = None,
        step: int = 0,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self._config, self._run, self._step, self._names = config, run, step, class_names

    @property
    def is_labelled(self) -> bool:
        return self._names in (None, self.evaluation.class_names)

    @functools.cached_property
    def evaluation(self) -> Source:
        source = _opened(self._config)
        if not self._run:
            return source
        split, self.knows_seen = Leakage(self._run, source).marked_split(self._step)
        return dataclasses.replace(source, eval=split)

    @property
    def split(self) -> Split:
        assert self.evaluation.eval is not None
        return self.evaluation.eval

    @property
    def num_unseen(self) -> int:
        return self.split.num_examples - sum(self.split.seen or b"")

    @property
    def is_one_split(self) -> bool:
        """Whether the only training images are those that are scored."""
        return self._is_scored(self._training)

    def to_score(self, title: str) -> Iterator[Batch]:
        """The whole evaluation split. `seen` marks the images that were trained on, if any."""
        return self._batches(self.evaluation, title)

    def for_calibration(self) -> np.ndarray:
        """Training images, as evaluation sees them, from all over the split."""
        if self.is_one_split:
            errors.warn(
                f"int8 is calibrated on the {self.split.name} split, which also scores it, so its "
                "figures are fitted ones. Give another --split.",
                code="calibrated_on_scored_split",
            )
        shards = self._training_split.shards
        shards = shards[:: math.ceil(len(shards) / _CALIBRATION_SHARDS)]
        batches = self._thinned(shards, count(shards) // _CALIBRATION_IMAGES, "Calibrating")
        return np.concatenate([features["image"] for features, _ in batches])

    def for_centroids(self) -> Iterator[Batch]:
        split = self._training_split
        rarest = min(filter(None, split.class_counts or ()), default=0)
        if not rarest:
            rarest = split.num_examples // self._training.num_classes
        stride = min(split.num_examples // _CENTROID_IMAGES, rarest // _IMAGES_TO_A_CENTROID)
        return self._thinned(split.shards, stride, "Finding centroids")

    @functools.cached_property
    def _training(self) -> Source:
        split = {"eval.split": self._config.train.split or "train"}
        if self._run:
            with contextlib.suppress(UserError):
                if not self._is_scored(given := _opened(overrides.apply(self._config, split))):
                    return given
            return _opened(overrides.apply(self._run.read().config, split))
        return _opened(overrides.apply(self._config, split))

    def _is_scored(self, source: Source) -> bool:
        try:
            return source.eval is not None and source.eval.shards == self.split.shards
        except UserError:  # Quantising needs no evaluation split.
            return False

    @property
    def _training_split(self) -> Split:
        assert self._training.eval is not None
        return self._training.eval

    def _thinned(self, shards: Sequence[Shard], stride: int, title: str) -> Iterator[Batch]:
        """About one record in `stride`. Classes that take turns cannot fall in with a prime."""
        while stride > 2 and any(stride % n == 0 for n in range(2, math.isqrt(stride) + 1)):
            stride -= 1
        stride = stride if stride > 2 else 1
        kept = (shard.every(stride, index % stride) for index, shard in enumerate(shards))
        split = Split(self._training_split.name, tuple(each for each in kept if each.records))
        return self._batches(dataclasses.replace(self._training, eval=split), title)

    def _batches(self, source: Source, title: str) -> Iterator[Batch]:
        assert source.eval is not None
        total = source.eval.num_examples
        with progress.bar(title, total, "image", leave=False, delay=5) as bar:
            for batch in examples.batches(self._config, source, total):
                yield batch
                bar.update(len(batch[1]))


def _opened(config: Config) -> Source:
    try:
        return inference.open_for_scoring(config, download=False)
    except UserError as error:
        if type(error) is not UserError:
            raise
        raise UserError(
            f"{error} (--data_dir and --split say where the images are.)", code=error.code
        ) from error
