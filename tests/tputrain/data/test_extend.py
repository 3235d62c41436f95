"""`convert --extend`, raw records, and images without labels."""

import collections
import csv
import json
import os
import shutil
import time

import numpy as np
import pytest
from PIL import Image

from hparams import make_config
from input_pipeline import manifest, sources
from input_pipeline.sources import digests
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, raises, start, tputrain
from tests.tputrain.data.converting import (
    class_folders,
    contents,
    image_table,
    make,
    picture,
    records,
)
from tputrain.api.requests import Convert
from tputrain.data.convert import write
from tputrain.data.convert.pipeline import convert

TOY = {"model_name": "toy", "image_size": 16, "batch_size": 8, "engine": "strategy"}


@pytest.fixture
def data(tmp_path):
    convert(class_folders(tmp_path / "photos", cat=10, dog=10), str(tmp_path / "data"))
    return tmp_path / "data"


def extend(source, data, **flags):
    return convert(str(source), str(data), Convert(extend=True, **flags))


def table(folder, rows, header="file,label,group"):
    make(folder, *(row.split(",")[0] for row in rows))
    (folder / "labels.csv").write_text("\n".join([header, *rows]))
    return {"labels": str(folder / "labels.csv")}


def opened(data):
    return sources.open_source(
        make_config("toy", f"data.data_dir={data},data.num_classes=None,data.multiclass=None")
    )


def deep(folder, name, white):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    values = np.linspace(0, white, 64).reshape(8, 8).astype(np.uint16)
    Image.fromarray(values).save(folder / name)
    return values


def test_splits_ids_and_shards_stay(data, tmp_path):
    before, files = records(data), contents(data)
    class_folders(tmp_path / "photos", ant=5, cat=15)
    (tmp_path / "photos/dog/0.jpg").rename(tmp_path / "photos/dog/renamed.jpg")
    done = tputrain("convert", "--extend", input=tmp_path / "photos", data_dir=data).json
    assert done["classes"] == ["cat", "dog", "ant"] and done["added_classes"] == ["ant"]
    assert done["added"] == {"train": 8, "validation": 2}
    assert done["splits"] == {"train": 24, "validation": 6}
    after = records(data)
    assert after.items() > before.items() and after["ant/3.jpg"].classes == ["ant"]
    changed = {name for name, content in files.items() if contents(data)[name] != content}
    assert changed == {"manifest.json", "images.parquet"}
    source = opened(data)
    for split in (source.train, source.eval):
        stored = digests.of_split(source, split).values.tolist()
        assert stored == [
            int(value) for s in split.shards for value in digests._of_records(s.path, source.format)
        ]
    files = contents(data)
    assert extend(tmp_path / "photos", data).already_done and contents(data) == files
    outcome = tputrain("convert", input=tmp_path / "photos", data_dir=data)
    assert outcome.refusal == "data_dir_not_empty" and outcome.error.rstrip().endswith("--extend")


def test_a_dry_run_shows_where_the_new_images_would_go(data, tmp_path):
    files, flags = contents(data), {"input": class_folders(tmp_path / "photos", ant=5)}
    shown = tputrain("convert", "--extend", "--dry_run", data_dir=data, **flags).json
    assert (shown["added"], shown["added_classes"]) == ({"train": 4, "validation": 1}, ["ant"])
    assert contents(data) == files
    extend(flags["input"], data)
    assert {x["file"]: x["split"] for x in shown["samples"]} == {
        name: record.split for name, record in records(data).items() if name.startswith("ant/")
    }


def test_extensions_are_taken_back_as_the_message_says(data, tmp_path, logged):
    before, clean = records(data), shutil.copytree(data, tmp_path / "clean")
    for name in ("ant", "bee"):
        extend(class_folders(tmp_path / name, **{name: 10}), data)
    kept = next(x for x in logged if x.startswith("To take")).split()[-3]
    shutil.copy(kept, data / "manifest.json")
    assert records(data) == before and tputrain("inspect", data_dir=data).json["problems"] == []
    for folder in (data, clean):
        extend(class_folders(tmp_path / "right", ant=3), folder)
    assert contents(data) == contents(clean)


def test_images_that_come_one_at_a_time_reach_validation(data, tmp_path):
    for n in range(5):
        done = extend(make(tmp_path / f"day{n}", f"cat/day{n}.jpg"), data)
    assert done.splits == {"train": 20, "validation": 5} and done.classes == ["cat", "dog"]


