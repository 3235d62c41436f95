import collections
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from input_pipeline import manifest
from tests.conftest import raises, tputrain
from tests.tputrain.data.converting import class_folders, contents, make, picture, records
from tests.tputrain.data.following import each_reading
from tputrain.api.requests import Convert
from tputrain.data.convert import classes, examine, shards, tfrecord
from tputrain.data.convert.pipeline import convert


@pytest.fixture
def source(tmp_path):
    return tmp_path / "photos [1]"


@pytest.fixture
def data(tmp_path):
    return str(tmp_path / "data")


def placed(data):
    return {name: (record.split, *record.classes) for name, record in records(data).items()}


@pytest.mark.both_stacks
def test_class_folders_become_a_stratified_80_20_in_even_shuffled_shards(source, data):
    class_folders(source, cat=50, dog=25, owl=1)
    outcome = tputrain("convert", input=source, data_dir=data)
    assert outcome.json["classes"] == ["cat", "dog", "owl"]
    assert outcome.json["splits"] == {"train": 61, "validation": 15}
    assert outcome.warnings == ["split_lacks_classes"]
    assert "80/20" in outcome.err and "owl" in outcome.err
    written = manifest.read(data)
    assert written.splits["validation"].class_counts == [10, 5, 0]
    assert sorted(shard.count for shard in written.splits["train"].shards) == [7] * 3 + [8] * 5
    assert written.splits["train"].shards[7].name == "train-00007-of-00008"
    assert written.image_side == 10
    stored = records(data)
    for name, record in stored.items():
        assert record.image == (source / name).read_bytes()
        assert (record.classes, record.weight) == ([name.split("/")[0]], 1)
    order = [record.classes for record in stored.values()][:8]
    assert ["cat"] in order and ["dog"] in order and order != sorted(order)


def test_the_seed_alone_decides_the_result(source, tmp_path):
    class_folders(source, a=20, b=20)
    for name, seed in (("one", 1), ("same", 1), ("other", 2)):
        summary = convert(str(source), str(tmp_path / name), Convert(split="80/10/10", seed=seed))
        assert summary.splits == {"train": 32, "validation": 4, "test": 4}
    assert contents(tmp_path / "one") == contents(tmp_path / "same")
    assert placed(tmp_path / "one") != placed(tmp_path / "other")


def test_split_folders_share_one_class_map(source, data):
    names = ["Train/b/1.jpg", "Train/c/deep/er/1.jpg", "valid/a/1.jpg", "seg_test/seg_test/c/1.jpg"]
    make(source / "wrapper", *names, "extra/a/1.jpg", "Train/loose.jpg")
    without, _ = each_reading("unsorted_folder", f"--input={source}", f"--data_dir={data}")
    assert set(without) == {f"wrapper/{name}" for name in names if "valid" not in name}
    summary = convert(str(source), data, Convert(class_from="1"))
    assert summary.classes == ["a", "b", "c"]
    expected = [("train", "b"), ("train", "c"), ("validation", "a"), ("test", "c")]
    assert placed(data) == {f"wrapper/{n}": e for n, e in zip(names, expected, strict=True)}
    assert [s["path"] for s in summary.skipped] == [
        "wrapper/Train/loose.jpg",
        "wrapper/extra/a/1.jpg",
    ]


def test_a_split_that_would_be_ignored_needs_resplit(source, data):
    class_folders(source, **{"train/a": 9, "train/b": 9, "test/a": 1, "test/b": 1})
    outcome = tputrain("convert", input=source, data_dir=data, split="50/50")
    assert outcome.refusal == "input_has_splits" and "--resplit" in outcome.error
    summary = convert(str(source), data, Convert(split="50/50", resplit=True))
    assert summary.splits == {"train": 10, "validation": 10}


@pytest.mark.parametrize(
    "counts, names",
    [
        ({"train/a": 5, "train/b": 5}, ["a", "b"]),
        ({"bus": 5, "train": 5}, ["bus", "train"]),
        ({"10": 5, "9": 5}, ["9", "10"]),
    ],
)
def test_a_lone_train_folder_a_class_called_train_and_numbered_classes(source, data, counts, names):
    summary = convert(class_folders(source, **counts), data)
    assert (summary.classes, summary.splits) == (names, {"train": 8, "validation": 2})


