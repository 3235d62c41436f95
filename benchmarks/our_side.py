"""The TensorFlow contenders. Each function prepares its work, and returns a turn."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from benchmarks import turns, workloads
from benchmarks.workloads import INPUT_BATCH, INPUT_SIZE, jpeg_files
from hparams import Config, overrides, resolve
from hparams.facts import Facts
from input_pipeline import cropping
from input_pipeline.datasets import Batch, train_dataset
from input_pipeline.decoders import jpeg
from input_pipeline.manifest import IMAGE_KEY, LABEL_KEY
from input_pipeline.source import RecordFormat, Shard, Source, Split
from tputrain.data import throughput

_SHARDS = 4  # Each holds all the images.
_CIFAR = Facts(50_000, 32, tuple("0123456789"))
_MIXING = dict.fromkeys(("data.mixup_alpha", "data.cutmix_alpha"), workloads.MIXING_ALPHA)
_INPUT = {
    "train.isize": INPUT_SIZE,
    "train.batch_size": INPUT_BATCH,
    "data.augname": "randaug",
    "data.ra_num_layers": workloads.LAYERS,
    "data.ram": workloads.MAGNITUDE,
    **_MIXING,
}
_MODES = {
    # As with a set too large for memory: every record is read, and at an even pace.
    "streamed": {"data.cache": False, "data.shuffle_mb": 16},
    "cached": {"data.cache_mb": 1 << 16},  # As on a TPU's host.
}


def pipeline(mode: str, photos: str, scratch: str) -> turns.Turn:
    config, source = overrides.apply(Config(), _INPUT, _MODES[mode]), _records(photos, scratch)
    batches = iter(train_dataset(config, source, batch_size=INPUT_BATCH))
    for _ in range(0, _SHARDS * len(jpeg_files(photos)), INPUT_BATCH):  # The first epoch.
        next(batches)
    return lambda: throughput.measure(batches, INPUT_BATCH, turns.TURN_SECONDS)._asdict()


def floor(photos: str, scratch: str) -> turns.Turn:
    """No shuffling, no checks and no EXIF, and the pixels are dropped as soon as they exist."""
    features = {
        IMAGE_KEY: tf.io.FixedLenFeature([], tf.string),
        LABEL_KEY: tf.io.FixedLenFeature([], tf.int64),
    }

    def crop(index: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
        content = tf.io.parse_single_example(record, features)[IMAGE_KEY]
        shape, seed = tf.image.extract_jpeg_shape(content)[:2], tf.stack([index, index])
        least_area = cropping.LEAST_AREA["default"]
        window = cropping.random_window("default", least_area, INPUT_SIZE, shape, seed)
        return jpeg.decode_window(content, window, INPUT_SIZE)[0, 0, 0]

    split = _records(photos, scratch).train
    assert split
    records = tf.data.TFRecordDataset([shard.path for shard in split.shards]).repeat()
    crops = records.enumerate().map(crop, num_parallel_calls=tf.data.AUTOTUNE)
    batches = iter(crops.batch(INPUT_BATCH))
    return lambda: turns.timed(lambda: next(batches), INPUT_BATCH)


def training(model: str, photos: str, scratch: str) -> turns.Turn:
    settings = {
        "model.num_classes": workloads.CLASSES,
        "train.isize": workloads.TRAIN_SIZE,
        "train.batch_size": workloads.TRAIN_BATCH,
        "train.optimizer": "momentum",
        "train.ema_decay": 0,
    }
    config = overrides.apply(resolve.make_config(model), settings)
    return _steps(config, _one_batch(config, _records(photos, scratch)))


def cifar_step(extra: str, images: str, scratch: str) -> turns.Turn:
    """The `auto` recipe's step: on one batch in memory, or with `input`, or with `mixing`."""
    config, source = resolve.resolve(resolve.Choices(), _CIFAR), _records(images, scratch)
    if extra == "input":
        dataset = train_dataset(config, source, batch_size=config.train.batch_size)
        return _steps(config, iter(dataset))
    config = overrides.apply(config, _MIXING if extra == "mixing" else {})
    return _steps(config, _one_batch(config, source))


def _one_batch(config: Config, source: Source) -> Iterator[Batch]:
    plain = {"data.augname": None, "data.preprocessing": config.preprocessing}
    config = overrides.apply(config, plain)  # Augmentation would only slow the start.
    dataset = train_dataset(config, source, batch_size=config.train.batch_size)
    return itertools.repeat(next(iter(dataset)))


def _steps(config: Config, batches: Iterator[Batch]) -> turns.Turn:
    from training.replicas import Replica
    from training.state import TrainState
    from training.step import train_step

    state = TrainState(config, on_cpu=True)
    step = tf.function(
        lambda batch: train_step(config, _CIFAR.num_images, state, Replica(), batch),
        autograph=False,
    )
    return lambda: turns.timed(lambda: step(next(batches)).numpy(), config.train.batch_size)


def _records(images: str, scratch: str) -> Source:
    files, folder, shards = jpeg_files(images), tempfile.mkdtemp(dir=scratch), []
    for number in range(_SHARDS):
        path = Path(folder, str(number))
        with tf.io.TFRecordWriter(str(path)) as writer:
            for index, file in enumerate(files):
                example = tf.train.Example()
                example.features.feature[IMAGE_KEY].bytes_list.value.append(file.read_bytes())
                example.features.feature[LABEL_KEY].int64_list.value.append(index % 10)
                writer.write(example.SerializeToString())
        shards.append(Shard(str(path), range(len(files)), path.stat().st_size))
    split = Split("train", tuple(shards))
    return Source(RecordFormat(IMAGE_KEY, LABEL_KEY), _CIFAR.class_names, split, None, INPUT_SIZE)


if __name__ == "__main__":
    turns.serve(pipeline, floor, training, cifar_step)
