"""One host's `tf.data` pipelines, for every engine.

They never end, and yield batches of the per-core size with static shapes. A batch is (features,
labels). The labels are int32 [batch, max_labels], padded with -1. The features are:

    image    uint8 pixels; transposed and flat with `runtime.transpose_input`
    weight   each example's weight in the loss
    valid    false for the examples that pad an evaluation batch
    starved  in training: 1 if the device had to wait for this batch
    seen     in evaluation, if `Split.seen` is set: whether the model was trained on the example
    index    with `Split.returns_embeddings`: the example's position in the split, or -1 for padding
    position with `Split.returns_logits`: the same as `index`
    group    in evaluation: a hash of the example's group, or -1 for none

The training batches of a distilled run also have the features of `soft_labels`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from hparams import Config
from hparams.errors import UserError
from hparams.image_shape import ImageShape
from input_pipeline import (
    cache,
    order,
    preprocessing,
    records,
    sources,
    stateless_random,
    transpose,
)
from input_pipeline.partial_split import PartialSplit
from input_pipeline.records import RawRecord
from input_pipeline.soft_labels import HostSoftLabels
from input_pipeline.source import Source, Split, count

Features = dict[str, tf.Tensor]
Batch = tuple[Features, tf.Tensor]

_MAX_HOSTS = 1 << 16
_MAX_CPU_CORES = 1 << 10
# As many as float32 can represent exactly. Two groups whose hashes collide count as one.
_NUM_GROUP_HASHES = 1 << 24
_PREFETCH_BYTES = 256 << 20
# If a batch is taken this soon after it is ready, the device was already waiting for it.
_STARVED_SECONDS = 0.002


def input_fn(mode: str, params: Mapping[str, Any]) -> tf.data.Dataset:
    """TPUEstimator's per-host (PER_HOST_V2) `input_fn`.

    `params` holds `config`. It may hold `start_step`, the step at which training resumes, and
    `source`, the data already opened. TPUEstimator adds the per-core `batch_size` and `context`.
    """
    config = params["config"]
    is_training = mode == "train"
    source = params.get("source")
    if source is None:
        source = sources.open_source(config, train=is_training, eval=not is_training)
    host = 0
    num_hosts = 1
    if "context" in params:
        _, host, num_hosts, _ = params["context"].current_input_fn_deployment()
    sharding = {"host": host, "num_hosts": num_hosts, "batch_size": params["batch_size"]}
    if is_training:
        return train_dataset(config, source, start_step=params.get("start_step", 0), **sharding)
    return eval_dataset(config, source, **sharding)


def distributed_dataset(
    strategy: tf.distribute.Strategy, config: Config, source: Source, start_step: int | None = None
) -> tf.distribute.DistributedDataset:
    """Returns the input for tf.distribute: for training from `start_step`, else for evaluation."""
    global_batch_size = config.eval.batch_size if start_step is None else config.train.batch_size

    def host_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        sharding = {
            "host": context.input_pipeline_id,
            "num_hosts": context.num_input_pipelines,
            "batch_size": context.get_per_replica_batch_size(global_batch_size),
        }
        if start_step is None:
            return eval_dataset(config, source, **sharding)
        return train_dataset(config, source, start_step=start_step, **sharding)

    return strategy.distribute_datasets_from_function(host_dataset)


@tf.autograph.experimental.do_not_convert
def train_dataset(
    config: Config,
    source: Source,
    *,
    batch_size: int,
    host: int = 0,
    num_hosts: int = 1,
    start_step: int = 0,
    budget: cache.Budget | None = None,
) -> tf.data.Dataset:
    """Returns the host's shuffled and augmented training batches, from `start_step` on.

    `budget` overrides the cache sizes that would follow from the config.
    """
    split = source.train
    assert split is not None
    shards = split.host_shards(host, num_hosts)
    if not shards:
        raise UserError(
            f"{split.num_examples} training images are too few for {num_hosts} hosts. "
            "Use fewer hosts.",
            code="too_many_hosts",
        )
    start_position = start_step * config.train.batch_size // num_hosts
    host_seed = config.train.seed * _MAX_HOSTS + host
    class_weights = _class_weights(source, split) if config.train.class_weights else None
    image_cache = cache.ImageCache(config, source, budget or cache.budget(config, source, shards))
    soft_labels = None
    if source.soft_labels:
        soft_labels = HostSoftLabels(config, source.soft_labels, split, shards)

    def preprocess(
        position: tf.Tensor, element: tuple[tf.Tensor, RawRecord]
    ) -> tuple[tf.Tensor, ...]:
        record_id, raw = element
        # Negative, so that augmentation never uses a seed that shuffling uses.
        augmentation_seed = tf.constant(-1 - host_seed, tf.int64)
        seed = tf.stack([augmentation_seed, position])
        flip = None
        if config.data.flip and config.data.flip_order == "alternating":
            # Each image gets a random first orientation, and the other one in the next epoch.
            record_seed = tf.stack([augmentation_seed, record_id])
            epoch = tf.cast(position // count(shards), tf.int32)
            flip = (stateless_random.integers(record_seed, "first flip", 2) + epoch) % 2
        image, labels, weight = image_cache.load(record_id, raw, seed)
        return preprocessing.flip_and_augment(image, config, seed, flip), labels, weight, record_id

    def finish_batch(
        images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, record_ids: tf.Tensor
    ) -> tuple[Batch, tf.Tensor]:
        from_teacher: Features = {}
        if soft_labels:
            from_teacher, labels = soft_labels.add_to(record_ids, labels)
        weights = _apply_class_weights(weights, labels, class_weights)
        features = _features(config, images, weights, valid=tf.ones([batch_size], tf.bool))
        with tf.control_dependencies([features["image"]]):
            ready_time = tf.timestamp()
        return (features | from_teacher, labels), ready_time

    dataset = order.shuffled_from(
        start_position, shards, source.format, config, host_seed, split.counted, image_cache
    )
    dataset = dataset.enumerate(start_position)
    dataset = dataset.map(preprocess, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.batch(batch_size, drop_remainder=True)
    # A parallel map keeps as many results ready as it has calls, so it also prefetches.
    num_prefetched = _batches_to_prefetch(batch_size, config.train_shape)
    dataset = dataset.map(finish_batch, num_parallel_calls=num_prefetched)
    return _with_options(dataset.map(_add_starved_flag))


def _add_starved_flag(batch: Batch, ready_time: tf.Tensor) -> Batch:
    """Flags a batch that was taken as soon as it was ready: the device was waiting for it."""
    features, labels = batch
    is_starved = tf.timestamp() - ready_time < _STARVED_SECONDS
    return {**features, "starved": tf.cast([is_starved], tf.float32)}, labels


@tf.autograph.experimental.do_not_convert
def eval_dataset(
    config: Config,
    source: Source,
    *,
    batch_size: int,
    host: int = 0,
    num_hosts: int = 1,
    with_files: bool = False,
) -> tf.data.Dataset:
    """Returns each of the host's examples once, then padding for ever. Take `eval_steps` steps.

    `with_files` adds the feature `file`. It is for use on the host, since a TPU takes no strings.
    """
    split = source.eval
    assert split is not None
    class_weights = None
    if split.returns_embeddings and config.train.class_weights:
        # A probe is fitted to these features, so they are weighted as training examples are.
        class_weights = _class_weights(source, split)

    def preprocess(_: tf.Tensor, raw: RawRecord) -> tuple[Any, ...]:
        path, index, serialized = raw
        record = records.parse(path, index, serialized, source)
        image = preprocessing.for_evaluation(record.image, config)
        weight = _apply_class_weights(record.weight, record.labels, class_weights)
        extras = {"group": _hash_group(records.group(serialized))}
        if split.seen:
            is_seen = np.frombuffer(split.seen, bool)
            extras["seen"] = tf.gather(is_seen, _index_in_split(split, path, index))
        if split.returns_embeddings:
            extras["index"] = tf.cast(_index_in_split(split, path, index), tf.int32)
        if split.returns_logits:
            extras["position"] = tf.cast(_index_in_split(split, path, index), tf.int32)
        if with_files:
            extras["file"] = records.file_name(path, index, serialized, source.format, split)
        return image, record.labels, weight, tf.constant(True), extras

    def finish_batch(
        images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, valid: tf.Tensor, extras: Features
    ) -> Batch:
        return _features(config, images, weights, valid) | extras, labels

    padding = _padding_example(config, source.format.max_labels, split, with_files)
    dataset = tf.data.Dataset.from_tensors(padding).repeat()
    shards = split.host_shards(host, num_hosts)
    if shards:
        examples = order.in_file_order(shards, source.format)
        if isinstance(split, PartialSplit):
            examples = _only_selected(examples, split)
        dataset = examples.map(preprocess, num_parallel_calls=tf.data.AUTOTUNE).concatenate(dataset)
    dataset = dataset.batch(batch_size, drop_remainder=True).map(finish_batch)
    return _with_options(dataset.prefetch(_batches_to_prefetch(batch_size, config.eval_shape)))


def _only_selected(examples: tf.data.Dataset, split: PartialSplit) -> tf.data.Dataset:
    def is_selected(_: tf.Tensor, raw: RawRecord) -> tf.Tensor:
        path, index, _ = raw
        return tf.gather(np.frombuffer(split.selected, bool), _index_in_split(split, path, index))

    return examples.filter(is_selected)


def _padding_example(
    config: Config, max_labels: int, split: Split, with_files: bool
) -> tuple[Any, ...]:
    """Returns an example that is not valid, with the same structure as the real ones."""
    image = tf.zeros(config.eval_shape, tf.uint8)
    labels = tf.fill([max_labels], -1)
    weight = 0.0
    valid = False
    extras: dict[str, Any] = {"group": -1}
    if split.seen:
        extras["seen"] = False
    if split.returns_embeddings:
        extras["index"] = -1
    if split.returns_logits:
        extras["position"] = -1
    if with_files:
        extras["file"] = b""
    return image, labels, weight, valid, extras


def eval_steps(config: Config, split: Split, num_hosts: int) -> int:
    """Returns the number of steps after which every host has yielded all its examples."""
    max_examples = max(count(split.host_shards(host, num_hosts)) for host in range(num_hosts))
    max_examples = min(max_examples, split.num_examples)  # A `PartialSplit` has fewer.
    host_batch_size = config.eval.batch_size // num_hosts
    return math.ceil(max_examples / host_batch_size)


def prepare_images(config: Config, batch: Batch, shape: ImageShape) -> tf.Tensor:
    """Returns a batch's images as uint8 NHWC, undoing the host's transpose. Runs on the device."""
    features, labels = batch
    if not config.runtime.transpose_input:
        return features["image"]
    return transpose.on_device(features["image"], labels.shape[0], shape)


def _features(config: Config, images: tf.Tensor, weights: tf.Tensor, valid: tf.Tensor) -> Features:
    """Returns the features that every batch has, with the images transposed if so configured."""
    if config.runtime.transpose_input:
        images = transpose.on_host(images)
    return {"image": images, "weight": weights, "valid": valid}


def _index_in_split(split: Split, path: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Converts a record's index in its file to its index in the whole split."""
    table = records.shard_table(split.shards)
    is_in_shard = (
        tf.equal(table["path"], path) & (table["start"] <= index) & (index < table["stop"])
    )
    sizes = [len(shard.records) for shard in split.shards]
    records_before = np.cumsum([0, *sizes[:-1]])
    index_by_shard = (index - table["start"]) // table["step"] + records_before
    return tf.gather(index_by_shard, tf.argmax(is_in_shard))


