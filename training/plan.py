"""The plan of a run: its config, its data and its initial weights. `planning` makes one."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import NamedTuple

from hparams import Config
from hparams.facts import MirrorLoss
from hparams.image_shape import ImageShape
from input_pipeline.source import Source
from input_pipeline.sources import digests, identity
from models.weights.pretrained import Pretrained
from training import initial, stages
from training.distillation.planning import Distillation
from training.distillation.unlabelled import Unlabelled


class Work(enum.Enum):
    """What `train` has to do in its --model_dir."""

    TRAIN = enum.auto()  # From the start, or from the last checkpoint.
    REPLACE_PROBE = enum.auto()  # The folder holds a probe that is out of date.
    NOTHING = enum.auto()  # The run is up to date, so it is only evaluated.


class DataSize(NamedTuple):
    """The numbers of labelled images in a data set."""

    train: int
    eval: int

    @classmethod
    def of(cls, source: Source) -> DataSize:
        assert source.train is not None
        return cls(source.train.num_examples, source.eval.num_examples if source.eval else 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config
    source: Source
    recipe: str  # The value of --dataset_cfg.
    weights: Pretrained | None = None  # Those of --init_from.
    work: Work = Work.TRAIN
    mirror_loss: MirrorLoss | None = None  # Why the recipe of a new run turned mirroring off.
    distillation: Distillation | None = None  # Set if the run has a teacher.
    # Set if `source` is only a sample of the data. Such a plan can be checked, but not trained.
    full_size: DataSize | None = None

    @property
    def unlabelled(self) -> Unlabelled | None:
        return self.distillation.unlabelled if self.distillation else None

    @functools.cached_property
    def training_source(self) -> Source:
        """What the training steps read: `source`, with any unlabelled images and soft labels."""
        if self.distillation is None:
            return self.source
        return self.distillation.training_source(self.config, self.source)

    @functools.cached_property
    def training_digests(self) -> digests.Digests | None:
        """Those of all the images that are trained on. None if they are not known."""
        assert self.source.train is not None
        labelled = digests.of_split(self.source, self.source.train)
        if self.unlabelled is None:
            return labelled
        if not self.num_labelled:
            return self.unlabelled.digests
        return digests.joined(labelled, self.unlabelled.digests)

    @functools.cached_property
    def data_set_id(self) -> str:
        """A hash of the training images and their labels."""
        assert self.source.train is not None
        labelled_id = identity.data_set_id(self.source, self.source.train)
        if self.unlabelled is None:
            return labelled_id
        return identity.short_hash([labelled_id.encode(), self.unlabelled.images_id.encode()])

    @property
    def shards_id(self) -> str | None:
        return self.source.manifest.shards_id if self.source.manifest else None

    @functools.cached_property
    def weights_id(self) -> str | None:
        return initial.hash_weights(self.weights) if self.weights else None

    @property
    def _size(self) -> DataSize:
        return self.full_size or DataSize.of(self.source)

    @property
    def num_labelled(self) -> int:
        return self._size.train

    @property
    def num_images(self) -> int:
        """The number of training images, unlabelled ones included."""
        return self.num_labelled + (self.unlabelled.num_used if self.unlabelled else 0)

    @property
    def num_eval_images(self) -> int:
        return self._size.eval

    @property
    def last_step(self) -> int:
        return self.config.last_step(self.num_images)

    @property
    def evaluates(self) -> bool:
        return self.source.eval is not None and self.config.eval.every_steps != 0

    @property
    def image_shapes(self) -> set[ImageShape]:
        """Every image shape at which the run builds its model."""
        shapes = {stage.config.train_shape for stage in stages.stages(self.config, self.num_images)}
        if self.evaluates:
            shapes.add(self.config.eval_shape)
        return shapes
