"""Input that can be read in two ways is refused, and each offered command gives its reading."""

import json
from pathlib import Path

import pytest

from tests.conftest import raises, tputrain
from tests.tputrain.data.converting import labels_of, make, records
from tests.tputrain.data.following import each_reading, follow, offered
from tputrain.data.class_names import read_class_names


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(cells, header="file,label", names=None, folder="in"):
    """Flags for a row to each cell, with images called in0.jpg and so on."""
    make(folder, *(f"{folder}{at}.jpg" for at in range(len(cells))))
    rows = [f"{folder}{at}.jpg,{cell}" for at, cell in enumerate(cells)]
    Path(f"{folder}.csv").write_text("\n".join([header, *rows]))
    Path("names").write_text(names or "")
    flags = [f"--input={folder}", f"--labels={folder}.csv", "--data_dir=d", "--split=100"]
    if names:
        flags.append("--class_names=names")
    return flags


def in_order(found):
    return [label for _, label in sorted(labels_of(found).items())]


def stored():
    return in_order(records("d"))


def readings(code, flags):
    return [in_order(found) for found in each_reading(code, *flags)]


@pytest.mark.parametrize(
    "text",
    [
        "0 days,1 day,2 days",
        "1 person,2 people,3 or more",
        "no damage,level 1,level 2",
        "other cars,Audi 100,BMW 320",
        "name tag,blue jay,red deer",
    ],
)
def test_names_that_hold_numbers_stay_whole(text):
    names = text.split(",")
    for cells in ([0, 1, 2], names):
        tputrain("convert", *table(cells, names="\n".join(names)), "--overwrite")
        assert stored() == names
    if names[0] == "name tag":  # Without labels at hand, it may be a header.
        with raises("ambiguous_header"):
            read_class_names("names")
    else:
        assert read_class_names("names") == names


@pytest.mark.parametrize("text", ["0 cat\n1 elk", "cat 0\nelk 1", "0 - cat\n1 - elk"])
def test_the_table_is_offered_where_the_lines_may_be_names(text):
    as_table, as_lines = readings("ambiguous_class_names", table([1, 0], names=text))
    assert as_table == ["elk", "cat"] and as_lines == text.split("\n")[::-1]


def test_names_that_start_with_their_ids():
    names = ["0 days", "1 week", "2 months"]
    text = "\n".join(names)
    found = readings("ambiguous_class_names", table([0, 1, 2], names=text))
    assert found == [["days", "week", "months"], names]
    tputrain("convert", *table(names, names=text))
    assert stored() == names == read_class_names("names")


@pytest.mark.parametrize(
    "text",
    ["0\tcat\n1\telk", "id name\n0 cat\n1 elk", "1 elk\n0 cat", '[[1.0, "elk"], [0, "cat"]]'],
)
def test_a_table_that_is_nothing_else_is_taken_at_once(text):
    assert not offered(tputrain("convert", *table([1, 0], names=text)))
    assert stored() == ["elk", "cat"] and read_class_names("names") == ["cat", "elk"]


def test_a_json_class_without_a_name_is_refused():
    names = '[{"id": 0, "name": "cat"}, {"id": 1}]'
    assert tputrain("convert", *table([1, 0], names=names)).refusal == "blank_class_name"


@pytest.mark.parametrize(
    "first, expected", [("red deer", ["red deer", "blue jay"]), ("background", ["blue jay", "a b"])]
)
def test_ids_from_1_that_fit_the_names_either_way(first, expected):
    follow(*table([1, 2], names=f"{first}\nblue jay\na b"))
    assert stored() == expected


def test_an_extension_does_not_shift_the_ids():
    names = "cat\ndog\nelk"
    tputrain("convert", *table([1, 2, 3], names=names), first_id=1)
    outcomes, _ = follow(*table([1, 2], names=names, folder="more"), "--extend")
    assert outcomes[0].refusal == "class_ids_changed" and "'cat'" in outcomes[0].error
    assert stored() == ["cat", "dog", "elk", "cat", "dog"]


def test_an_extension_without_the_groups_is_refused():
    tputrain("convert", *table(["a,p", "b,q"], "file,label,group"))
    assert readings("missing_groups", [*table("ab", folder="x"), "--extend"]) == [list("abab")]


def test_a_few_rows_of_no_class_do_not_make_a_set_multi_label():
    flags = table(["1,0", "0,1"] * 2 + ["0,0"], "file,cat,dog")
    assert readings("unlabelled_images", flags) == [["cat", "dog"] * 2, ["cat", "dog"] * 2 + [""]]


def test_a_lone_column_that_seldom_holds_classes():
    assert (
        tputrain("convert", *table([64, 48, 32], "file,width")).refusal == "ambiguous_label_column"
    )
    cells = ["slim", "wide", "slim"]
    assert readings("ambiguous_label_column", table(cells, "file,width")) == [cells]


@pytest.mark.parametrize("no", ["(1)", "1-", "\N{EN DASH}1"])
def test_marks_as_spreadsheets_write_them(no):
    tputrain("convert", *table([f"{no},1", f"1,{no}", "1,1"], "file,cat,dog"))
    assert stored() == ["dog", "cat", "cat|dog"]


def test_unknown_marks_are_not_offered_as_labels():
    outcome = tputrain("convert", *table(["Y,N", "N,Y"], "file,cat,dog"))
    assert outcome.refusal == "bad_one_hot_value"
    assert "N, Y" in outcome.error and not offered(outcome)


def test_rows_that_may_deny_a_label():
    flags = table(["cat,1", "dog,1", "dog,0"], "ImageID,LabelName,Confidence")
    assert readings("unused_presence_column", flags) == [["cat", "dog", ""], ["cat", "dog", "dog"]]


def test_vertex_ai_makes_no_labels_of_splits_or_remarks():
    flags = table("abc")[:3]
    rows = "TRAIN,gs://b/in0.jpg,a\nTEST,gs://b/in1.jpg,b,{}\n{},gs://b/in2.jpg,b"
    Path("in.csv").write_text(rows.format("a", "TRIAN"))
    assert tputrain("convert", *flags).refusal == "unknown_split"
    Path("in.csv").write_text(rows.format("blurred", "TRAIN"))
    assert readings("ambiguous_label_column", flags) == [["a", "b|blurred", "b"], ["a", "b", "b"]]


@pytest.mark.parametrize("form", ["{}_photos", "{}/images"])
def test_class_folders_come_before_metadata(form):
    files = [f"{form.format(kind)}/1.jpg" for kind in ("cat", "dog")]
    make("in", *files)
    entries = [json.dumps({"file_name": file, "label": file[0]}) for file in files]
    Path("in/metadata.jsonl").write_text("\n".join(entries))
    tputrain("convert", input="in", data_dir="d", split=100)
    assert stored() == [file.partition("/")[0] for file in files]
