"""Records that others wrote: what is detected, what is refused, and the real samples."""

# ruff: noqa: F811
import collections
import json

import numpy as np
import pytest
import tensorflow as tf

from input_pipeline.sources import class_counts, findings, messages, scan, synthetic
from tests import shards
from tests.conftest import raises, tputrain
from tests.shards import first_labels, offline, opened, rows  # noqa: F401

pytestmark = pytest.mark.usefixtures("offline")
IMAGENET_KEYS = ("image/encoded", "image/class/label")


def stored(split, key):
    """A feature of each record, read without the code under test."""
    records = tf.data.TFRecordDataset([shard.path for shard in split.shards]).as_numpy_iterator()
    features = [tf.train.Example.FromString(record).features.feature[key] for record in records]
    return [(feature.int64_list.value or feature.bytes_list.value)[0] for feature in features]


@pytest.fixture
def samples(real_data):
    return real_data("foreign-records") / "foreign-records"


def test_the_one_based_sample(samples):
    source = opened(samples / "one-based", train=False)
    labels = first_labels(source, source.eval)
    assert (source.eval.name, len(labels), source.num_classes) == ("validation", 50, 10)
    assert labels == [label - 1 for label in stored(source.eval, "image/class/label")]
    texts = [text.decode() for text in stored(source.eval, "image/class/text")]
    assert [source.class_names[label] for label in labels] == texts
    with raises("no_such_split"):
        opened(samples / "one-based")


def test_the_png_sample_in_split_folders(samples):
    names = samples / "png/labels.txt"
    outcome = tputrain("inspect", data_dir=samples / "png", class_names=names)
    assert outcome.json["splits"] == {"train": 128, "test": 128}
    assert outcome.json["classes"] == names.read_text().split()
    source = opened(samples / "png")
    format = source.format
    assert (format.image_key, format.label_key, format.label_offset) == ("image", "label", 0)
    for split in (source.train, source.eval):
        labels = stored(split, "label")
        assert first_labels(source, split) == labels
        assert dict(enumerate(split.class_counts)) == collections.Counter(labels)


def test_the_tfds_sample_names_its_missing_shard_before_any_step(samples, tmp_path):
    flags = {"data_dir": samples / "tfds", "model_dir": tmp_path / "run"}
    outcome = tputrain("train", **flags, **shards.toy_run())
    assert outcome.refusal == "damaged_shard"
    assert "mnist-train.tfrecord-00000-of-00001" in outcome.error
    assert not (tmp_path / "run").exists()
    assert opened(samples / "tfds", train=False).eval.num_examples == 10_000


@pytest.mark.slow
def test_the_tfds_samples_test_split_is_scored_whole(samples, tmp_path):
    flags = {"data_dir": samples / "tfds", "model_dir": tmp_path / "run"}
    settings = shards.toy_run("train.split=test", "eval.batch_size=768", "eval.isize=28")
    scores = tputrain("train", **flags, **settings).json["eval"]
    assert (scores["split"], scores["num_examples"]) == ("test", 10_000)
    digits = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]  # As LeCun published them.
    assert [row["num_examples"] for row in scores["per_class"]] == digits


@pytest.mark.parametrize("compression", [pytest.param("", marks=pytest.mark.slow), "GZIP"])
def test_cinic10s_raw_pixels_in_split_folders(tmp_path, compression):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 2, 10, 32, 32, 3), np.uint8)
    for split, files in zip(("train", "validation", "test"), pixels, strict=True):
        for number, images in enumerate(files):
            records = [{"image": image.tobytes(), "label": i} for i, image in enumerate(images)]
            shards.write(tmp_path / split / f"{split}_{number:03d}.tfrecords", records, compression)
    source = opened(tmp_path)
    assert (source.num_classes, source.image_side, source.eval.name) == (10, 32, "validation")
    test = opened(tmp_path, "eval.split=test").eval
    for split, expected in zip((source.train, source.eval, test), pixels, strict=True):
        records = shards.parsed(source, split.shards)
        np.testing.assert_array_equal([r.image for r in records], np.concatenate(expected))
        assert [r.labels[0] for r in records] == [*range(10)] * 2


