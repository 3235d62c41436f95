"""One host's input, for every engine: endless batches of one core's size, in static shapes.

A batch is (features, labels). Labels are int32 [B, K], padded with -1. The features are `image`
(uint8, transposed and flat if so configured), `weight` and `valid` (false for padding), and in
training `starved`, which is 1 if the batch was wanted as soon as it was ready. Evaluation has
`seen` where the model was trained on some of the split. A split that `keeps_features` has each
example's `index` in it (-1 for padding), and a hash of its `group` (-1 for none).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from hparams import Config
from hparams.errors import UserError
from input_pipeline import cache, draws, order, preprocessing, records, sources, transpose
from input_pipeline.source import Source, Split, count

Features = dict[str, tf.Tensor]
Batch = tuple[Features, tf.Tensor]

_MAX_HOSTS, _MAX_CORES = 1 << 16, 1 << 10
_GROUP_HASHES = 1 << 24  # As many as a float32 tells apart. Two groups that collide act as one.
_PREFETCHED_BYTES = 256 << 20


def input_fn(mode: str, params: Mapping[str, Any]) -> tf.data.Dataset:
    """TPUEstimator's per-host (PER_HOST_V2) `input_fn`.

    `params` holds `config`, and may hold `start_step`, the step at which training goes on, and
    `source`, the data already opened. TPUEstimator adds the per-core `batch_size` and `context`.
    """
    config, training = params["config"], mode == "train"
    source = params.get("source") or sources.open_source(config, train=training, eval=not training)
    host, num_hosts = 0, 1
    if "context" in params:
        _, host, num_hosts, _ = params["context"].current_input_fn_deployment()
    place = {"host": host, "num_hosts": num_hosts, "batch_size": params["batch_size"]}
    if training:
        return train_dataset(config, source, start_step=params.get("start_step", 0), **place)
    return eval_dataset(config, source, **place)


def distributed(
    strategy: tf.distribute.Strategy, config: Config, source: Source, start_step: int | None = None
) -> tf.distribute.DistributedDataset:
    """`input_fn`'s twin for tf.distribute: training from `start_step`, or else evaluation."""

    def for_host(context: tf.distribute.InputContext) -> tf.data.Dataset:
        section = config.eval if start_step is None else config.train
        place = {
            "host": context.input_pipeline_id,
            "num_hosts": context.num_input_pipelines,
            "batch_size": context.get_per_replica_batch_size(section.batch_size),
        }
        if start_step is None:
            return eval_dataset(config, source, **place)
        return train_dataset(config, source, start_step=start_step, **place)

    return strategy.distribute_datasets_from_function(for_host)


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
    """`budget` takes the place of what the config allows the host's cache."""
    split = source.train
    assert split is not None
    shards = split.host_shards(host, num_hosts)
    if not shards:
        raise UserError(
            f"{split.num_examples} training images cannot feed {num_hosts} hosts. Use fewer hosts.",
            code="too_many_hosts",
        )
    position = start_step * config.train.batch_size // num_hosts
    stream = config.train.seed * _MAX_HOSTS + host
    class_weights = _class_weights(source, split) if config.train.class_weights else None
    images = cache.ImageCache(config, source, budget or cache.budget(config, source, shards))

    def example(index: tf.Tensor, element: tuple[tf.Tensor, cache.Raw]) -> tuple[tf.Tensor, ...]:
        number, raw = element
        # Negated, so that augmentation shares no seed with the order.
        seed, own = (tf.stack([tf.constant(-1 - stream, tf.int64), x]) for x in (index, number))
        mirrored = None
        if config.data.flip and config.data.flip_order == "alternating":
            epoch = tf.cast(index // count(shards), tf.int32)
            mirrored = (draws.integers(own, "first flip", 2) + epoch) % 2
        view, labels, weight = images.view(number, raw, seed)
        return preprocessing.varied(view, config, seed, mirrored), labels, weight

    def batch(images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        weights = _weighted(weights, labels, class_weights)
        packed = _packed(config, images, labels, weights, tf.ones([batch_size], tf.bool))
        with tf.control_dependencies([packed[0]["image"]]):
            return packed, tf.timestamp()

    def delivered(batch: Batch, ready_at: tf.Tensor) -> Batch:
        starved = tf.cast([tf.timestamp() - ready_at < 0.002], tf.float32)
        return {**batch[0], "starved": starved}, batch[1]

    dataset = order.shuffled_from(
        position, shards, source.format, config, stream, split.counted, images
    )
    dataset = dataset.enumerate(position).map(example, num_parallel_calls=tf.data.AUTOTUNE)
    dataset = dataset.batch(batch_size, drop_remainder=True)
    # A parallel map keeps as many results ready as it has calls, so it is the prefetch too.
    dataset = dataset.map(batch, num_parallel_calls=_prefetched(batch_size, config.train_size))
    return _finished(dataset.map(delivered))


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
    """The host's examples once each, then padding for ever. Run it for `eval_steps` steps.

    `with_files` adds the feature `file`, for use on the host: a TPU takes no strings.
    """
    split, size = source.eval, config.eval.isize
    assert split is not None
    weighs = split.keeps_features and config.train.class_weights
    class_weights = _class_weights(source, split) if weighs else None

    def example(_: tf.Tensor, raw: cache.Raw) -> tuple[Any, ...]:
        path, place, serialized = raw
        record = records.parse(path, place, serialized, source)
        image = preprocessing.for_evaluation(record.image, config)
        extras = {}
        if split.seen:
            extras["seen"] = tf.gather(np.frombuffer(split.seen, bool), _index(split, path, place))
        if split.keeps_features:
            extras["index"] = tf.cast(_index(split, path, place), tf.int32)
            extras["group"] = _hashed(records.group(serialized))
        if with_files:
            extras["file"] = records.file_name(path, place, serialized, source.format, split)
        weight = _weighted(record.weight, record.labels, class_weights)
        return image, record.labels, weight, tf.constant(True), extras

    def batch(*columns: Any) -> Batch:
        features, labels = _packed(config, *columns[:-1])
        return features | columns[-1], labels

    blank = tf.zeros([size, size, 3], tf.uint8), tf.fill([source.format.max_labels], -1), 0.0, False
    extras: dict[str, Any] = {"seen": False} if split.seen else {}
    extras |= {"file": b""} if with_files else {}
    extras |= {"index": -1, "group": -1} if split.keeps_features else {}
    dataset = tf.data.Dataset.from_tensors((*blank, extras)).repeat()
    if shards := split.host_shards(host, num_hosts):
        examples = order.in_file_order(shards, source.format)
        dataset = examples.map(example, num_parallel_calls=tf.data.AUTOTUNE).concatenate(dataset)
    dataset = dataset.batch(batch_size, drop_remainder=True).map(batch)
    return _finished(dataset.prefetch(_prefetched(batch_size, size)))


def eval_steps(config: Config, split: Split, num_hosts: int) -> int:
    """Steps until the host with the most examples has given them all."""
    most = max(count(split.host_shards(host, num_hosts)) for host in range(num_hosts))
    return -(-most // (config.eval.batch_size // num_hosts))


def images_of(config: Config, batch: Batch, image_size: int) -> tf.Tensor:
    """A batch's images as uint8 [B, S, S, 3]. This runs on the device."""
    features, labels = batch
    if not config.runtime.transpose_input:
        return features["image"]
    return transpose.on_device(features["image"], labels.shape[0], image_size)


def _packed(
    config: Config, images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor, valid: tf.Tensor
) -> Batch:
    if config.runtime.transpose_input:
        images = transpose.on_host(images)
    return {"image": images, "weight": weights, "valid": valid}, labels


def _index(split: Split, path: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
    """A record's position in the split, from its position in its file."""
    table = records.shard_table(split.shards)
    holds = tf.equal(table["path"], path) & (table["start"] <= place) & (place < table["stop"])
    before = np.cumsum([0, *(len(shard.records) for shard in split.shards[:-1])])
    return tf.gather((place - table["start"]) // table["step"] + before, tf.argmax(holds))


def _hashed(group: tf.Tensor) -> tf.Tensor:
    number = tf.cast(tf.strings.to_hash_bucket_fast(group, _GROUP_HASHES), tf.int32)
    return tf.where(tf.equal(group, b""), -1, number)


def _weighted(weights: tf.Tensor, labels: tf.Tensor, of_classes: np.ndarray | None) -> tf.Tensor:
    """An example with several labels takes the mean of their weights, and one with none, 1."""
    if of_classes is None:
        return weights
    present = tf.cast(labels >= 0, tf.float32)
    total = tf.reduce_sum(tf.gather(of_classes, tf.maximum(labels, 0)) * present, -1)
    number = tf.reduce_sum(present, -1)
    return weights * tf.where(number > 0, total / tf.maximum(number, 1), 1.0)


def _class_weights(source: Source, split: Split) -> np.ndarray:
    """Inverse frequencies, scaled so that the average example weighs 1."""
    counts = np.array(sources.class_counts(source, split), np.float64)
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)


def _prefetched(batch_size: int, image_size: int) -> int:
    """Enough batches for each of a host's cores to find one waiting, within a budget."""
    return max(2, min(16, _PREFETCHED_BYTES // (batch_size * image_size**2 * 3)))


def _finished(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.ram_budget = _PREFETCHED_BYTES
    if hasattr(options.autotune, "initial_parallelism"):  # TensorFlow 2.15 lacks it.
        # The tuner times every op of every image, for 7% of the cost. Without it, AUTOTUNE means
        # the host's cores, up to this many.
        options.autotune.enabled, options.autotune.initial_parallelism = False, _MAX_CORES
    # Without this declaration tf.distribute expects a short last batch, takes axis 0 of the
    # transposed images for the batch axis, and drops its static size.
    endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
    return dataset.apply(endless).with_options(options)
