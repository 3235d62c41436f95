"""`inspect`, whose checks `preflight` makes too, and the preview."""

import collections
import csv
import io
import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from hparams.resolve import Choices
from input_pipeline.sources import findings
from tests import shards
from tests.conftest import tputrain
from tests.input_pipeline.test_decode import bmp
from tests.tputrain.second_run import folders
from tpu_utils.runtime import Device
from tputrain import cli
from tputrain.data import preview
from tputrain.data.inspection import inspect
from training import planning

MIXED = np.random.default_rng(0).integers(0, 3, 90).tolist()


def problems(folder, settings="", sample=False):
    """The problems that `inspect` finds, by their kinds."""
    report = inspect(shards.config(folder, settings), sample=sample)
    return {problem.kind: problem for problem in report.problems}


def test_counts_and_sizes_by_split_and_class(tmp_path, capsys):
    shards.converted(tmp_path, train=[[0, 1, 2], [2, 2]], validation=[[2, 1, 0]], test=[[0, 1, 2]])
    report = tputrain("inspect", data_dir=tmp_path).json
    assert (report["classes"], report["problems"]) == (["a", "b", "c"], [])
    assert report["splits"] == {"train": 5, "validation": 3, "test": 3}
    train = report["details"]["train"]
    assert train["class_counts"] == [1, 1, 3]
    assert (train["widths"], train["heights"]) == ([12] * 3, [8] * 3)
    assert cli.main(["inspect", f"--data_dir={tmp_path}"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["train", "5", "2", "12", "8"] in lines and ["c", "3", "1", "1"] in lines
    assert tputrain("inspect", data_dir=tmp_path / "gone").refusal == "no_data"


@pytest.mark.parametrize("mode", ["whole", "sample", "sample of much"])
def test_every_kind_of_problem_is_found(tmp_path, mode, monkeypatch):
    if mode == "sample of much":
        monkeypatch.setattr(findings, "_QUICK_BYTES", 0)
    train = shards.rows(sorted(MIXED))
    train[7]["image"] = train[7]["image"][:-40]
    shards.write(tmp_path / "train-0-of-2", train)
    shards.write(tmp_path / "val-0-of-1", [train[3], *shards.rows([1, 2, 3, 9], seed=100)])
    expected = {
        "damage": ("error", f"{tmp_path}/train-1-of-2"),
        "undecodable": ("error", f"{tmp_path}/train-0-of-2 .*: 7.$"),
        "label": ("error", f"Record 4 of {tmp_path}/val-0-of-1 .*label 9.* 0 to 3"),
        "empty_class": ("warning", "train .*: 3.$"),
        "sorted": ("warning", "train .* 2 times in 90 records.* 59 times"),
        "duplicate": (
            "warning",
            f"record 3 of {tmp_path}/train-0-of-2 and record 0 of {tmp_path}/val-0-of-1",
        ),
    }
    found = problems(tmp_path, "data.num_classes=4", mode != "whole")
    assert found.keys() == expected.keys()
    for kind, (severity, details) in expected.items():
        assert found[kind].severity == severity
        assert re.search(details, found[kind].message)


@pytest.mark.both_stacks
def test_a_bmp_that_only_pillow_decodes(tmp_path):
    rows, plain = shards.rows([0, 1, 0]), shards.picture(0, format="BMP")
    run_length = bmp(8, np.uint8([[2, 7, 0, 1]]), 2, palette=bytes(1024), compression=1)
    assert Image.open(io.BytesIO(run_length)).getpixel((1, 0)) == 7
    rows[1]["image"], rows[2]["image"] = plain, run_length
    shards.write(tmp_path / "train-0", rows)
    assert problems(tmp_path)["undecodable"].message.endswith(": 2.")


def test_a_setting_for_another_kind_of_data_is_warned_of(tmp_path, warned, logged):
    shards.converted(tmp_path, train=[[0, 1, 2]])
    shards.opened(tmp_path, "data.splits.train.tfds_split=train[:10%]")
    assert "unused_key" in warned and any("data.splits.train.tfds_split" in x for x in logged)


def test_a_class_to_a_file_is_sorted_but_a_rare_class_is_not(tmp_path):
    shards.converted(tmp_path / "by file", train=[[label] * 20 for label in range(3)])
    assert "sorted" in problems(tmp_path / "by file", sample=True)
    shards.converted(tmp_path / "rare", train=[([0] * 29 + [1, 2]) * 6], validation=[[0, 1, 2]])
    assert problems(tmp_path / "rare") == {}


def test_shards_are_compared_with_the_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "_QUICK_BYTES", 0)
    offsets = shards.converted(tmp_path, train=[[0, 1, 2]] * 18, validation=[[0, 1, 2]])
    unsampled = tmp_path / "train-00001-of-00018"
    whole = unsampled.read_bytes()
    shards.cut(unsampled, offsets[unsampled.name][2])
    damage = problems(tmp_path, sample=True)["damage"]
    assert f"{unsampled} has {unsampled.stat().st_size} bytes" in damage.message
    first, second = offsets[unsampled.name][1:3]  # Sound records in another order.
    unsampled.write_bytes(whole[first:second] + whole[:first] + whole[second:])
    assert problems(tmp_path, sample=True) == {}
    assert list(problems(tmp_path)) == ["checksum"]


@pytest.fixture
def with_table(tmp_path):
    """A converted folder of 30 images, one unreadable file and one excluded image."""
    photos = folders.draw_folder(tmp_path / "photos", per_class=10)
    (photos / "red/broken.png").write_bytes(b"no image")
    folders.draw(photos / "red/extra.png", "red", 999)
    folders.write_corrections(photos, [{"file": "red/extra.png", "exclude": "true"}])
    assert tputrain("convert", input=photos, data_dir=tmp_path / "data").json
    return tmp_path / "data"


def test_skipped_images_are_counted_while_the_table_is_intact(with_table):
    report = tputrain("inspect", data_dir=with_table).json
    assert (report["num_skipped"], report["problems"]) == (2, [])
    path = with_table / "images.parquet"
    path.write_bytes(path.read_bytes()[::-1])
    assert problems(with_table)["table"].severity == "warning"
    path.unlink()
    report = tputrain("inspect", data_dir=with_table).json
    assert report["num_skipped"] is None
    assert [problem["kind"] for problem in report["problems"]] == ["table"]


@pytest.mark.parametrize("sample", [False, True])
def test_the_table_shows_an_image_that_is_in_two_splits_as_other_bytes(tmp_path, sample):
    # `convert` keeps copies in one split, so the config's own splits must separate them.
    for name in ("train/red/0.png", "train/red/1.png"):
        folders.draw(tmp_path / "photos" / name, "red", 0)
    folders.resave(tmp_path / "photos/train/red/1.png")
    for seed, name in enumerate(["train/blue/0.png", "validation/blue/0.png"], 1):
        folders.draw(tmp_path / "photos" / name, "blue", seed)
    data = tmp_path / "data"
    assert tputrain("convert", input=tmp_path / "photos", data_dir=data, num_shards=3).json
    rows = pq.read_table(data / "images.parquet").to_pylist()
    one, other = [row["shard"] for row in rows if row["labels"] == ["red"]]
    settings = f"data.splits.train.files={one},data.splits.eval.files={other}"
    messages = [x.message for x in inspect(shards.config(data, settings), sample=sample).problems]
    assert any(f"record 0 of {data / one} and record 0 of {data / other}" in x for x in messages)
    (data / "images.parquet").unlink()
    assert "duplicate" not in problems(data, settings, sample=True)


def test_a_full_stop_in_a_path_does_not_end_the_message(tmp_path):
    folder = tmp_path / "St. Ives"
    shards.converted(folder, train=[[0, 1, 2]])
    assert str(folder) in problems(folder)["split"].message
    assert str(folder / "gone") in problems(folder / "gone")["unusable"].message


@pytest.fixture
def colours(tmp_path):
    """Each class is one pure colour, so that an image shows what it was mixed from."""
    records = []
    for label in MIXED:
        file = io.BytesIO()
        Image.new("RGB", (40, 30), ("red", "lime", "blue")[label]).save(file, "PNG")
        records.append({"image": file.getvalue(), "label": label})
    shards.write(tmp_path / "data/train.tfrecord", records)
    return tmp_path / "data"


def test_the_previews_labels_have_the_shares_that_its_pixels_show(colours):
    user = {"data.data_dir": str(colours), "data.augname": None, "train.batch_size": 12}
    user |= {"data.mixup_alpha": 1.0, "data.cutmix_alpha": 1.0}
    run = planning.make(Choices(user=user), Device("strategy"))
    tiles = list(preview.first_tiles(run.config, run.source, 1))
    assert len(tiles) == 32
    for tile in tiles:
        stated = np.zeros(3)
        for share, [label] in tile.shares:
            stated[label] += share
        np.testing.assert_allclose(tile.pixels.mean((0, 1)) / 255, stated, atol=0.003)
    kinds = collections.Counter(
        (len(tile.shares), len(np.unique(tile.pixels.reshape(-1, 3), axis=0))) for tile in tiles
    )
    assert set(kinds) == {(1, 1), (2, 1), (2, 2)}  # Pure, blended, and with a box pasted in.
    mixed = preview.Tile(tiles[0].pixels, [(0.704, [2]), (0.296, [0, 1])])
    assert preview.caption(mixed, "abc") == ["70% c (2)", "30% a (0), b (1)"]


@pytest.mark.slow
def test_the_preview_is_drawn_whatever_the_names(colours, tmp_path):
    (tmp_path / "names.json").write_text(json.dumps(["猫", "two\nlines", "long " * 400]))
    flags = {"data_dir": colours, "class_names": tmp_path / "names.json", "tpu_type": "v4-8"}
    outcome = tputrain("inspect", preview=tmp_path / "new/grid.png", **flags)
    page = Image.open(outcome.json["preview"])
    assert "mixup" in outcome.err and page.format == "PNG"
    assert {(255, 255, 255), (0, 0, 0)} < {colour for _, colour in page.getcolors(2**24)}
    assert tputrain("inspect", preview=tmp_path / "names.json", **flags).refusal == "bad_flag_value"


def test_saved_images_show_what_their_table_says_and_replace_only_their_own(colours, tmp_path):
    folder = tmp_path / "saved"
    folder.mkdir()
    (folder / "00001.png").write_bytes(b"the user's")
    preview.save(str(folder), [preview.Tile(np.zeros((4, 4, 3), np.uint8), [(1, [0])])] * 41, "a")
    hparams = "data.augname=None,data.mixup_alpha=1,data.cutmix_alpha=1"
    flags = {"data_dir": colours, "hparam_str": hparams, "image_size": 20, "preview_count": 40}
    assert tputrain("inspect", preview_dir=folder, **flags).json["preview_dir"] == str(folder)
    stated = collections.defaultdict(lambda: np.zeros(3))
    for row in csv.DictReader((folder / "augmented.csv").read_text("utf-8-sig").splitlines()):
        stated[row["file"]][int(row["label"])] += float(row["share"])
    assert len(stated) == 40 and any(shares.max() < 1 for shares in stated.values())
    assert {path.name for path in folder.glob("*.png")} == {*stated, "00001.png"}
    for name, shares in stated.items():
        pixels = np.asarray(Image.open(folder / name))
        assert pixels.shape == (20, 20, 3)
        np.testing.assert_allclose(pixels.mean((0, 1)) / 255, shares, atol=0.003)
    assert tputrain("inspect", preview_dir=folder / "00001.png", **flags).refusal == "not_a_folder"


def test_data_with_errors_gets_no_preview(tmp_path):
    rows = shards.rows([0, 1, 0])
    rows[1]["image"] = rows[1]["image"][:-40]
    shards.write(tmp_path / "data/train-0", rows)
    outcome = tputrain("inspect", data_dir=tmp_path / "data", preview=tmp_path / "grid.png")
    assert outcome.code == 2 and "preview_skipped" in outcome.warnings
    assert not (tmp_path / "grid.png").exists()