def test_raw_pixels_take_their_shape_from_the_records_or_the_user(tmp_path):
    record = {"img": bytes(20 * 30), "label": 0}
    shards.write(tmp_path / "sized/a.tfrecord", [record | {"height": 20, "width": 30}])
    assert opened(tmp_path / "sized").format.raw_shape == (20, 30, 1)
    shards.write(tmp_path / "bare/a.tfrecord", [record])
    with raises("image_shape_mismatch"):
        opened(tmp_path / "bare")
    assert opened(tmp_path / "bare", "data.image_shape=10|20|3").format.raw_shape == (10, 20, 3)


def test_unusual_keys_are_found_and_ambiguous_ones_are_asked_for(tmp_path):
    one = {"scan": shards.picture(0), "id": b"x", "kind": 0, "width": 12}
    shards.write(tmp_path / "plain/a.tfrecord", [one])
    format = opened(tmp_path / "plain").format
    assert (format.image_key, format.label_key) == ("scan", "kind")

    shards.write(tmp_path / "a.tfrecord", [one | {"mask": shards.picture(1), "year": 1999}])
    for settings, message in [
        ("", r"data.image_key .* mask \(bytes\), scan \(bytes\)"),
        ("data.image_key=scan", r"data.label_key .* kind \(int64\)"),
        ("data.image_key=photo", "'photo'"),
    ]:
        with raises("unknown_record_key") as caught:
            opened(tmp_path, settings)
        caught.match(message)
    source = opened(tmp_path, "data.image_key=scan,data.label_key=kind")
    assert shards.parsed(source, source.train.shards)[0].image == one["scan"]


@pytest.mark.parametrize(
    ("labels", "keys", "settings", "expected"),
    [
        ([0, 1, 2], (), "", [0, 1, 2]),
        ([1, 2, 3], IMAGENET_KEYS, "", [0, 1, 2]),
        ([0, 1, 2], IMAGENET_KEYS, "", [0, 1, 2]),
        ([1, 2, 3], (), "data.num_classes=3", [0, 1, 2]),
        ([1, 2, 3], (), "data.label_offset=0", [1, 2, 3]),
        ([1, 2, 3], IMAGENET_KEYS, "data.num_classes=5,data.guess_labels=true", [0, 1, 2]),
    ],
)
def test_the_label_offset(tmp_path, labels, keys, settings, expected):
    shards.write(tmp_path / "a.tfrecord", rows(labels, *keys))
    source = opened(tmp_path, settings)
    assert first_labels(source, source.train) == expected


@pytest.mark.parametrize(
    ("keys", "settings"),
    [((), ""), (IMAGENET_KEYS, "data.num_classes=4"), (IMAGENET_KEYS, "data.num_classes=5")],
)
def test_labels_that_may_count_from_0_or_1_are_refused(tmp_path, keys, settings):
    shards.write(tmp_path / "a.tfrecord", rows([1, 2, 3], *keys))
    with raises("ambiguous_label_offset") as caught:
        opened(tmp_path, settings)
    caught.match("1 to 3")


@pytest.mark.parametrize(
    ("labels", "settings", "detail"),
    [
        ([0, 1, 3], "data.num_classes=3", "Record 2 of .*a.tfrecord .* 3,"),
        ([0, 1, -1], "", "Record 2 of .*a.tfrecord .* -1,"),
        ([0, 1, 10**9], "", "Record 2 of .*a.tfrecord .* 1000000000,"),
        ([0, [], 1], "", "Record 1 of .*a.tfrecord"),
    ],
)
def test_a_bad_label_is_named(tmp_path, labels, settings, detail):
    shards.write(tmp_path / "a.tfrecord", rows(labels))
    with raises("bad_label") as caught:
        opened(tmp_path, settings)
    caught.match(detail)


def test_a_split_without_class_0_is_not_shifted(tmp_path):
    shards.write(tmp_path / "train.tfrecord", rows([0, 1, 2], *IMAGENET_KEYS))
    shards.write(tmp_path / "val.tfrecord", rows([1, 2], *IMAGENET_KEYS))
    source = opened(tmp_path, train=False)
    assert first_labels(source, source.eval) == [1, 2]


