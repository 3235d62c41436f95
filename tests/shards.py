"""Helpers that write small data sets, as `convert` and other programs do, and read them back."""

import base64
import contextlib
import io
import select
import socket

import google_crc32c
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from hparams import errors, overrides, resolve
from input_pipeline import manifest, records
from input_pipeline.sources import open_source
from tpu_utils import storage


def picture(seed, size=(12, 8), format="JPEG"):
    """Returns an image file of random pixels. `size` is (width, height)."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def example(features):
    """Serializes a dictionary of values, or of lists of values, as a `tf.train.Example`."""
    message = tf.train.Example()
    for key, value in features.items():
        values = value if isinstance(value, list) else [value]
        feature = message.features.feature[key]
        if values and isinstance(values[0], bytes):
            feature.bytes_list.value.extend(values)
        elif values and isinstance(values[0], float):
            feature.float_list.value.extend(values)
        else:
            feature.int64_list.value.extend(values)
    return message.SerializeToString(deterministic=True)


def write(path, rows, compression=""):
    """Writes a TFRecord file, and returns where each record starts if it is not compressed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    serialized = [row if isinstance(row, bytes) else example(row) for row in rows]
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in serialized:
            writer.write(record)
    return np.cumsum([0] + [len(record) + 16 for record in serialized]).tolist()


def rows(labels, image_key="image", label_key="label", seed=0):
    """Returns the features of one record per label, each with a different image."""
    return [{image_key: picture(seed + i), label_key: label} for i, label in enumerate(labels)]


def converted(folder, class_names=("a", "b", "c"), **splits):
    """Writes shards and a manifest, and returns the byte offsets of the records by file name.

    Each split is a list of shards, and each shard is a list of labels that count from 0.
    """
    entries = {}
    offsets = {}
    seed = 0
    for split, shards in splits.items():
        written = []
        for index, labels in enumerate(shards):
            path = folder / f"{split}-{index:05d}-of-{len(shards):05d}"
            stored = [label + 1 for label in labels]
            offsets[path.name] = write(
                path, rows(stored, manifest.IMAGE_KEY, manifest.LABEL_KEY, seed)
            )
            seed += len(labels)
            content = path.read_bytes()
            crc = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
            written.append(manifest.ShardEntry(path.name, len(labels), len(content), crc))
        split_labels = [label for labels in shards for label in labels]
        counts = [split_labels.count(label) for label in range(len(class_names))]
        entries[split] = manifest.SplitEntry(written, counts)
    content = manifest.Manifest(list(class_names), entries, image_side=8).to_json()
    storage.write_json(str(folder / manifest.FILE_NAME), content)
    return offsets


def prepared(root, name, num_classes, extra=(), **splits):
    """Has TFDS write a set, with 16 records per shard, and returns its folder.

    Each split is a list of labels. `extra` names more ClassLabel features.
    """
    import tensorflow_datasets as tfds

    folder = root / name / "1.0.0"
    folder.mkdir(parents=True)
    features = {
        "image": tfds.features.Image(),
        "label": tfds.features.ClassLabel(names=[f"{name} {i}" for i in range(num_classes)]),
        "file_name": tfds.features.Text(),
        **{key: tfds.features.ClassLabel(num_classes=2) for key in extra},
    }
    info = tfds.core.DatasetInfo(
        builder=tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), __name__),
        features=tfds.features.FeaturesDict(features),
        supervised_keys=("image", "label"),
    )
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=16)
    writer.initialize_splits(list(splits))
    for number, (split, labels) in enumerate(splits.items()):
        examples = [
            {"image": io.BytesIO(picture([number, i])), "label": label, "file_name": f"{split}/{i}"}
            | dict.fromkeys(extra, 1)
            for i, label in enumerate(labels)
        ]
        writer.add_examples({split: examples})
    writer.close_all()
    return folder


@pytest.fixture
def offline(monkeypatch):
    """Fails a test that looks up or connects to a host, in Python or in TensorFlow's libcurl."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("This test has no network.")

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "localhost")
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        monkeypatch.setattr(socket.socket, "connect", refuse)
        yield
        waiting = select.select([proxy], [], [], 0)[0]
        assert not attempts, attempts
        assert not waiting, proxy.accept()[0].recv(200)


@contextlib.contextmanager
def raises_in_graph(code, *details):
    """The block must fail one of our graph assertions, with this code and these details."""
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        yield
    error = errors.from_graph(raised.value.message)
    assert error is not None, raised.value.message
    assert error.code == code, error
    for detail in details:
        assert detail in str(error)


def flip_bit(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 4
    path.write_bytes(content)


def cut(path, at):
    """Truncates a file to `at` bytes."""
    path.write_bytes(path.read_bytes()[:at])


def toy_run(*overrides):
    """Flags for a few steps of the toy model, whatever the recipe."""
    small = "train.batch_size=4,eval.batch_size=4,train.isize=None,eval.isize=24,train.max_steps=3"
    return {"model_name": "toy", "hparam_str": ",".join([small, *overrides])}


def config(folder, hparams="", recipe="auto"):
    """Returns the config with which a command would open this folder."""
    user = overrides.parse_pairs(hparams)
    if folder:
        user["data.data_dir"] = str(folder)
    return resolve.data_config(resolve.Choices(recipe, user))


def opened(folder, hparams="", recipe="auto", **options):
    return open_source(config(folder, hparams, recipe), **options)


def stream(shards, format, counted=True):
    """Returns a dataset of the unparsed records, one shard after the other."""
    table = tf.data.Dataset.from_tensor_slices(records.shard_table(shards))
    return table.flat_map(lambda row: records.read_shard(row, format, counted))


def parsed(source, shards, counted=True):
    """Returns the shards' parsed records, as NumPy values."""
    dataset = stream(shards, source.format, counted).map(lambda *raw: records.parse(*raw, source))
    return list(dataset.as_numpy_iterator())


def first_labels(source, split):
    """Returns the first label of each of the split's records."""
    return [int(record.labels[0]) for record in parsed(source, split.shards, split.counted)]
