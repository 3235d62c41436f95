"""An image is its pixels, and a data set is its table."""

import hashlib
import io
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

from tests.conftest import tputrain
from tests.tputrain.data.converting import (
    class_folders,
    image_table,
    labels_of,
    make,
    picture,
    records,
    splits_of,
)

pytestmark = pytest.mark.usefixtures("here")


def convert(*words, **flags):
    return tputrain("convert", *words, **{"input": "in", "data_dir": "d", **flags})


def splits_by_stem(folder):
    return {name.partition(".")[0]: split for name, split in splits_of(records(folder)).items()}


def retag(path):
    """Adds a comment, as a photo manager does, without encoding the pixels again."""
    content = path.read_bytes()
    path.write_bytes(content[:2] + b"\xff\xfe\x00\x06tags" + content[2:])


def save_as_png(path):
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", "an editor")
    Image.open(path).save(path.with_suffix(".png"), pnginfo=info)
    path.unlink()


def save_sideways(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path.with_suffix(".png"), exif=exif)
    path.unlink()


@pytest.mark.parametrize("change", [retag, save_as_png, save_sideways])
@pytest.mark.parametrize(
    "flags", [pytest.param({}, marks=pytest.mark.slow), {"max_side": 6}], ids=["whole", "shrunk"]
)
def test_the_same_pixels_keep_their_split(change, flags):
    class_folders("in", a=10, b=10)
    convert(**flags)
    before = splits_by_stem("d")
    for path in list(Path("in").rglob("*.jpg")):
        change(path)
    assert convert("--extend", **flags).json["added"] == {}
    assert convert(data_dir="new", **flags).json and splits_by_stem("new") == before
    # Another seed would split them otherwise, were they not known.
    assert convert("--overwrite", seed=5, **flags).json and splits_by_stem("d") == before


def test_renamed_images_keep_their_split_and_only_resplit_moves_them():
    class_folders("in", a=15, b=15)
    convert()
    before = {record.image: record.split for record in records("d").values()}
    for path in list(Path("in").rglob("*.jpg")):
        path.rename(path.with_stem(str(14 - int(path.stem)) + "x"))
    convert("--overwrite", seed=1)
    assert {record.image: record.split for record in records("d").values()} == before
    convert("--overwrite", "--resplit", seed=1)
    after = {record.image: record.split for record in records("d").values()}
    assert after != before and after.keys() == before.keys()


@pytest.mark.parametrize("split", ["80/20", "60/20/20"])
def test_a_new_folder_moves_about_one_image_for_each_that_was_added(split):
    class_folders("in", a=50, b=50)
    convert(split=split)
    make("in", "a/new1.jpg", "a/new2.jpg", "a/new3.jpg", "b/new4.jpg")
    convert(split=split, data_dir="new")
    assert len(splits_of(records("d")).items() - splits_of(records("new")).items()) <= 4


def test_an_image_that_leaves_the_input_comes_back_to_its_split():
    class_folders("in", a=10, b=10)
    convert()
    before = splits_of(records("d"))
    shutil.copytree("in", "all")
    gone = [name for name, split in before.items() if split == "train"][:8]
    for name in gone:
        Path("in", name).unlink()
    convert("--overwrite")
    assert records("d").keys() == before.keys() - gone
    assert {image_table("d")[name]["last_split"] for name in gone} == {"train"}
    convert("--overwrite", input="all", seed=3)
    assert splits_of(records("d")) == before


def test_an_image_that_is_absent_from_an_extension_is_not_removed():
    class_folders("in", a=5, b=5)
    convert()
    before = records("d")
    Path("in/a/0.jpg").unlink()
    make("in", "b/new.jpg")
    assert convert("--extend").json["removed"] == 0
    assert records("d").keys() - before.keys() == {"b/new.jpg"}
    assert records("d").items() > before.items()


@pytest.mark.both_stacks
def test_the_table_describes_the_records_as_tensorflow_reads_them():
    import tensorflow as tf

    make("in", *(f"{i}.jpg" for i in range(19)), "no row.jpg")
    make("in", "19.jpg", size=(40, 20))
    Path("in/20.jpg").write_text("no image")
    shutil.copy("in/0.jpg", "in/21.jpg")
    retag(Path("in/21.jpg"))
    rows = [f"{i}.jpg,{['x', 'y', 'x|y'][i % 3]},p{i // 2},{1 + i / 4}" for i in range(22)]
    Path("t.csv").write_text("\n".join(["file,label,group,sample_weight", *rows]))
    convert(labels="t.csv", max_side=16, split="60/20/20", num_shards=3)

    table = image_table("d")
    in_shards = []
    for split, entry in json.loads(Path("d/manifest.json").read_text())["splits"].items():
        for shard in entry["shards"]:
            for record in tf.compat.v1.io.tf_record_iterator(f"d/{shard['name']}"):
                features = tf.train.Example.FromString(record).features.feature
                name = features["image/filename"].bytes_list.value[0].decode()
                image = Image.open(io.BytesIO(features["image/encoded"].bytes_list.value[0]))
                expected = {
                    "split": split,
                    "labels": ["xy"[x - 1] for x in features["image/class/label"].int64_list.value],
                    "group": f"p{int(name[:-4]) // 2}",
                    "weight": features["image/class/weight"].float_list.value[0],
                    "width": image.width,
                    "height": image.height,
                    "file_digest": hashlib.sha256(Path("in", name).read_bytes()).hexdigest()[:16],
                    "shard": shard["name"],
                    "skipped": None,
                }
                assert {key: table[name][key] for key in expected} == expected
                in_shards.append(name)
    assert list(table)[:21] == in_shards and table["19.jpg"]["width"] == 16
    assert len({table[name]["pixel_digest"] for name in in_shards}) == 20
    assert table["0.jpg"]["pixel_digest"] == table["21.jpg"]["pixel_digest"]
    assert sorted(list(table)[21:]) == ["20.jpg", "no row.jpg"]
    for name in ("20.jpg", "no row.jpg"):
        assert table[name]["skipped"] and table[name]["split"] is table[name]["shard"] is None


def test_an_extension_relabels_an_image_that_was_moved_to_another_class():
    class_folders("in", a=10, b=10)
    convert()
    before = records("d")
    Path("in/a/3.jpg").rename("in/b/moved.jpg")
    done = convert("--extend").json
    assert (done["added"], done["relabelled"]) == ({}, 1)
    assert labels_of(records("d")) == labels_of(before) | {"a/3.jpg": "b"}
    assert splits_of(records("d")) == splits_of(before)
    assert records("d")["a/3.jpg"].image == picture("a/3.jpg")