def test_a_class_beyond_the_sample_of_another_split_settles_the_offset(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "read_sample", lambda unread, catalog: unread)
    shards.write(tmp_path / "train.tfrecord", rows([0, 1, 2, 3], *IMAGENET_KEYS))
    shards.write(tmp_path / "val.tfrecord", rows([1, 2], *IMAGENET_KEYS))
    source = opened(tmp_path, "data.num_classes=4", train=False)
    assert first_labels(source, source.eval) == [1, 2]


def test_a_numbered_class_does_not_take_another_number_as_its_name(tmp_path):
    shards.converted(tmp_path, ("0", "1", "2"), train=[[0, 1, 2]])
    assert opened(tmp_path, "data.class_names=a|b|2").class_names == ("a", "b", "2")
    with raises("other_classes"):
        opened(tmp_path, "data.class_names=a|2|1")
    source = opened(tmp_path, "data.class_names=a|2|1,data.guess_labels=true")
    assert source.class_names == ("a", "2", "1")


def test_class_names_come_from_a_file_and_must_agree_with_the_records(tmp_path):
    def classes(folder, names):
        (tmp_path / "names.json").write_text(json.dumps(names))
        return tputrain("inspect", data_dir=tmp_path / folder, class_names=tmp_path / "names.json")

    shards.write(tmp_path / "bare/train.tfrecord", rows([1, 2]))
    found = classes("bare", {"0": "cat", "1": "dog"}).json
    assert found["classes"] == ["cat", "dog"]
    assert found["details"]["train"]["class_counts"] == [1, 1]

    named = [row | {"class_name": (b"cat", b"dog")[row["label"]]} for row in rows([0, 1])]
    shards.write(tmp_path / "named/train.tfrecord", named)
    assert opened(tmp_path / "named").class_names == ("cat", "dog")
    with raises("other_classes") as caught:
        opened(tmp_path / "named", "data.class_names=dog|cat")
    caught.match("Class 0 is 'cat'")


@pytest.mark.parametrize(
    ("train", "evaluation", "split"),
    [
        ("Training/0.tfrec", "Valid/0.tfrec", "validation"),
        ("test_rig-train.record", "test_rig-test.record", "test"),
        ("pets_train-1-of-1.gz", "pets_dev-1-of-1.gz", "validation"),
    ],
)
def test_splits_follow_from_the_names(tmp_path, train, evaluation, split):
    shards.write(tmp_path / train, rows([0, 1, 0]))
    shards.write(tmp_path / evaluation, rows([1]))
    for name in ("README.md", "train.tfrecord.idx", "._train.tfrecord"):
        (tmp_path / name).write_text("not records")
    source = opened(tmp_path)
    assert (source.train.num_examples, source.eval.num_examples, source.eval.name) == (3, 1, split)


def test_patterns_choose_files_whose_names_say_nothing(tmp_path):
    shards.write(tmp_path / "monday.bin", rows([0, 1, 0]))
    shards.write(tmp_path / "friday.bin", rows([1]))
    with raises("no_data"):
        opened(tmp_path)
    source = opened(tmp_path, "data.splits.train.files=mon*,data.splits.eval.files=fri*")
    assert (source.train.num_examples, source.eval.num_examples) == (3, 1)


