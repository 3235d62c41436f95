"""Columns, labels and folders that look like something that they are not."""

import shutil
from pathlib import Path

import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import class_folders, crossing, labels_of, make, records
from tests.tputrain.data.following import each_reading, follow

pytestmark = pytest.mark.usefixtures("here")


def table(cells, header="file,label", names=None):
    """Flags for a row to each cell, with images called 00.jpg and so on."""
    make("in", *(f"{at:02}.jpg" for at in range(len(cells))))
    rows = [f"{at:02}.jpg,{cell}" for at, cell in enumerate(cells)]
    Path("t.csv").write_text("\n".join([header, *rows]))
    flags = ["--input=in", "--labels=t.csv", "--data_dir=d"]
    if names:
        Path("names.txt").write_text(names)
        flags.append("--class_names=names.txt")
    return flags


def in_order(stored):
    return [label for _, label in sorted(labels_of(stored).items())]


def weights(stored):
    return [stored[name].weight for name in sorted(stored)]


@pytest.mark.parametrize("header", ["patient_id", "Patient ID", "subject", "lesion_id"])
def test_a_patient_s_images_stay_together(header):
    flags = table([f"{'xy'[i % 2]},p{i // 4}" for i in range(40)], f"file,label,{header}")
    outcome = tputrain("convert", *flags)
    assert outcome.json["splits"] == {"train": 32, "validation": 8} and outcome.warnings == []
    assert not crossing(records("d"), lambda name: int(name[:2]) // 4)


def test_two_patients_with_one_lesion_each_and_several_studies():
    cells = [f"{'xy'[i % 2]},s{i // 2},p{i // 4}" for i in range(40)]
    tputrain("convert", *table(cells, "file,label,study_id,patient_id"))
    assert not crossing(records("d"), lambda name: int(name[:2]) // 4)


@pytest.mark.parametrize("header", ["weight", "Weights"])
def test_only_sample_weight_weighs_the_loss_unasked(header):
    cells = [f"{'xy'[i % 2]},{60 + i}" for i in range(10)]
    weighted, plain = each_reading("ambiguous_weights", *table(cells, f"file,label,{header}"))
    assert weights(weighted) == list(range(60, 70)) and weights(plain) == [1] * 10
    tputrain("convert", *table(cells, "file,label,sample_weight"))
    assert weights(records("d")) == list(range(60, 70))


@pytest.mark.parametrize("word", ["NA", "null", "nan"])
def test_the_class_na_does_not_vanish(word):
    cells = ["EU", "SA", word] * 5
    as_class, left_out = each_reading("ambiguous_missing_value", *table(cells))
    assert in_order(as_class) == cells and in_order(left_out) == ["EU", "SA"] * 5
    tputrain("convert", *table(cells, names=f"EU\n{word}\nSA"))
    assert in_order(records("d")) == cells


def test_the_class_none_is_a_class():
    cells = ["None", "Mild", "none of these"] * 5
    assert tputrain("convert", *table(cells)).json and in_order(records("d")) == cells


@pytest.mark.parametrize("choice, num_classes", [(0, 4), (1, 271)])
def test_angles_do_not_make_271_classes(choice, num_classes):
    cells = ["0", "90", "180", "270"] * 5
    (refused, done), _ = follow(*table(cells), choices=[choice])
    assert refused.refusal == "empty_classes" and len(done.json["classes"]) == num_classes
    assert in_order(records("d")) == cells


def test_ids_from_1_with_a_last_class_that_has_no_image():
    found = each_reading("ambiguous_first_id", *table([1, 2] * 5, names="cat\ndog\nelk"))
    assert list(map(in_order, found)) == [["cat", "dog"] * 5, ["dog", "elk"] * 5]


@pytest.mark.parametrize("header", ["id,file", "image_id,path", None])
def test_a_table_of_ids_does_not_make_each_image_a_class(header):
    names = [f"{s}/{c}/{s}{c}{i}.jpg" for s in ("train", "val") for c in "ab" for i in range(3)]
    make("in", *names)
    rows = [f"{at},{name}" for at, name in enumerate(names)]
    Path("t.csv").write_text("\n".join([header, *rows] if header else rows))
    flags = ["--input=in", "--labels=t.csv", "--data_dir=d"]
    by_folder, by_id = map(labels_of, each_reading("one_image_per_class", *flags))
    assert by_folder == {name: name.split("/")[1] for name in names}
    assert by_id == {name: str(at) for at, name in enumerate(names)}


def test_a_pattern_for_files_does_not_drop_a_folder():
    make("in", "test_tube/1.png", "test_tube/test2.png", "flask/1.png", "flask/test.png")
    tputrain("convert", input="in", data_dir="d", exclude="test*.png", split=100)
    assert labels_of(records("d")) == {"test_tube/1.png": "test_tube", "flask/1.png": "flask"}


@pytest.mark.parametrize("others", [{}, {"bus": 5}])
def test_train_beside_test_tube(others):
    class_folders("in", **{"train": 5, "test tube": 5} | others)
    outcomes, _ = follow("--input=in", "--data_dir=d")
    stored = records("d")
    assert labels_of(stored) == {name: name.split("/")[0] for name in stored}
    assert outcomes[-1].json["splits"] == {
        "train": 8 + 4 * len(others),
        "validation": 2 + len(others),
    }

    shutil.rmtree("d")
    Path("t.csv").write_text("\n".join(["file,label", *map(",".join, labels_of(stored).items())]))
    assert tputrain("convert", input="in", labels="t.csv", data_dir="d").json
    assert records("d") == stored


@pytest.mark.parametrize("names", ["crane\ncat\ncrane", '{"0": "crane", "1": "cat", "2": "crane"}'])
@pytest.mark.parametrize(
    "choice, classes", [(0, ["crane", "cat"]), (1, ["crane", "cat", "crane"])], ids=["one", "two"]
)
def test_a_repeated_class_name(names, choice, classes):
    (refused, done), _ = follow(*table([0, 1, 2] * 5, names=names), choices=[choice])
    assert refused.refusal == "duplicate_class_name" and done.json["classes"] == classes
    assert in_order(records("d")) == ["crane", "cat", "crane"] * 5