def test_groups_stay_together(tmp_path):
    data, old, new = (tmp_path / name for name in ("data", "old", "new"))
    flags = table(old, [f"{n}.jpg,{'ab'[n % 2]},p{n // 2}" for n in range(20)])
    convert(str(old), str(data), Convert(split="50/50", **flags))
    extend(new, data, **table(new, [f"x{n}.jpg,a,p{n}" for n in range(10)]))
    found = records(data)
    assert [found[f"x{n}.jpg"].split for n in range(10)] == [
        found[f"{2 * n}.jpg"].split for n in range(10)
    ]


def test_own_splits_are_kept_unless_a_group_would_cross_them(tmp_path, warned, logged):
    data, old, new, header = (
        tmp_path / "data",
        tmp_path / "a",
        tmp_path / "b",
        "file,label,split,group",
    )
    convert(
        str(old), str(data), Convert(**table(old, ["1.jpg,a,train,p", "2.jpg,b,val,q"], header))
    )
    rows = ["3.jpg,a,test,p", "4.jpg,b,val,q", "5.jpg,b,test,r"]
    done = extend(new, data, **table(new, rows, header))
    assert done.added == {"train": 1, "validation": 1, "test": 1}
    assert records(data)["3.jpg"].split == "train"
    assert "splits_kept" in warned and any("such as 3.jpg" in x for x in logged)


def test_edited_and_relabelled_images(data, tmp_path, warned, logged):
    held_out = [name for name, record in records(data).items() if record.split == "validation"]
    for name in held_out:
        (tmp_path / "photos" / name).write_bytes(picture(f"edited {name}"))
    moved = next(f"cat/{n}.jpg" for n in range(10) if f"cat/{n}.jpg" not in held_out)
    (tmp_path / "photos" / moved).rename(tmp_path / "photos/dog/was-cat.jpg")
    done = extend(tmp_path / "photos", data)
    assert (done.added, done.relabelled) == ({"validation": 4}, 1)
    row = image_table(data)[moved]
    assert (row["split"], row["labels"]) == ("train", ["dog"])
    assert warned == ["images_changed"] and any("4 new image(s)" in x for x in logged)


def test_a_renamed_class_keeps_its_id_and_a_misspelt_one_is_refused(data, tmp_path):
    written = json.loads((data / "manifest.json").read_text())
    (data / "manifest.json").write_text(json.dumps(written | {"class_names": ["Katze", "Hund"]}))
    done = extend(make(tmp_path / "new", "dog/a.jpg", "Katze/b.jpg", "bee/c.jpg"), data)
    assert done.classes == ["Katze", "Hund", "bee"]
    found = records(data)
    assert (found["dog/a.jpg"].classes, found["Katze/b.jpg"].classes) == (["Hund"], ["Katze"])
    with raises("similar_class_names"):
        extend(make(tmp_path / "more", "hund/d.jpg"), data)


def test_ids_mean_what_they_meant(tmp_path):
    data, old, new = (tmp_path / name for name in ("data", "old", "new"))
    convert(str(old), str(data), Convert(**table(old, [f"{n}.jpg,{n % 2}," for n in range(10)])))
    assert extend(new, data, **table(new, ["a.jpg,3,", "b.jpg,1,"])).classes == list("0123")
    assert [records(data)[name].classes for name in ("a.jpg", "b.jpg")] == [["3"], ["1"]]


def test_labels_that_mean_something_else_are_refused(tmp_path):
    data, folder = tmp_path / "data", tmp_path / "in"
    convert(
        str(folder), str(data), Convert(**table(folder, [f"{n}.jpg,{n % 2}," for n in range(10)]))
    )
    flags = table(folder, [f"{n}.jpg,{1 - n % 2}," for n in range(12)])
    with raises("labels_changed") as raised:
        extend(folder, data, **flags)
    assert "10 of the 10" in str(raised.value)
    (tmp_path / "names.txt").write_text("cat\ndog")
    with raises("class_ids_changed"):
        extend(folder, data, class_names=str(tmp_path / "names.txt"), **flags)


