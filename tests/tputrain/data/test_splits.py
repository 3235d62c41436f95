"""No image, and nothing that is nearly the same image, lies on both sides of a split."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.conftest import tputrain
from tests.tputrain.data.converting import crossing, image_table, make, records, splits_of
from tputrain.data import near_duplicates, shapes

pytestmark = pytest.mark.usefixtures("here")


def convert(*words, **flags):
    return tputrain("convert", *words, **{"input": "in", "data_dir": "d", **flags})


def draw_scenes(folder, exposures, count=20):
    """Writes CLASS/SCENE_EXPOSURE.jpg. A scene's exposures differ only in brightness and noise."""
    for scene in range(count):
        pattern = np.random.default_rng(scene).integers(40, 170, (8, 8), np.uint8)
        pixels = np.asarray(Image.fromarray(pattern).resize((48, 48), Image.Resampling.BICUBIC))
        for exposure in exposures:
            noise = np.random.default_rng([scene, exposure]).normal(0, 2, pixels.shape)
            path = Path(folder, "ab"[scene % 2], f"{scene}_{exposure}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((pixels * (0.7 + 0.15 * exposure) + noise).astype(np.uint8)).save(path)


def scene_of(name):
    return name.partition("_")[0]


def test_near_duplicates_stay_together():
    draw_scenes("in", range(3))
    done = convert().json
    assert done["splits"] == {"train": 48, "validation": 12} and done["num_near_duplicates"] == 60
    assert not crossing(records("d"), scene_of)
    assert len({row["group"] for row in image_table("d").values()}) == 20


def test_a_later_exposure_joins_its_scene_though_that_is_not_in_the_input():
    draw_scenes("in", [0])
    convert()
    draw_scenes("later", [2])
    assert convert("--extend", input="later", seed=1).json["added"] == {
        "train": 16,
        "validation": 4,
    }
    assert not crossing(records("d"), scene_of)


def test_above_the_limit_it_says_that_they_were_not_looked_for(monkeypatch):
    draw_scenes("in", range(3))
    monkeypatch.setattr(near_duplicates, "MAX_IMAGES", 60)
    assert convert(data_dir="within").warnings == []
    monkeypatch.setattr(near_duplicates, "MAX_IMAGES", 59)
    outcome = convert()
    assert outcome.warnings == ["near_duplicates_not_checked"]
    assert outcome.json.get("num_near_duplicates") is None and crossing(records("d"), scene_of)


def draw_digits(folder, per_class, side):
    rng = np.random.default_rng(0)
    for digit in "0178":
        Path(folder, digit).mkdir(parents=True)
        for number in range(per_class):
            image = Image.new("L", (side, side))
            centre = side / 2 + rng.uniform(-1.5, 1.5, 2)
            size = rng.uniform(0.7, 0.9) * side
            ImageDraw.Draw(image).text(tuple(centre), digit, 255, font_size=size, anchor="mm")
            turned = image.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR)
            turned.save(Path(folder, digit, f"{number}.png"))


@pytest.mark.parametrize("per_class", [50, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("draw", [shapes.draw_folder, draw_digits])
def test_drawings_and_digits_split_at_the_asked_shares(draw, per_class):
    draw("in", per_class=per_class, side=28)
    classes = convert(split="60/20/20").json["classes"]
    found = [(row["split"], *row["labels"]) for row in image_table("d").values()]
    slack = max(4, 0.03 * per_class)  # A split takes a group of look-alikes whole.
    for name in classes:
        for split in ("validation", "test"):
            assert abs(found.count((split, name)) - 0.2 * per_class) <= slack


def given_splits():
    make("in", *(f"{s}/{c}/{i}.jpg" for s in ("train", "val") for c in "ab" for i in range(2)))


def test_a_first_conversion_drops_the_training_copy():
    given_splits()
    Image.open("in/val/a/0.jpg").save("in/train/a/copy.png")
    outcome = convert()
    assert outcome.warnings == ["duplicates_across_splits"]
    assert [entry["path"] for entry in outcome.json["skipped"]] == ["train/a/copy.png"]
    assert outcome.json["splits"] == {"train": 4, "validation": 4}


@pytest.mark.parametrize("again", ["--extend", "--overwrite"])
def test_later_the_image_that_the_table_has_wins(again):
    given_splits()
    convert()
    before = records("d")
    shutil.copy("in/train/a/0.jpg", "in/val/a/copy.jpg")
    shutil.copy("in/val/b/0.jpg", "in/train/b/copy.jpg")
    Path("in/train/b/1.jpg").rename("in/val/b/moved.jpg")
    skipped = {entry["path"] for entry in convert(again).json["skipped"]}
    assert skipped == {"val/a/copy.jpg", "train/b/copy.jpg"}
    assert sorted(records("d").values()) == sorted(before.values())


@pytest.mark.parametrize("again", ["--extend", "--overwrite"])
def test_a_new_image_that_links_two_splits_goes_to_train(again):
    make("in", *(f"{'ab'[i % 2]}/{i}.jpg" for i in range(20)))
    convert(split="20/80")
    before = splits_of(records("d"))
    trained = [name for name, split in before.items() if split == "train"]
    held_out = [name for name, split in before.items() if split == "validation"]
    make("in", "a/link.jpg", "a/beside.jpg")
    rows = [
        f"{trained[0]},p",
        f"{held_out[0]},p",
        "a/link.jpg,p",
        f"{held_out[1]},q",
        "a/beside.jpg,q",
    ]
    Path("g.csv").write_text("\n".join(["file,group", *rows]))
    assert convert(again, groups="g.csv").json
    assert splits_of(records("d")) == before | {"a/link.jpg": "train", "a/beside.jpg": "validation"}


@pytest.mark.slow
def test_few_validation_tiles_are_in_train(real_data):
    root = real_data("tiles") / "tiles"
    with open(root / "tiles.csv") as file:
        tiles = {row["file"].removeprefix("known/"): row["tile"] for row in csv.DictReader(file)}
    done = convert(input=root / "known").json
    splits = splits_of(records("d"))
    trained = {tiles[name] for name, split in splits.items() if split == "train"}
    are_seen = [tiles[name] in trained for name, split in splits.items() if split == "validation"]
    assert np.mean(are_seen) <= 0.45
    assert done["splits"]["validation"] / len(splits) == pytest.approx(0.2, abs=0.03)


@pytest.mark.slow
def test_few_flowers_are_grouped(real_data):
    convert(input=real_data("flowers") / "flowers")
    assert np.mean([row["group"] is not None for row in image_table("d").values()]) < 0.03
