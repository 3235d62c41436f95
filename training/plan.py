"""A run as it is settled before anything is written."""

from __future__ import annotations

from dataclasses import dataclass

from hparams import Config
from input_pipeline.source import Source
from models.pretrained import Pretrained
from training import stages


@dataclass(frozen=True)
class Plan:
    config: Config
    source: Source
    recipe: str
    weights: Pretrained | None = None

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