def _hash_group(group: tf.Tensor) -> tf.Tensor:
    """Returns an int32 hash of a group's name, or -1 if the name is empty."""
    hashed = tf.cast(tf.strings.to_hash_bucket_fast(group, _NUM_GROUP_HASHES), tf.int32)
    return tf.where(tf.equal(group, b""), -1, hashed)


def _apply_class_weights(
    weights: tf.Tensor, labels: tf.Tensor, class_weights: np.ndarray | None
) -> tf.Tensor:
    """Multiplies each example's weight by the mean weight of its classes, if it has any."""
    if class_weights is None:
        return weights
    is_label = tf.cast(labels >= 0, tf.float32)
    total = tf.reduce_sum(tf.gather(class_weights, tf.maximum(labels, 0)) * is_label, -1)
    num_labels = tf.reduce_sum(is_label, -1)
    return weights * tf.where(num_labels > 0, total / tf.maximum(num_labels, 1), 1.0)


def _class_weights(source: Source, split: Split) -> np.ndarray:
    """Returns inverse class frequencies, scaled so that the mean weight of an example is 1."""
    counts = np.array(sources.class_counts(source, split), np.float64)
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)


def _batches_to_prefetch(batch_size: int, shape: ImageShape) -> int:
    """Returns enough for each of a host's TPU cores to find a batch ready, if memory allows."""
    batch_bytes = batch_size * math.prod(shape)
    return max(2, min(16, _PREFETCH_BYTES // batch_bytes))


def _with_options(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Sets the tf.data options of every pipeline, and declares that the dataset is infinite."""
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.ram_budget = _PREFETCH_BYTES
    if hasattr(options.autotune, "initial_parallelism"):  # TensorFlow 2.15 lacks it.
        # The autotuner times every op of every image, which costs 7%. When it is off, AUTOTUNE
        # means the number of CPU cores, up to `initial_parallelism`.
        options.autotune.enabled = False
        options.autotune.initial_parallelism = _MAX_CPU_CORES
    # Without this declaration tf.distribute expects a short last batch, takes axis 0 of the
    # transposed images for the batch axis, and drops its static size.
    infinite = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
    return dataset.apply(infinite).with_options(options)
