"""Label files of the kinds that `convert` reads, written in other ways than the specimens."""

import json
from pathlib import Path

import openpyxl
import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import image_table, make
from tests.tputrain.data.following import follow, offered

CLASSES = ["cat", "dog", "fox"]
LABELS = {f"{number:04d}.jpg": CLASSES[number % 3] for number in range(24)}
FLAGS = ("--input=photos", "--data_dir=data", "--labels=labels.csv")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make("photos", *LABELS)


def write(header, rows):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    Path("labels.csv").write_text("\n".join(lines))


def stored(column):
    return {name: row[column] for name, row in image_table("data").items() if row["split"]}


def stored_labels():
    return {name: "|".join(labels) for name, labels in stored("labels").items()}


def write_presence(header, yes, no):
    rows = [(name, x, yes if x == label else no) for name, label in LABELS.items() for x in CLASSES]
    write(f"file,label,{header}", rows)


@pytest.mark.parametrize(
    "column",
    [("status", "present", "absent"), ("answer", "Y", "N"), ("count", 2, 0), ("is_absent", 0, 1)],
)
def test_rows_that_mark_absence_give_no_label(column):
    write_presence(*column)
    assert follow(*FLAGS).outcomes[0].refusal == "unused_presence_column"
    assert stored_labels() == LABELS


def test_a_presence_cell_of_unknown_meaning_is_refused():
    write_presence("status", "1", "unsure")
    assert tputrain("convert", *FLAGS, presence_column="status").refusal == "bad_cell"


def assert_patients_stay_together(patient_of):
    pairs = {(patient_of(name), split) for name, split in stored("split").items()}
    assert len(pairs) == len({patient for patient, _ in pairs})
    assert {split for _, split in pairs} == {"train", "validation"}


@pytest.mark.parametrize("other", ["session", "group"])
def test_patients_stay_together_beside_a_column_that_crosses_them(other):
    rows = [(name, label, i // 3, i % 5) for i, (name, label) in enumerate(LABELS.items())]
    write(f"file,label,patient_id,{other}", rows)
    follow(*FLAGS)
    assert_patients_stay_together(lambda name: int(name[:4]) // 3)


def test_a_second_image_joins_a_patient_who_had_one():
    for part, flags in enumerate([[], ["--extend"]]):
        rows = [(f"{name[:4]}-{part}.jpg", label, f"p{name[:4]}") for name, label in LABELS.items()]
        make(f"part{part}", *(row[0] for row in rows))
        write("file,label,patient_id", rows)
        assert tputrain("convert", f"--input=part{part}", *FLAGS[1:], *flags).code == 0
    assert len(stored("split")) == 48
    assert_patients_stay_together(lambda name: name[:4])


def test_a_row_counter_is_not_taken_for_the_files():
    rows = reversed(LABELS.items())
    write("id,scan,label", [(i, int(name[:4]), label) for i, (name, label) in enumerate(rows)])
    assert follow(*FLAGS, choices=[1]).outcomes[0].refusal == "ambiguous_file_column"
    assert stored_labels() == LABELS


@pytest.mark.parametrize("label_column", [1, 2])
def test_a_merged_label_holds_for_all_its_rows(label_column):
    book = openpyxl.Workbook()
    sheet = book.active
    file_column = 3 - label_column
    sheet.cell(1, file_column, "file")
    sheet.cell(1, label_column, "label")
    for row, name in enumerate(sorted(LABELS, key=LABELS.get), 2):
        sheet.cell(row, file_column, name)
        sheet.cell(row, label_column, LABELS[name])
    for first in range(2, 26, 4):
        sheet.merge_cells(None, first, label_column, first + 3, label_column)
    book.save("labels.xlsx")
    assert tputrain("convert", *FLAGS[:2], labels="labels.xlsx").code == 0
    assert stored_labels() == LABELS


def test_a_question_with_one_answer_throughout_is_not_offered():
    lines = []
    for name, label in LABELS.items():
        answers = {"quality": "good", "kind": label}
        asked = [{"name": key, "radio_answer": {"name": x}} for key, x in answers.items()]
        lines.append(json.dumps({"external_id": name, "classifications": asked}))
    Path("labels.ndjson").write_text("\n".join(lines))
    followed = follow(*FLAGS[:2], "--labels=labels.ndjson")
    assert len(offered(followed.outcomes[0])) == 1
    assert stored_labels() == LABELS


def write_splits(words):
    splits = {f"{x}/{name}": words[i % len(words)] for i, (name, x) in enumerate(LABELS.items())}
    make("folders", *splits)
    write("file,part", splits.items())
    return splits


@pytest.mark.parametrize("words", [("train", "test"), ("train_set", "test_set")])
def test_split_names_in_place_of_labels_are_offered_as_splits(words):
    splits = write_splits(words)
    follow("--input=folders", *FLAGS[1:])
    assert stored("split") == {name: word.removesuffix("_set") for name, word in splits.items()}
    assert stored_labels() == {name: name[:3] for name in splits}


def test_one_other_word_does_not_make_classes_of_splits():
    write_splits(["train", "val", "test", "unused"])
    assert tputrain("convert", "--input=folders", *FLAGS[1:]).refusal == "ambiguous_label_column"


def test_an_image_cannot_return_without_the_input():
    write("file,label", LABELS.items())
    tputrain("convert", *FLAGS)
    for cell in ("true", "false"):
        Path("review.csv").write_text(f"file,exclude\n0000.jpg,{cell}\n")
        outcome = tputrain("convert", "--extend", data_dir="data", corrections="review.csv")
    assert "missing_images" in [warning["code"] for warning in outcome.json["warnings"]]
    tputrain("convert", *FLAGS, "--extend")
    assert stored_labels() == LABELS