def test_a_scan_is_kept_elsewhere_until_the_file_changes(tmp_path, monkeypatch):
    shards.write(tmp_path / "a.tfrecord", rows([0, 1]))
    opened(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(scan, "_Scanner")
        assert opened(tmp_path).train.class_counts == (1, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["a.tfrecord"]
    shards.write(tmp_path / "a.tfrecord", rows([0, 1, 1]))
    assert opened(tmp_path).train.class_counts == (1, 2)


def test_with_a_stated_size_only_a_sample_is_scanned(tmp_path, monkeypatch):
    for number in range(32):
        shards.write(tmp_path / f"train-{number:02d}", rows([0, 1, 1]))
    read = []

    def counting_scan(path, *arguments, **options):
        read.append(path)
        return scan.scan(path, *arguments, **options)

    monkeypatch.setattr(findings, "scan", counting_scan)
    source = opened(tmp_path, "data.splits.train.num_images=96")
    assert (source.train.num_examples, source.train.counted, len(read)) == (96, False, 16)
    assert class_counts(source, source.train) == (32, 64)


def test_no_data_is_an_error_and_noise_comes_only_by_name(tmp_path, monkeypatch):
    for folder in [None, tmp_path, tmp_path / "missing"]:
        with raises("no_data"):
            opened(folder)
    monkeypatch.setattr(synthetic, "_COUNTS", {"train": 8, "validation": 12})
    source = opened(tmp_path, "data.ds_name=null,data.num_classes=4")
    assert collections.Counter(first_labels(source, source.eval)) == dict.fromkeys(range(4), 3)


@pytest.mark.parametrize("label", [{}, {"label": -1}])
def test_unlabelled_test_records_are_left_out(tmp_path, label):
    shards.write(tmp_path / "train_records/a-00.tfrec", shards.rows([0, 1, 2]))
    shards.write(tmp_path / "test_records/b-00.tfrec", [{"image": shards.picture(9), **label}])
    done = tputrain("inspect", data_dir=tmp_path)
    assert done.json["splits"] == {"train": 3}


def test_records_one_folder_down(tmp_path):
    shards.write(tmp_path / "small/train/00.tfrec", rows([0, 1, 2]))
    shards.write(tmp_path / "small/val/00.tfrec", rows([0, 1], seed=5))
    assert tputrain("inspect", data_dir=tmp_path).json["splits"] == {"train": 3, "validation": 2}

    shards.write(tmp_path / "large/train/00.tfrec", rows([0, 1, 2]))
    with raises("several_data_sets") as caught:
        opened(tmp_path)
    assert "large, small" in str(caught.value) and f"{tmp_path}/large" in str(caught.value)


def test_an_unlabelled_tfds_test_split_is_left_out(tmp_path):
    shards.prepared(tmp_path, "contest", 2, train=[0, 1, 0], test=[-1, -1])
    assert tputrain("inspect", data_dir=tmp_path).json["splits"] == {"train": 3}


@pytest.mark.parametrize(("weight", "expected"), [(0.0, ["zero_weights"]), (0.5, [])])
def test_records_whose_weights_are_all_zero_get_a_warning(tmp_path, warned, weight, expected):
    weighted = [row | {"image/class/weight": weight} for row in rows([0, 1])]
    shards.write(tmp_path / "train.tfrecord", weighted)
    assert opened(tmp_path).format.weight_key == "image/class/weight"
    assert warned == expected


def test_class_names_in_records_take_an_encoding(tmp_path):
    names = ["кошка", "собака"]
    for label, row in enumerate(rows([0, 1])):
        row["class_name"] = names[label].encode("cp1251")
        shards.write(tmp_path / f"train-{label}.tfrecord", [row])
    as_windows_1252 = [name.encode("cp1251").decode("cp1252") for name in names]
    assert tputrain("inspect", data_dir=tmp_path).json["classes"] == as_windows_1252
    assert tputrain("inspect", data_dir=tmp_path, encoding="cp1251").json["classes"] == names
    (tmp_path / "old.txt").write_text("\n".join("\ufffd" * len(name) for name in names))
    assert tputrain("inspect", data_dir=tmp_path, class_names=tmp_path / "old.txt").json["ok"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", ["files_without_split"]),
        ("data.splits.eval.files=val*", []),
        ("data.splits.eval.files=nothing*", ["no_eval_split"]),
        ("data.splits.eval.files=train*", ["overlapping_splits"]),
        ("data.splits.eval.files=val*,data.splits.train.tfds_split=train", ["unused_key"]),
    ],
)
def test_a_warning_has_its_code_and_comes_once(tmp_path, warned, settings, expected):
    messages.warn_once.cache_clear()
    for name in ("train", "val", "other"):
        shards.write(tmp_path / f"{name}.tfrecord", rows([0, 1]))
    opened(tmp_path, settings)
    opened(tmp_path, settings)
    assert warned == expected
