"""Reads all the splits of a data set as one sequence of records."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hparams import Config, overrides
from hparams.errors import UserError
from input_pipeline import preprocessing, records, resizing
from input_pipeline.source import Source, Split
from input_pipeline.sources import open_source
from input_pipeline.sources.locate import find_catalog
from input_pipeline.sources.opening import overlap
from tputrain.data import inspection

_SIDE = 256  # Larger images are shrunk to this longer side.


class Image(NamedTuple):
    file: str
    group: bytes
    labels: list[int]
    pixels: np.ndarray  # uint8 [height, width, 3]: all of it, shrunk if it is large.


@dataclasses.dataclass(frozen=True)
class Records:
    """An image is identified by its index in this sequence."""

    config: Config
    source: Source
    splits: tuple[Split, ...]  # No record is in two. That of training is first, if there is one.
    has_train: bool

    @classmethod
    def open(cls, config: Config) -> Records:
        config = overrides.apply(config, {"data.splits.train.num_images": None})
        catalog = find_catalog(config.data, download=False)
        chosen, problems = inspection.choose_splits(catalog, config, sample=False)
        for problem in problems:
            if problem.severity == "error":
                raise UserError(f"{problem.message} {problem.fix}", code="no_such_split")
        # Each is opened beside the first, since others' records tell their classes only together.
        first, *others = chosen
        sources = []
        for name in others or (None,):
            of_pair = overrides.apply(config, {"train.split": first, "eval.split": name})
            sources.append(open_source(of_pair, eval=bool(name), download=False))
        splits: list[Split] = []
        for split in [sources[0].train] + [source.eval for source in sources]:
            if split and not any(overlap(split, earlier) for earlier in splits):
                splits.append(split)

        source = max(sources, key=lambda each: each.num_classes)
        with_most_labels = max(sources, key=lambda each: each.format.max_labels)
        source = dataclasses.replace(source, format=with_most_labels.format)
        pixel_range = config.data.pixel_range or source.pixel_range
        config = overrides.apply(config, {"data.pixel_range": pixel_range})
        has_train = bool(catalog.select(config.train.split or "train"))
        return cls(config, source, tuple(splits), has_train)

    @property
    def pooled(self) -> Split:
        return Split("all", tuple(shard for split in self.splits for shard in split.shards))

    @functools.cached_property
    def split_of(self) -> np.ndarray:
        """Each image's index in `splits`."""
        return np.repeat(range(len(self.splits)), [split.num_examples for split in self.splits])

    @property
    def is_multi_label(self) -> bool:
        return self.source.format.max_labels > 1 or bool(self.config.data.multiclass)

    def split_name(self, image: int) -> str:
        return self.splits[self.split_of[image]].name

    def label_text(self, class_ids: list[int]) -> str:
        return "|".join(self.source.class_names[class_id] for class_id in class_ids)

    def images(self, chosen: Sequence[int] | None = None) -> Iterator[Image]:
        """Yields all the images in order, or decodes only the `chosen` ones."""
        addresses = ((shard.path, index) for shard in self.pooled.shards for index in shard.records)
        rows = self._dataset(chosen).as_numpy_iterator()
        wanted = set(chosen or ())
        for image, (path, index) in enumerate(addresses):
            if chosen is not None and image not in wanted:
                continue
            try:
                file, group, labels, pixels = next(rows)
            except tf.errors.InvalidArgumentError as error:
                raise UserError(
                    f"Record {index} of {path} is not a labelled image that can be decoded. Run "
                    "`tputrain inspect` on the data, which gives the cause and finds all such.",
                    code="undecodable_record",
                ) from error
            name = file.decode(errors="backslashreplace")
            yield Image(name, group, labels[labels >= 0].tolist(), pixels)

    @tf.autograph.experimental.do_not_convert
    def _dataset(self, chosen: Sequence[int] | None) -> tf.data.Dataset:
        pooled = self.pooled
        format = self.source.format
        config = overrides.apply(self.config, {"data.whole_image": True, "train.isize": _SIDE})

        def decode(_: tf.Tensor, raw: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            path, index, serialized = raw
            record = records.parse(path, index, serialized, self.source)
            # With `whole_image`, this crops nothing.
            pixels = preprocessing.random_crop(record.image, config, tf.zeros([2], tf.int64))
            name = records.file_name(path, index, serialized, format, pooled)
            return name, records.group(serialized), record.labels, _shrunk(pixels)

        shards = tf.data.Dataset.from_tensor_slices(records.shard_table(pooled.shards))
        dataset = shards.flat_map(lambda row: records.read_shard(row, format)).enumerate()
        if chosen is not None:
            is_chosen = tf.constant(np.isin(np.arange(pooled.num_examples), chosen))
            dataset = dataset.filter(lambda index, _: tf.gather(is_chosen, index))
        return dataset.map(decode, num_parallel_calls=tf.data.AUTOTUNE).prefetch(16)


def _shrunk(pixels: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(pixels)[:2]
    longer = tf.reduce_max(shape)
    return tf.cond(
        longer > _SIDE,
        lambda: resizing.antialiased(pixels, tf.maximum(shape * _SIDE // longer, 1), "bicubic"),
        lambda: pixels,
    )
