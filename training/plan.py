"""A run as it is settled before anything is written."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

from hparams import Config, overrides
from input_pipeline.source import Source
from input_pipeline.sources import identity
from models.weights.pretrained import Pretrained
from training import stages


class Work(enum.Enum):
    """What a command does in its --model_dir."""

    TRAIN = enum.auto()  # From the start, or from the last checkpoint.
    REPLACE_PROBE = enum.auto()
    NOTHING = enum.auto()  # The run is what the command would give. It is only scored.


def weights_id(weights: Pretrained) -> str:
    """Equal for the same weights and preprocessing, wherever they were read from."""
    # Defaults are left out, so that a new key does not change the ids that runs have stored.
    settings = {
        name: value
        for name, value in overrides.typed(weights.overrides).items()
        if value != overrides.get(Config(), name) and name != "model.model_name"
    }
    names = sorted(weights.weights)
    arrays = (weights.weights[name].tobytes() for name in names)
    return identity.short_hash(
        [repr((names, weights.class_names, sorted(settings.items()))).encode(), *arrays]
    )


@dataclass(frozen=True)
class Plan:
    config: Config
    source: Source
    recipe: str
    weights: Pretrained | None = None
    work: Work = Work.TRAIN

    @functools.cached_property
    def data_set_id(self) -> str:
        assert self.source.train is not None
        return identity.data_set_id(self.source, self.source.train)

    @functools.cached_property
    def weights_id(self) -> str | None:
        return weights_id(self.weights) if self.weights else None

    @property
    def num_images(self) -> int:
        assert self.source.train is not None
        return self.source.train.num_examples

    @property
    def num_eval_images(self) -> int:
        return self.source.eval.num_examples if self.source.eval else 0

    @property
    def last_step(self) -> int:
        return self.config.last_step(self.num_images)

    @property
    def evaluates(self) -> bool:
        return self.source.eval is not None and self.config.eval.every_steps != 0

    @property
    def image_sizes(self) -> set[int]:
        """All at which the run builds its model."""
        sizes = {stage.config.train_size for stage in stages.stages(self.config, self.num_images)}
        return sizes | {self.config.eval.isize} if self.evaluates else sizes