def test_a_single_label_run_does_not_get_multi_label_images(data, tmp_path):
    extend(
        tmp_path / "new", data, **table(tmp_path / "new", ["x.jpg,cat|dog,val"], "file,label,split")
    )
    config = make_config("toy", f"data.data_dir={data},data.num_classes=2,data.multiclass=false")
    then, now = sources.open_source(config, train=False), opened(data)
    assert (then.eval.num_examples, then.format.max_labels) == (4, 1)
    assert (now.eval.num_examples, now.format.max_labels) == (5, 2)


@pytest.mark.slow
@pytest.mark.parametrize("new_files", [1, 4, 9, 20])
def test_sigkill_leaves_the_old_folder_or_the_new(data, tmp_path, new_files):
    new = class_folders(tmp_path / "new", size=(96, 96), bee=100, ant=100)
    clean, count = shutil.copytree(data, tmp_path / "clean"), len(contents(data)) + new_files
    extend(new, clean, num_shards=32)
    states = [records(data), records(clean)]
    process = start("convert", "--extend", input=new, data_dir=data, num_shards=32)
    while process.poll() is None and len(os.listdir(data)) < count:
        time.sleep(0.001)
    process.kill()
    process.communicate()
    assert records(data) in states
    extend(new, data, num_shards=32)
    assert records(data) == states[1]


def test_the_pixel_scale_and_the_size_stay(tmp_path):
    data, old, new = (tmp_path / name for name in ("data", "old", "new"))
    for n, name in enumerate(("a/0.png", "b/0.png")):
        deep(old, name, 4000 + n)
    convert(str(old), str(data), Convert(split="100", max_side=8))
    values = deep(new, "a/dim.png", 1000)
    make(new, "b/large.jpg", size=(32, 16))
    assert extend(new, data).pixel_range == [0, 4095]
    assert np.array_equal(records(data)["a/dim.png"].pixels, np.rint(values / 4095 * 255))
    assert records(data)["b/large.jpg"].pixels.shape == (4, 8, 3)
    deep(new, "a/bright.png", 60000)
    with raises("pixel_range_mismatch") as raised:
        extend(new, data)
    assert "a/bright.png" in str(raised.value)
    assert "0 to 60000" in str(raised.value)
    with raises("pixel_range_mismatch") as raised:
        extend(new, data, pixel_range="0,65535")
    assert "--pixel_range=0,4095" in str(raised.value)
    assert extend(new, data, pixel_range="0,4095").added == {"train": 1}


def test_the_scale_of_floats_is_not_applied_to_bytes(tmp_path):
    floats = np.random.default_rng(0).random((4, 6, 6))
    pixels = np.random.default_rng(1).integers(0, 256, (2, 6, 6), np.uint8)
    np.savez(tmp_path / "a.npz", x=floats, y=[0, 1, 0, 1])
    np.savez(tmp_path / "b.npz", x_train=pixels, y_train=[0, 1])
    convert(str(tmp_path / "a.npz"), str(tmp_path / "data"), Convert(split="100"))
    extend(tmp_path / "b.npz", tmp_path / "data")
    assert any(np.array_equal(x.pixels, pixels[1]) for x in records(tmp_path / "data").values())
    assert manifest.read(str(tmp_path / "data")).pixel_range is None


@pytest.mark.parametrize("release", ["a28edab", pytest.param("format-2", marks=pytest.mark.slow)])
def test_an_older_folder_is_extended_with_a_warning(release, tmp_path, warned, logged):
    shutil.copytree(ROOT / "tests/released" / release, tmp_path, dirs_exist_ok=True)
    before = records(tmp_path / "data")
    make(tmp_path / "images", "train/blob/0.jpg", "validation/cross/new.jpg")
    done = extend(tmp_path / "images", tmp_path / "data")
    assert done.added == {"train": 1, "validation": 1} and done.classes[4:] == ["blob"]
    assert records(tmp_path / "data").items() > before.items()
    assert json.loads((tmp_path / "data/manifest.json").read_text())["format_version"] == 4
    scores = tputrain("eval", data_dir=tmp_path / "data", model_dir=tmp_path / "run").json
    then = json.loads((tmp_path / "answers.json").read_text())["eval"]["json"]
    assert scores["loss"] == pytest.approx(then["loss"], abs=1e-4)
    assert warned.count("old_conversion") == 1
    [warning] = [x for x in logged if "--max_side" in x]
    assert "groups" in warning and ("pixel scale" in warning) == (release == "a28edab")


