"""The `audit` command, and `convert` taking its files back."""

import csv
import html
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from tests import shards
from tests.conftest import tputrain
from tests.tputrain.data.test_audit_checks import scene
from tputrain.api.results import Audited
from tputrain.commands.audit import describe

CLASSES = ["=1+1", '<img src=x onerror="alert(1)">']
COPIES = {
    "small": lambda image: image.resize((image.width // 2, image.height // 2)),
    "bright": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "coarse": lambda image: image,  # Saved at a low quality.
}


def save_copy(kind, image, path):
    COPIES[kind](image).save(path, "JPEG", quality=25 if kind == "coarse" else 90)


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def files(images):
    return [image["file"] for image in images]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Three copies of training images in validation and one in test, and some spoilt images."""
    root = tmp_path_factory.mktemp("planted")
    train, validation, test = (root / "images" / name for name in ("train", "validation", "test"))
    for number, folder in enumerate([train] * 20 + [validation] * 4 + [test] * 2):
        (folder / CLASSES[number % 2]).mkdir(parents=True, exist_ok=True)
        scene(number, (400, 300)).save(folder / CLASSES[number % 2] / f"{number}.png")
    for number, kind in enumerate(COPIES):
        save_copy(kind, scene(number, (400, 300)), validation / CLASSES[0] / f"{kind},'é.jpg")
    shutil.copy(train / CLASSES[1] / "3.png", test / CLASSES[1] / "same.png")
    shutil.copy(validation / CLASSES[0] / "20.png", test / CLASSES[0] / "unseen.png")
    Image.new("RGB", (30, 30), "red").save(train / CLASSES[0] / "red.png")
    Image.new("RGB", (30, 30), "blue").save(validation / CLASSES[0] / "blue.png")
    scene(50).point(lambda level: level // 8).save(train / CLASSES[0] / "dark.png")
    scene(51).filter(ImageFilter.GaussianBlur(3)).save(train / CLASSES[0] / "blurred.png")
    assert tputrain("convert", input=root / "images", data_dir=root / "data").json
    return root, tputrain("audit", data_dir=root / "data", output=root / "audit").json


@pytest.mark.both_stacks
def test_without_a_model_it_finds_copies_and_spoilt_images(planted):
    _, found = planted

    def stems(images):
        return sorted(re.search(r"(\w+)(,'é)?\.\w+$", name)[1] for name in files(images))

    assert found["splits"] == {"train": 23, "validation": 8, "test": 4}
    assert (found["num_leaked"], found["num_eval_images"]) == (4, 12)
    sets = [(stems(each["images"]), each["num_leaked"]) for each in found["near_duplicates"]]
    leaks = [["0", "small"], ["1", "bright"], ["2", "coarse"], ["3", "same"]]
    assert sorted(sets[:4]) == [(pair, 1) for pair in leaks] and sets[4:] == [(["20", "unseen"], 0)]
    spoilt = [stems(found[kind]) for kind in ("blank", "dark", "blurred")]
    assert spoilt == [["blue", "red"], ["dark"], ["blurred"]]
    assert found["suspect_labels"] is found["probe_accuracy"] is found["outliers"] is None
    text = describe(Audited.from_json(found))
    assert "4 of the 12 evaluation images" in text and "--init_from" in text


def test_names_stay_text(planted):
    root, found = planted
    page = (root / "audit/audit.html").read_text("utf-8")
    assert "<img src=x" not in page and not re.search(r'(src|href)="(?!data:)|<script', page)
    shown = {html.unescape(text) for text in re.findall(r"<bdi>(.*?)</bdi>", page)}
    assert shown >= {*CLASSES, *files(found["near_duplicates"][0]["images"])}
    assert page.count("<img") == 14 and page.count("labels differ") == 1
    rows = table(found["corrections"]) + table(found["groups"])
    assert {row["label"] for row in rows} == {"'=1+1", CLASSES[1]}


@pytest.mark.slow
def test_convert_takes_the_files_back_and_nothing_leaks_then(planted, tmp_path):
    root, _ = planted
    flags = {"data_dir": root / "data", "output": tmp_path / "it's here"}
    found = Audited.from_json(tputrain("audit", **flags).json)
    rows = {os.path.basename(row["file"]): row for row in table(found.corrections)}
    rows["red.png"]["exclude"], rows["dark.png"]["label"] = "true", CLASSES[1]
    with open(found.corrections, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows["red.png"], *(row.values() for row in rows.values())])
    words = shlex.split(found.convert_flags)
    assert tputrain("convert", *words, input=root / "images", data_dir=tmp_path / "new").json

    again = tputrain("audit", **flags | {"data_dir": tmp_path / "new"}).json
    assert sum(again["splits"].values()) == 34 and again["dark"][0]["label"] == CLASSES[1]
    assert again["num_leaked"] == 0 and len(again["near_duplicates"]) == 5
    assert table(flags["output"] / "corrections.1.csv") == list(rows.values())


@pytest.mark.slow
def test_others_records_are_named_by_place_and_mistakes_are_refused(tmp_path):
    rows = shards.rows([0, 1, 0])
    shards.write(tmp_path / "data/validation-0", [*rows, rows[1]])
    flags = {"data_dir": tmp_path / "data", "output": tmp_path / "audit"}
    found = tputrain("audit", **flags).json
    assert files(found["near_duplicates"][0]["images"]) == ["validation-0:1", "validation-0:3"]
    assert found["num_leaked"] is found["near_duplicates"][0]["num_leaked"] is None
    assert "Leaked: not known" in describe(Audited.from_json(found))
    assert (
        tputrain("audit", **flags | {"output": tmp_path / "data/audit"}).refusal
        == "output_inside_input"
    )
    assert tputrain("audit", hparam_str="eval.split=tset", **flags).refusal == "no_such_split"
    shards.write(tmp_path / "data/train-0", [*rows, {"image": b"no image", "label": 0}])
    outcome = tputrain("audit", **flags)
    assert outcome.refusal == "undecodable_record"
    assert f"Record 3 of {tmp_path}/data/train-0" in outcome.error


@pytest.mark.slow
def test_a_run_that_never_saw_the_images_gives_an_accuracy(trained, tmp_path):
    for number in range(12):
        (tmp_path / f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        scene(number).save(tmp_path / f"images/{number % 2}/{number}.png")
    flags = {"data_dir": tmp_path / "images", "output": tmp_path / "audit"}
    found = tputrain("audit", init_from=trained, **flags).json
    assert 0 <= found["probe_accuracy"] <= 1
    assert found["outliers"] is None  # Too few images to tell.


def test_a_backbone_finds_the_images_in_the_wrong_folder(
    shapes, trained, tmp_path, engine, monkeypatch
):
    images = shutil.copytree(shapes / "images", tmp_path / "images")
    one, other = sorted(os.listdir(images / "train"))[:2]
    moved = {f"{split}/{other}/moved.png" for split in ("train", "validation")}
    for name in moved:
        (images / name.split("/")[0] / one / "0003.png").rename(images / name)
    flags = {"data_dir": images, "init_from": trained, "output": tmp_path / "audit"}
    found = tputrain("audit", engine=engine, **flags).json
    assert found["probe_accuracy"] is None  # The run was trained on these images.
    assert "Labels believed wrong: 2" in describe(Audited.from_json(found))
    worst = found["suspect_labels"][:2]
    assert set(files(worst)) == moved and len(found["suspect_labels"]) == 100
    assert all(
        (x["label"], x["suggested"], x["believed_wrong"]) == (other, one, True) for x in worst
    )
    rows = table(found["corrections"])
    assert {row["file"]: row["label"] for row in rows if row["label"] != row["was"]} == (
        dict.fromkeys(moved, one)
    )
    monkeypatch.setattr("training.probe.linear.memory", lambda *_: 3 << 20)
    outcome = tputrain("audit", hparam_str="train.probe_mb=2", **flags)
    assert outcome.refusal == "probe_too_large" and "train.probe_mb=3" in outcome.error


@pytest.mark.slow
def test_flowers_with_changed_labels_and_planted_copies(real_data, tmp_path):
    photos = sorted(real_data("flowers").rglob("*.jpg"))
    classes, random = sorted({photo.parent.name for photo in photos}), np.random.default_rng(0)
    drawn = random.permutation(len(photos))
    changed, copied = set(drawn[:50]), dict(zip(drawn[50:110], [*COPIES] * 20, strict=True))
    names, copies = [], {}
    for number, photo in enumerate(photos):
        label = classes.index(photo.parent.name) + (number in changed) * random.integers(1, 5)
        for split in ("train", "validation"):
            (tmp_path / "images" / split / classes[label % 5]).mkdir(parents=True, exist_ok=True)
        names.append(f"train/{classes[label % 5]}/{number}.jpg")
        shutil.copy(photo, tmp_path / "images" / names[-1])
        if number in copied:
            copies[names[-1]] = names[-1].replace("train", "validation")
            save_copy(copied[number], Image.open(photo), tmp_path / "images" / copies[names[-1]])
    flags = {"data_dir": tmp_path / "images", "output": tmp_path / "audit"}
    found = tputrain("audit", init_from="hf://facebook/dinov2-small", **flags).json

    # A copy of a photo that is hard to name would take a second place.
    ranked = [name for name in files(found["suspect_labels"]) if name.startswith("train")]
    caught = len({names[number] for number in changed}.intersection(ranked[:50]))
    sets = [set(files(each["images"])) for each in found["near_duplicates"]]
    paired = sum(any({*pair} <= each for each in sets) for pair in copies.items())
    flagged = set().union(
        *sets,
        files(each for each in found["suspect_labels"] if each["believed_wrong"]),
        *(files(found[kind]) for kind in ("outliers", "blank", "dark", "blurred")),
    )
    untouched = [names[number] for number in drawn[110:]]
    share = len(flagged.intersection(untouched)) / len(untouched)
    print(f"{caught} of 50 labels, {paired} of 60 copies, {share:.1%} of the untouched flagged")
    assert caught >= 44 and paired >= 54 and share < 0.05
    assert found["num_leaked"] >= paired