def test_junk_is_ignored_and_bad_images_are_listed(source, data):
    make(source, "a/1.jpg", "b/no extension", "b/really-jpeg.png", "a/._1.jpg", "__MACOSX/a/1.jpg")
    make(source, ".ipynb_checkpoints/1.jpg", "a/Thumbs.db", ".DS_Store")
    (source / "docs").mkdir()
    (source / "docs/notes.txt").write_text("BMW and others")
    (source / "a/empty.jpg").touch()
    (source / "a/cut.jpg").write_bytes(picture(1, (64, 64))[:-300])
    (source / "a/page.jpg").write_text("<html>404</html>")
    (source / "a/gone.jpg").symlink_to("nowhere")
    os.mkfifo(source / "a/pipe.jpg")
    summary = convert(str(source), data, Convert(split="100"))
    assert summary.classes == ["a", "b"]
    assert set(records(data)) == {"a/1.jpg", "b/no extension", "b/really-jpeg.png"}
    assert [(s["path"], s["reason"][:12]) for s in summary.skipped] == [
        ("a/cut.jpg", "truncated or"),
        ("a/empty.jpg", "the file is "),
        ("a/gone.jpg", "cannot be re"),
        ("a/page.jpg", "not an image"),
    ]


def test_any_name_works_and_links_are_followed_without_looping(source, tmp_path, data):
    odd = os.fsdecode(b"caf\xe9")
    make(
        source,
        "e\u0301te\u0301/1.jpg",
        "\u00e9t\u00e9/2.jpg",
        "猫, [x]/é 1.jpg",
        f"{odd}/{odd}.jpg",
    )
    (source / "linked").symlink_to(make(tmp_path / "elsewhere", "1.jpg"))
    (source / "linked/loop").symlink_to(source)
    summary = convert(str(source), data, Convert(split="100"))
    assert summary.classes == ["café", "linked", "\u00e9t\u00e9", "猫, [x]"]
    assert len(records(data)) == 5


def test_identical_files_stay_together_and_are_reported_across_classes(source, data):
    class_folders(source, a=10, b=10)
    for i in range(10):
        shutil.copy(source / f"a/{i}.jpg", source / f"a/copy {i}.jpg")
    shutil.copy(source / "b/0.jpg", source / "a/stray.jpg")
    summary = convert(str(source), data, Convert(split="50/50"))
    assert summary.duplicates == [{"paths": ["a/stray.jpg", "b/0.jpg"], "across": ["classes"]}]
    sides = collections.defaultdict(set)
    for record in records(data).values():
        sides[record.image].add(record.split)
    assert [len(side) for side in sides.values()] == [1] * 20


def test_identical_files_are_reported_across_the_evaluation_splits(source, data):
    make(source, "train/a/1.jpg", "train/b/1.jpg", "val/a/1.jpg", "test/a/1.jpg")
    shutil.copy(source / "test/a/1.jpg", source / "val/a/1.jpg")
    assert convert(str(source), data).duplicates == [
        {"paths": ["test/a/1.jpg", "val/a/1.jpg"], "across": ["splits"]}
    ]


def test_shard_counts(source, tmp_path, monkeypatch):
    class_folders(source, a=50, b=50)
    chosen = convert(str(source), str(tmp_path / "chosen"), Convert(num_shards=12))
    assert chosen.shards == {"train": 12, "validation": 3}
    monkeypatch.setattr(shards, "SHARD_BYTES", len(picture(0)) * 7)
    assert convert(str(source), str(tmp_path / "sized")).shards == {"train": 16, "validation": 4}
    few = convert(class_folders(tmp_path / "few", a=4, b=4), str(tmp_path / "small"))
    assert few.shards == {"train": 4, "validation": 1}
    monkeypatch.setattr(shards, "SHARD_IMAGES", 3)
    assert convert(str(source), str(tmp_path / "tiny")).shards == {"train": 32, "validation": 8}


def test_max_side_shrinks_only_what_is_larger(source, data):
    make(source, "a/large.jpg", size=(90, 60))
    make(source, "b/small.jpg")
    convert(str(source), data, Convert(split="100", max_side=30))
    stored = records(data)
    assert stored["a/large.jpg"].pixels.shape == (20, 30, 3)
    assert stored["b/small.jpg"].image == (source / "b/small.jpg").read_bytes()


