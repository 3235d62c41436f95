"""Looks at a sample of the training images, for the recipes that derive their settings."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence

from hparams import Config, auto
from hparams.facts import Facts
from hparams.resolve import Choices
from input_pipeline import sample
from input_pipeline.source import Source
from training import mirroring

_MIN_SHARE_OF_ORIENTATION = 0.9


def add(facts: Facts, choices: Choices, config: Config, source: Source) -> Facts:
    """Adds the images' shape, and whether mirroring changes their class, if the run needs to know.

    `config` is the partial one that opened `source`.
    """
    if choices.recipe not in auto.RECIPES or config.data.ds_name == "null":
        return facts
    examples = sample.read(source)
    facts = _with_shape(facts, examples)
    if "data.flip" in choices.user or config.train.probe == "only" or config.data.is_unlabelled:
        return facts
    pixel_range = config.data.pixel_range or source.pixel_range
    mirror_loss = mirroring.find_loss(sample.cheap_to_decode(examples), pixel_range)
    return dataclasses.replace(facts, mirror_loss=mirror_loss)


def _with_shape(facts: Facts, examples: Sequence[sample.Example]) -> Facts:
    all_sides = [example.sides() for example in examples]
    readable_sides = [sides for sides in all_sides if sides]
    if not readable_sides:
        return facts
    elongation = statistics.median_low(max(sides) / min(sides) for sides in readable_sides)
    landscape_share = statistics.fmean(width > height for height, width in readable_sides)
    portrait_share = statistics.fmean(width < height for height, width in readable_sides)
    orientation = None
    if landscape_share >= _MIN_SHARE_OF_ORIENTATION:
        orientation = "landscape"
    elif portrait_share >= _MIN_SHARE_OF_ORIENTATION:
        orientation = "portrait"
    return dataclasses.replace(facts, elongation=elongation, orientation=orientation)