def test_a_folder_of_version_3_opens_and_is_extended(tmp_path, warned):
    data = shutil.copytree(ROOT / "tests/released/manifest-3", tmp_path / "data")
    assert tputrain("inspect", data_dir=data).json["problems"] == []
    before, source = records(data), opened(data)
    assert source.class_names == ("a", "b", "c") and source.format.raw_shape == (10, 12, 3)
    assert (source.train.num_examples, source.eval.num_examples) == (6, 6)
    extend(
        tmp_path / "new", data, **table(tmp_path / "new", [f"x{n}.jpg,c,p{n}" for n in range(4)])
    )
    after = records(data)
    assert [after[f"x{n}.jpg"].split for n in range(4)] == [
        before[f"{2 * n}.jpg"].split for n in range(4)
    ]
    assert "old_conversion" not in warned


def test_an_older_folders_groups_come_from_its_images(tmp_path):
    data = shutil.copytree(ROOT / "tests/released/format-1/data", tmp_path / "data")
    before = list(records(data).items())
    rows = [f"{k}{n}.png,{r.classes[0]},g{n}" for n, (_, r) in enumerate(before) for k in "on"]
    flags = table(tmp_path / "new", rows)
    for n, (_, record) in enumerate(before):
        (tmp_path / f"new/o{n}.png").write_bytes(record.image)
    extend(tmp_path / "new", data, **flags)
    after = records(data)
    assert [after[f"n{n}.png"].split for n in range(32)] == [r.split for _, r in before]


