"""The `audit` command, and `convert` taking its files back."""

import csv
import html
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageEnhance, ImageFilter

from tests import shards
from tests.conftest import ROOT, tputrain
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


def save(path, rows, encoding="utf-8", delimiter=","):
    """As a spreadsheet does."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with open(path, "w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def rows_by_name(path):
    rows = table(path)
    by_name = {os.path.basename(row["file"]): row for row in rows}
    assert len(by_name) == len(rows)
    return by_name


def stored(data_dir, column):
    rows = pq.read_table(data_dir / "images.parquet").to_pylist()
    return {row["file"]: row[column] for row in rows}


def follow(step):
    """Runs a command that the audit printed."""
    program, *words = shlex.split(step["command"])
    if program == "tputrain":
        assert tputrain(*words).json
    else:
        subprocess.run([program, *words], check=False)


def files(images):
    return [image["file"] for image in images]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Three copies of training images in validation and one in test, and some poor images."""
    root = tmp_path_factory.mktemp("planted")
    train, validation, test = (root / "images" / name for name in ("train", "validation", "test"))
    for number, folder in enumerate([train] * 20 + [validation] * 4 + [test] * 2):
        (folder / CLASSES[number % 2]).mkdir(parents=True, exist_ok=True)
        scene(number, (400, 300)).save(folder / CLASSES[number % 2] / f"{number}.png")
    for number, kind in enumerate(COPIES):
        save_copy(kind, scene(number, (400, 300)), validation / CLASSES[0] / f"{kind},'é.jpg")
    save_copy("coarse", scene(3, (400, 300)), test / CLASSES[1] / "same.jpg")
    shutil.copy(validation / CLASSES[0] / "20.png", test / CLASSES[0] / "unseen.png")
    Image.new("RGB", (30, 30), "red").save(train / CLASSES[0] / "red.png")
    Image.new("RGB", (30, 30), "blue").save(validation / CLASSES[0] / "blue.png")
    scene(50).point(lambda level: level // 8).save(train / CLASSES[0] / "dark.png")
    scene(51).filter(ImageFilter.GaussianBlur(3)).save(train / CLASSES[0] / "blurred.png")
    assert tputrain("convert", input=root / "images", data_dir=root / "data").json
    return root, tputrain("audit", data_dir=root / "data", output=root / "audit").json


@pytest.mark.both_stacks
def test_without_a_model_it_finds_copies_and_poor_images(planted):
    _, found = planted

    def stems(images):
        return sorted(re.search(r"(\w+)(,'é)?\.\w+$", name)[1] for name in files(images))

    assert found["splits"] == {"train": 23, "validation": 8, "test": 4}
    assert (found["num_leaked"], found["num_eval_images"]) == (4, 12)
    sets = [(stems(each["images"]), each["num_leaked"]) for each in found["near_duplicates"]]
    leaks = [["0", "small"], ["1", "bright"], ["2", "coarse"], ["3", "same"]]
    assert sorted(sets[:4]) == [(pair, 1) for pair in leaks] and sets[4:] == [(["20", "unseen"], 0)]
    poor = [stems(found[kind]) for kind in ("blank", "dark", "blurred")]
    assert poor == [["blue", "red"], ["dark"], ["blurred"]]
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
    assert {row["was"] for row in table(found["corrections"])} == {"'=1+1", CLASSES[1]}
    assert {row["label"] for row in table(found["groups"])} == {"'=1+1", CLASSES[1]}


def test_the_file_as_written_decides_nothing(planted, tmp_path):
    root, found = planted
    rows = rows_by_name(found["corrections"])
    assert len(rows) == 14 and "split" not in rows["0.png"]
    assert {row["label"] + row["exclude"] for row in rows.values()} == {""}
    digests = stored(root / "data", "pixel_digest")
    assert all(row["pixel_digest"] == digests[row["file"]] for row in rows.values())
    sets = [rows[name]["duplicate_set"] for name in ("3.png", "same.jpg", "0.png", "red.png")]
    assert sets[0] == sets[1] and len(set(sets)) == 3 and not sets[3]
    assert [rows["same.jpg"][x] for x in ("reason", "found_in")] == ["near-duplicate", "test"]

    flags = {"input": root / "images", "data_dir": tmp_path, "corrections": found["corrections"]}
    assert tputrain("convert", **flags).json
    for column in ("labels", "split", "decision"):
        assert stored(tmp_path, column) == stored(root / "data", column)


def test_a_review_outlasts_later_audits_and_its_command_applies_it(planted, tmp_path):
    root, _ = planted
    data = shutil.copytree(root / "data", tmp_path / "data")
    flags = {"data_dir": data, "output": tmp_path / "it's here"}
    path = tputrain("audit", **flags).json["corrections"]
    rows = rows_by_name(path)
    rows["red.png"] |= {"exclude": "TRUE", "My Notes": "écran; vide"}
    rows["same.jpg"] |= {"exclude": "1", "pixel_digest": "1,23E+15"}
    rows["dark.png"]["label"] = CLASSES[1]
    rows["blurred.png"]["My Notes"] = "ask Zoë"
    added = {"file": "10.png", "label": "'=1+1"}
    save(path, [*rows.values(), added], "windows-1252", ";")

    def assert_review_is_kept():
        now = rows_by_name(path)
        assert now["10.png"]["label"] == "'=1+1"
        for name, row in rows.items():
            for column in ("label", "exclude", "My Notes", "was"):
                assert name == "3.png" or now[name][column] == row.get(column, "")
        assert "3.png" not in now  # Its only near-duplicate is excluded.
        assert not list(flags["output"].glob("corrections.*.csv"))

    pending = tputrain("audit", **flags).json
    assert_review_is_kept()
    assert (pending["num_decided"], pending["num_to_exclude"], pending["num_leaked"]) == (2, 2, 4)
    assert len(pending["blank"]) == 1 and len(pending["near_duplicates"]) == 4
    assert not pending["dark"] and len(pending["blurred"]) == 1  # Only a note is no decision.

    [step] = pending["next_steps"]
    assert "--resplit" not in step["command"]
    follow(step)
    excluded = {rows[name]["file"]: None for name in ("red.png", "same.jpg")}
    assert stored(data, "split") == stored(root / "data", "split") | excluded
    assert stored(data, "labels")[rows["dark.png"]["file"]] == [CLASSES[1]]
    applied = tputrain("audit", **flags).json
    assert_review_is_kept()
    assert (applied["num_decided"], applied["num_to_exclude"], applied["num_leaked"]) == (2, 0, 3)


@pytest.mark.slow
def test_the_steps_for_a_folder_of_images_overwrite_no_decision(planted, tmp_path):
    images = shutil.copytree(planted[0] / "images", tmp_path / "my photos")
    first = tputrain("audit", data_dir=images, output=tmp_path / "first").json
    rows = rows_by_name(first["corrections"])
    rows["red.png"]["exclude"] = "true"
    save(first["corrections"], list(rows.values()))
    follow(first["next_steps"][0])
    save(first["corrections"], [rows["dark.png"]])
    follow(first["next_steps"][0])

    second = tputrain("audit", data_dir=images, output=tmp_path / "second").json
    rows = rows_by_name(second["corrections"])
    assert "red.png" not in rows
    save(second["corrections"], [rows["blue.png"] | {"exclude": "true"}])
    [step] = second["next_steps"]
    follow(step)
    decisions = stored(tmp_path / "my photos-data", "decision")
    assert {os.path.basename(x) for x in decisions if decisions[x]} == {"red.png", "blue.png"}


@pytest.mark.slow
def test_following_the_advice_on_leaks_ends_them(planted, tmp_path):
    root, found = planted
    data = shutil.copytree(root / "data", tmp_path / "data")
    words = re.search("--groups=.* --overwrite", Audited.from_json(found).leak_advice)[0]
    assert tputrain("convert", *shlex.split(words), input=root / "images", data_dir=data).json
    again = Audited.from_json(tputrain("audit", data_dir=data, output=tmp_path / "audit").json)
    assert (again.num_leaked, again.leak_advice, len(again.near_duplicates)) == (0, None, 5)


def test_an_earlier_releases_suggestions_are_no_decisions(planted, tmp_path):
    root, _ = planted
    output = shutil.copytree(root / "audit", tmp_path / "audit")
    one, other = "'=1+1", CLASSES[1]
    columns = ["file", "label", "exclude", "was", "suggested", "confidence", "split", "reason"]
    cells = [
        ["10.png", other, "false", one, other, "0.9", "train", "believed wrong"],
        ["12.png", one, "false", one, other, "0.1", "train", "doubtful"],
        # A person has changed these.
        ["14.png", one, "false", one, other, "0.9", "train", "believed wrong"],
        ["16.png", other, "false", one, other, "0.1", "train", "doubtful"],
        ["red.png", one, "TRUE", one, "", "", "train", "blank"],
    ]
    save(output / "corrections.csv", [dict(zip(columns, row, strict=True)) for row in cells])
    original = (output / "corrections.csv").read_bytes()
    for warnings in (["prefilled_corrections"], []):
        assert tputrain("audit", data_dir=root / "data", output=output).warnings == warnings
        rows = rows_by_name(output / "corrections.csv")
        filled = {x: row["label"] + row["exclude"] for x, row in rows.items()}
        filled = {name: cell for name, cell in filled.items() if cell}
        assert filled == {"14.png": one, "16.png": other, "red.png": "TRUE"}
        assert "split" not in rows["14.png"]
        assert (output / "corrections.1.csv").read_bytes() == original


def test_odd_cells_are_kept_and_an_unreadable_review_is_refused(planted, tmp_path):
    root, found = planted
    output = shutil.copytree(root / "audit", tmp_path / "audit")
    path = output / "corrections.csv"
    digest = rows_by_name(path)["red.png"]["pixel_digest"]
    path.write_text(
        "File,Label,Exclude,pixel_digest,note,note\n"
        f"renamed.png,,yes,{digest},a,b,no header\n"
        "dark.png,typo\n"
        "blue.png,,true,00000000000000ff\n"
    )
    outcome = tputrain("audit", data_dir=root / "data", output=output)
    assert outcome.warnings == ["unknown_class"] and outcome.json["num_decided"] == 0
    assert [os.path.basename(name) for name in files(outcome.json["blank"])] == ["blue.png"]
    rows = {row["file"]: row for row in table(path)}
    assert list(rows["renamed.png"].values())[-3:] == ["a", "b", "no header"]
    assert rows["dark.png"]["label"] == "typo"

    path.write_text("dark.png,typo\n")
    assert tputrain("audit", data_dir=root / "data", output=output).refusal == "would_overwrite"
    assert path.read_text() == "dark.png,typo\n"


@pytest.mark.slow
def test_a_folder_without_a_table_is_audited(tmp_path):
    found = tputrain("audit", data_dir=ROOT / "tests/released/format-3/data", output=tmp_path).json
    assert found["num_decided"] == 0 and "--extend" in found["next_steps"][0]["command"]
    assert not any(row["pixel_digest"] for row in table(found["corrections"]))


@pytest.mark.slow
def test_others_records_are_named_by_place_and_mistakes_are_refused(tmp_path):
    rows = shards.rows([0, 1, 0])
    shards.write(tmp_path / "data/validation-0", [*rows, rows[1]])
    flags = {"data_dir": tmp_path / "data", "output": tmp_path / "audit"}
    found = tputrain("audit", **flags).json
    assert files(found["near_duplicates"][0]["images"]) == ["validation-0:1", "validation-0:3"]
    assert found["num_leaked"] is found["near_duplicates"][0]["num_leaked"] is None
    assert {row["pixel_digest"] for row in table(found["corrections"])} == {""}
    assert "--extend" not in found["next_steps"][0]["command"]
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
    assert "Suspect labels: 2" in describe(Audited.from_json(found))
    suspects = {x["file"]: (x["label"], x["suggested"]) for x in found["suspect_labels"]}
    assert suspects == dict.fromkeys(moved, (other, one))
    rows = [row for row in table(found["corrections"]) if row["suggested"]]
    cells = {row["file"]: (row["label"], row["was"], row["suggested"]) for row in rows}
    assert cells == dict.fromkeys(moved, ("", other, one))

    # One label is confirmed in the images' folder, and the other in the audit's.
    save(images / "tputrain-corrections.csv", [rows[0] | {"label": other}])
    save(found["corrections"], [rows[1] | {"label": other}])
    again = tputrain("audit", engine=engine, **flags).json
    assert (again["suspect_labels"], again["num_decided"]) == ([], 2)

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

    suspects = [name for name in files(found["suspect_labels"]) if name.startswith("train")]
    caught = len({names[number] for number in changed}.intersection(suspects))
    sets = [set(files(each["images"])) for each in found["near_duplicates"]]
    paired = sum(any({*pair} <= each for each in sets) for pair in copies.items())
    flagged = set().union(
        *sets,
        files(each for each in found["suspect_labels"] if each["believed_wrong"]),
        *(files(found[kind]) for kind in ("outliers", "blank", "dark", "blurred")),
    )
    untouched = [names[number] for number in drawn[110:]]
    share = len(flagged.intersection(untouched)) / len(untouched)
    print(f"{caught} of 50 wrong labels among {len(suspects)} suspects")
    listed = len(flagged.union(suspects).intersection(untouched)) / len(untouched)
    print(f"{paired} of 60 copies, {listed:.1%} of the untouched listed")
    assert caught >= 44 and len(suspects) - caught <= 20
    assert paired >= 54 and share < 0.05
    assert found["num_leaked"] >= paired