def test_repeating_a_command_reads_no_image_and_knows_a_copy(source, tmp_path, data, monkeypatch):
    class_folders(source, a=5, b=5)
    (source / "a/empty.jpg").touch()
    first, before = tputrain("convert", input=source, data_dir=data).json, contents(data)
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copy)
    assert convert(str(copy), data).already_done
    monkeypatch.delattr(examine, "examine")
    assert tputrain("convert", input=source, data_dir=data).json == first | {"already_done": True}
    assert contents(data) == before


def test_a_folder_that_holds_something_else_is_refused_untouched(source, tmp_path, data):
    convert(class_folders(source, a=5, b=5), data)
    before = contents(data)
    assert tputrain("convert", input=source, data_dir=data, seed=1).refusal == "data_dir_not_empty"
    (source / "a/0.jpg").write_bytes(picture("edited"))
    assert tputrain("convert", input=source, data_dir=data).refusal == "data_dir_not_empty"
    assert contents(data) == before
    theirs = make(tmp_path / "theirs", "train-00000-of-00008")
    assert tputrain("convert", input=source, data_dir=theirs).refusal == "data_dir_not_empty"
    assert os.listdir(theirs) == ["train-00000-of-00008"]
    assert tputrain("convert", input=source, data_dir=source / "a/0.jpg").refusal == "not_a_folder"


@pytest.mark.parametrize(
    "names, flags, code",
    [
        (None, {}, "no_such_file"),
        ([], {}, "no_images"),
        (["1.jpg", "2.jpg"], {}, "no_class_folders"),
        (["train/1.jpg", "test/2.jpg"], {}, "no_class_folders"),
        (["train/a/1.jpg", "bus/1.jpg"], {}, "ambiguous_split_folder"),
        (["a/1.jpg", "a/2.jpg"], {}, "too_few_classes"),
        (["train/Cat/1.jpg", "val/cat/1.jpg"], {}, "similar_class_names"),
        (["a/1.jpg", "b/1.jpg"], {}, "one_image_per_class"),
        (["a/1.jpg", "b/1.jpg"], {"coarse_labels": True}, "inapplicable_flag"),
        ([], {"split": "80/30"}, "bad_flag_value"),
        ([], {"split": "x"}, "bad_flag_value"),
        ([], {"split": "120/-20"}, "bad_flag_value"),
        ([], {"split": "25/25/25/25"}, "bad_flag_value"),
    ],
)
def test_mistakes_exit_2_and_write_nothing(source, data, names, flags, code):
    if names is not None:
        source.mkdir()
        make(source, *names)
    assert tputrain("convert", input=source, data_dir=data, **flags).refusal == code
    assert not os.path.exists(data)


def test_class_names_set_the_order_or_name_numbered_folders(source, tmp_path, monkeypatch):
    names = tmp_path / "names.json"
    names.write_text(json.dumps(["dog", "owl", "cat"]))
    options = Convert(class_names=str(names), split="100")
    convert(make(source, "cat/1.jpg", "dog/1.jpg"), str(tmp_path / "named"), options)
    assert manifest.read(str(tmp_path / "named")).splits["train"].class_counts == [1, 0, 1]
    convert(make(tmp_path / "ids", "0/1.jpg", "2/1.jpg"), str(tmp_path / "numbered"), options)
    assert placed(tmp_path / "numbered") == {
        "0/1.jpg": ("train", "dog"),
        "2/1.jpg": ("train", "cat"),
    }
    with raises("label_out_of_range") as raised:
        convert(make(tmp_path / "ids", "3/1.jpg"), str(tmp_path / "no"), options)
    assert "3/1.jpg" in str(raised.value)
    monkeypatch.setattr(classes, "MAX_CLASSES", 2)
    with raises("too_many_classes"):
        convert(str(source), str(tmp_path / "no"), options)


@pytest.mark.both_stacks
@given(st.binary(max_size=300), st.lists(st.integers(0, 2**63 - 1)), st.floats(0, 9, width=32))
def test_tensorflow_parses_our_examples(content, numbers, weight):
    import tensorflow as tf

    encoded = tfrecord.example({"b": content, "i": numbers, "f": weight})
    features = tf.train.Example.FromString(encoded).features.feature
    assert list(features["b"].bytes_list.value) == [content]
    assert list(features["i"].int64_list.value) == numbers
    assert list(features["f"].float_list.value) == [weight]
