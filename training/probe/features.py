"""Extracts a split's features with a frozen model, on any engine. Cached ones are not computed."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hparams import Config
from hparams.errors import UserError
from input_pipeline.partial_split import PartialSplit
from input_pipeline.source import Source, Split
from tpu_utils.runtime import Device
from training.engines.base import Engine
from training.evaluation import evaluator, examples, intervals, metrics
from training.probe import cache, cache_keys

MAX_EXAMPLES = 2**24  # Indexes are returned as float32, which is exact only up to here.

_log = logging.getLogger(__name__)
Rows = dict[str, np.ndarray]  # Arrays with a row for each example, as `metrics.feature_rows` gives.
_DTYPES: dict[str, type] = {
    "values": np.float32,
    "patches": np.float16,
    "labels": np.int64,
    "weight": np.float32,
    "group": np.int64,
}


@dataclass(frozen=True)
class Features:
    """Each array has a row for each example, in the order of the split's shards and records."""

    values: np.ndarray  # The input of the classifier.
    patches: np.ndarray | None  # The input of an attention head, with `Config.probe_reads_patches`.
    labels: np.ndarray  # Class ids, padded with -1.
    weights: np.ndarray  # The examples' weights as in training, including `train.class_weights`.
    groups: np.ndarray  # Group ids. An example without a group gets a unique id.

    def multi_hot(self, num_classes: int) -> np.ndarray:
        """Returns the labels as a boolean [examples, classes] array."""
        # The padding, -1, indexes the extra last column.
        targets = np.zeros((len(self.labels), num_classes + 1), bool)
        np.put_along_axis(targets, self.labels, True, axis=1)
        return targets[:, :-1]


class Hooks(NamedTuple):
    """Callbacks through which a caller follows the work, and stops it when it is asked to."""

    before_pass: Callable[[], None] = lambda: None  # Before the model runs over the data.
    after_loop: Callable[[int], None] = lambda steps: None  # Gets the loop's number of steps.
    on_host: Callable[[], None] = lambda: None  # Often, while only the chief's CPU works.
    # Gets some examples' indexes and `Features.values`, as soon as they are known.
    on_values: Callable[[np.ndarray, np.ndarray], None] = lambda indexes, values: None


NO_HOOKS = Hooks()


def extract(
    engine: Engine,
    device: Device,
    config: Config,
    source: Source,
    split: Split,
    prefix: str,
    hooks: Hooks = NO_HOOKS,
) -> Features:
    """Runs a checkpoint over `split`, preprocessed as for evaluation. Every worker must call it."""
    if split.num_examples > MAX_EXAMPLES:
        raise UserError(
            f"The split {split.name} has {split.num_examples:,} images, but features can be "
            f"extracted from at most {MAX_EXAMPLES:,}. Use a subset of the data.",
            code="too_many_images",
        )
    split = dataclasses.replace(split, returns_embeddings=True)
    table = _Table(split.num_examples, hooks)

    cached = None
    # Looking an image up takes decoding it, which is all that a TPU waits for anyway.
    if config.runtime.feature_cache_mb and device.kind != "tpu" and device.hosts == 1:
        cached = _CachedSplit(config, cache_keys.of_setup(config, device, prefix))
        is_missing = cached.read(dataclasses.replace(source, eval=split), table, hooks.on_host)
        split = PartialSplit(
            split.name,
            split.shards,
            split.class_counts,
            returns_embeddings=True,
            selected=is_missing.tobytes(),
        )

    def after_loop(steps: int, totals: metrics.Totals) -> None:
        if totals:
            indexes, rows = _without_padding(metrics.feature_rows(totals))
            _check_finite(rows, split)
            table.store(indexes, rows)
            if cached:
                cached.write(indexes, table)
        hooks.after_loop(steps)

    if split.num_examples:
        hooks.before_pass()
        evaluator.run_split(engine, device, config, split, prefix, "Features", after_loop)
    return table.features()


class _Table:
    """Collects the examples' rows, in whatever order they come."""

    def __init__(self, num_examples: int, hooks: Hooks) -> None:
        self._hooks = hooks
        self.num_examples = num_examples
        self.columns: Rows = {}

    def store(self, indexes: np.ndarray, rows: Rows) -> None:
        for name, values in rows.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self.num_examples, *values.shape[1:]), _DTYPES[name])
            self.columns[name][indexes] = values
        if "values" in rows:
            self._hooks.on_values(indexes, rows["values"])

    def features(self) -> Features:
        return Features(
            values=self.columns["values"],
            patches=self.columns.get("patches"),
            labels=self.columns["labels"],
            weights=self.columns["weight"],
            groups=intervals.groups_from_hashes(self.columns["group"]),
        )


class _CachedSplit:
    """Moves a split's features between a table and the cache."""

    def __init__(self, config: Config, setup_key: bytes) -> None:
        self._config = config
        self._setup_key = setup_key
        self._cache = cache.FeatureCache(config.runtime.feature_cache_mb * 2**20)
        self._names = ["values", "patches"] if config.probe_reads_patches else ["values"]
        self._missing: dict[int, str] = {}  # The key of each example that the cache lacks.
        self._has_made_room = False

    def read(
        self, source: Source, table: _Table, between_batches: Callable[[], None]
    ) -> np.ndarray:
        """Fills in every label, and the cached features. Returns which examples lack features."""
        for batch, labels in examples.batches(self._config, source, table.num_examples):
            indexes = batch["index"]
            rows = {"labels": labels, "weight": batch["weight"], "group": batch["group"]}
            table.store(indexes, rows)
            for index, image in zip(indexes, batch["image"], strict=True):
                self._read_example(index, cache_keys.of_image(self._setup_key, image), table)
            between_batches()

        num_cached = table.num_examples - len(self._missing)
        if num_cached:
            _log.info(
                "The features of %s of the %s images are in the cache.",
                f"{num_cached:,}",
                f"{table.num_examples:,}",
            )
        if not self._missing:
            self._cache.make_room(0)  # The budget may have been lowered.
        return np.isin(np.arange(table.num_examples), list(self._missing))

    def _read_example(self, index: int, key: str, table: _Table) -> None:
        rows = {}
        for name in self._names:
            array = self._cache.get(f"{key}-{name}")
            if array is None:
                self._missing[index] = key
                return
            rows[name] = array[None]
        table.store(np.array([index]), rows)

    def write(self, indexes: np.ndarray, table: _Table) -> None:
        """Caches the features of these examples, which have just been stored in the table."""
        if not self._has_made_room:  # Only now is their size known.
            sizes = [cache.file_size(table.columns[name][0]) for name in self._names]
            self._cache.make_room(len(self._missing) * sum(sizes))
            self._has_made_room = True
        for index in indexes:
            for name in self._names:
                self._cache.put(f"{self._missing[index]}-{name}", table.columns[name][index])


def _without_padding(rows: metrics.Totals) -> tuple[np.ndarray, Rows]:
    """Returns the examples' indexes in the split, and their rows. Padding has a negative index."""
    is_example = rows["index"] >= 0
    indexes = rows["index"][is_example].astype(np.int64)
    return indexes, {name: rows[name][is_example] for name in rows if name != "index"}


def _check_finite(rows: Rows, split: Split) -> None:
    for name in rows.keys() & {"values", "patches"}:
        if not (np.abs(rows[name]) <= np.finfo(_DTYPES[name]).max).all():
            raise UserError(
                f"The model's features for the split {split.name} contain NaN or infinity. Check "
                "its weights, and that no model.* override differs from what they were trained "
                "with.",
                code="features_not_finite",
            )