def test_an_interrupted_extension_changes_nothing(data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before, clean = records(data), shutil.copytree(data, tmp_path / "clean")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(write, "_with_table", interrupt)
        extend(class_folders(tmp_path / "first", ant=12), data)
    assert records(data) == before and opened(data).train.num_examples == 16
    for folder in (data, clean):
        extend(class_folders(tmp_path / "second", bee=3), folder)
    assert contents(data) == contents(clean)


@pytest.mark.slow
def test_a_folder_in_a_bucket(data, tmp_path, gcs):  # noqa: F811
    convert(str(tmp_path / "photos"), gcs.url("data"))
    before = dict(gcs.objects)
    new = class_folders(tmp_path / "new", ant=5)
    gcs.fail("validation-part2", status=400)
    with raises("storage_request_failed"):
        extend(new, gcs.url("data"))
    assert gcs.objects.items() >= before.items()
    gcs.fail("validation-part2", status=503)
    for folder in (gcs.url("data"), data):
        extend(new, folder)
    assert gcs.objects == {f"data/{name}": content for name, content in contents(data).items()}


def test_only_a_whole_conversion_is_extended(data, tmp_path):
    with raises("nothing_to_extend"):
        extend(tmp_path / "photos", tmp_path / "nothing")
    (data / "train-00002-of-00008").write_bytes(b"")
    with raises("damaged_data"):
        extend(tmp_path / "photos", data)


def test_overwrite_leaves_only_the_new_conversion_and_others_files(data, tmp_path):
    new = class_folders(tmp_path / "new", ant=5, bee=5)
    extend(new, data)
    added = {name: record for name, record in records(data).items() if name[:3] in ("ant", "bee")}
    (data / "notes.txt").write_text("mine")
    convert(new, str(data), Convert(overwrite=True))
    convert(new, str(tmp_path / "clean"))
    assert records(data) == added and (data / "notes.txt").read_text() == "mine"
    assert contents(data).keys() == {*contents(tmp_path / "clean"), "notes.txt"}


def test_every_host_gets_its_share_of_each_part(tmp_path):
    convert(class_folders(tmp_path / "old", a=50, b=50), str(tmp_path / "data"))
    extend(class_folders(tmp_path / "new", c=20), tmp_path / "data")
    split = opened(tmp_path / "data").train
    shares = [[(s.path, n) for s in split.host_shards(h, 16) for n in s.records] for h in range(16)]
    assert {len(share) for share in shares} == {6} and len({*sum(shares, [])}) == 96


@pytest.mark.slow
def test_a_run_on_a_folder_that_grows(data, tmp_path):
    run = {"model_dir": tmp_path / "run", "engine": "strategy"}
    first = tputrain("train", data_dir=data, epochs=1, **TOY | run).json["eval"]
    extend(class_folders(tmp_path / "more", dog=20), data)
    grown = tputrain("eval", **run).json
    assert (first["num_examples"], grown["num_examples"], grown["num_seen"]) == (4, 6, 0)

    extend(class_folders(tmp_path / "new", ant=10), data)
    later = tputrain("eval", **run)
    assert later.json | {"warnings": []} == grown | {"warnings": []}
    assert "data_extended" in later.warnings and "(ant)" in later.err
    refused = tputrain("train", epochs=2, **run)
    assert refused.refusal == "data_extended" and "--init_from" in refused.error
    offered = refused.error.split("--hparam_str='")[1].split("'")[0]
    resumed = tputrain("train", epochs=2, hparam_str=offered, **run)
    assert resumed.json["eval"]["num_examples"] == 6
    assert "training_images_changed" in resumed.warnings and "8 are new" in resumed.err
    best = json.loads((tmp_path / "run/archive/best.json").read_text())
    assert best["num_examples"] == 6


def test_raw_records(tmp_path):
    photos, data = class_folders(tmp_path / "photos", a=5, b=5), tmp_path / "data"
    Image.new("L", (12, 10), 77).save(tmp_path / "photos/a/grey.png")
    convert(photos, str(data), Convert(record_format="raw"))
    extend(make(tmp_path / "photos", "b/new.jpg"), data)
    for name, record in records(data).items():
        assert record.image == Image.open(tmp_path / "photos" / name).convert("RGB").tobytes()
    assert opened(data).format.raw_shape == (10, 12, 3)
    assert tputrain("inspect", data_dir=data).json["problems"] == []
    make(tmp_path / "photos", "b/wide.jpg", size=(20, 10))
    with raises("mixed_image_sizes") as raised:
        extend(photos, data)
    assert "b/wide.jpg is 20x10" in str(raised.value)
    assert "12x10" in str(raised.value)
    with raises("mixed_image_sizes") as raised:
        convert(photos, str(tmp_path / "other"), Convert(record_format="raw"))
    assert "b/wide.jpg is 20x10 and a/0.jpg is 12x10" in str(raised.value)


@pytest.fixture
def partly_labelled(tmp_path):
    """Converted multi-label data, in which half of the images have no label."""
    marks = ["0,0", "0,0", "1,0", "0,1"]
    flags = table(tmp_path / "in", [f"{n}.jpg,{marks[n % 4]}" for n in range(40)], "file,a,b")
    data = tmp_path / "data"
    convert(str(tmp_path / "in"), str(data), Convert(**flags))
    return data


def test_images_without_labels_are_split_like_a_class(partly_labelled):
    data = partly_labelled
    held_out = [r for r in records(data).values() if r.split == "validation"]
    assert collections.Counter(tuple(r.classes) for r in held_out) == {(): 4, ("a",): 2, ("b",): 2}
    found = tputrain("inspect", data_dir=data).json
    assert found["problems"] == [] and found["splits"] == {"train": 32, "validation": 8}


@pytest.mark.slow
def test_images_without_labels_are_trained_on_and_scored(partly_labelled, tmp_path):
    data = partly_labelled
    run = {"model_dir": tmp_path / "run", "engine": "strategy"}
    scores = tputrain("train", data_dir=data, epochs=1, **TOY | run).json["eval"]
    assert scores["num_examples"] == 8 and 0 < scores["global_ap"] <= 1

    none = table(tmp_path / "none", ["x.jpg,0,0,test", "y.jpg,1,0,train"], "file,a,b,split")
    extend(tmp_path / "none", data, **none)
    for split in ("validation", "test"):
        assert tputrain("report", split=split, model_dir=run["model_dir"]).json
        # The page shows mistakes, and an image that is rightly given no label is not one.
        assert tputrain("eval", split=split, csv=tmp_path / "answers.csv", **run).json
        rows = csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines())
        wrong = [row for row in rows if not row["label"] and row["correct"].lower() == "false"]
        assert (tmp_path / "run/report.html").read_text().count("labelled nothing") == len(wrong)
    scores = tputrain("eval", split="test", **run).json
    assert scores["num_examples"] == 1 and scores["loss"] > 0
    assert scores.get("global_ap") is None and scores["balanced_accuracy"] is None
