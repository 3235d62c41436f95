import csv
import io
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hparams.errors import UserError
from input_pipeline import manifest
from tests.conftest import raises
from tests.tputrain.data.converting import crossing, labels_of, make, records, splits_of
from tests.tputrain.data.following import each_reading
from tputrain.api.requests import Convert
from tputrain.data import class_names
from tputrain.data.convert import inputs, table
from tputrain.data.convert.classes import as_number, number
from tputrain.data.convert.listing import read as read_listing
from tputrain.data.convert.pipeline import convert
from tputrain.data.files import File

NAMES = ("a.jpg", "b.jpg", "sub/c é.png")


@pytest.fixture(scope="module")
def listing(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "labels.csv"

    def read(content, names=NAMES, class_names=(), **flags):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        opened = inputs.of_folder(str(path.parent), [File(x, 0, 0, io.BytesIO) for x in names])
        return read_listing(opened, Convert(labels=str(path), **flags), [], class_names, ())

    return read


@pytest.fixture
def readings(tmp_path, monkeypatch):
    """Gives the records of each command that the refusal of a label file offers."""
    monkeypatch.chdir(tmp_path)

    def read(code, text, *flags, names=NAMES):
        make("in", *names)
        Path("labels.csv").write_text(text)
        return each_reading(code, "--input=in", "--labels=labels.csv", "--data_dir=d", *flags)

    return read


def kept(listing):
    return [row for row in listing.table.to_pylist() if not row["skipped"]]


def labels(listing):
    return {row["file"]: table.unpack(row["labels"]) for row in kept(listing)}


def skipped(listing):
    rows = listing.table.to_pylist()
    return [*listing.missing, *((row["file"], row["skipped"]) for row in rows if row["skipped"])]


@given(
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Labels"]], [["Survey, June", "", ""], ["Class", "2024"], []]]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    prefix=st.sampled_from(["", "./", "C:\\Users\\Zoë\\photos\\", "/home/me/"]),
    columns=st.permutations(range(3)),
    blank=st.integers(0, 4),
    padding=st.sampled_from(["", " "]),
    decimal=st.sampled_from(".,"),
    classes=st.lists(
        st.sampled_from(["chat é", 'a "b"', "x, y", "=1+1", "7"]), min_size=3, max_size=3
    ),
)
def test_every_spelling_of_a_table_means_the_same(
    listing,
    delimiter,
    newline,
    encoding,
    quoting,
    title,
    case,
    prefix,
    columns,
    blank,
    padding,
    decimal,
    classes,
):
    paths = [prefix + (name.replace("/", "\\") if "\\" in prefix else name) for name in NAMES]
    rows = [[case(header) for header in ("file name", "label", "sample weight")]]
    rows += [[path, name, f"0{decimal}5"] for path, name in zip(paths, classes, strict=True)]
    rows = [[padding + row[column] + padding for column in columns] for row in rows]
    rows.insert(blank, ["", "", ""])
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(
        title + rows
    )
    found = listing(text.getvalue().encode(encoding))
    assert labels(found) == {name: [label] for name, label in zip(NAMES, classes, strict=True)}
    assert [row["weight"] for row in kept(found)] == [0.5] * 3 and not skipped(found)


@given(st.lists(st.sampled_from([*NAMES, *',;\t"\n |[]', "label", "weight", "split", "x", "1"])))
def test_any_text_gives_labels_or_a_message(listing, pieces):
    try:
        found = listing("".join(pieces))
    except UserError as error:
        assert "labels.csv" in str(error)
    else:
        assert set(labels(found)) | {path for path, _ in skipped(found)} >= set(NAMES)


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,x\nb.jpg,y",
        "a.jpg x\nb.jpg y",
        "Bild;Art\nA.JPG;x\nB.JPG;y",
        "id,breed\na,x\nb,y",
        ",image,notes,class\n0,a.jpg,fine,x\n1,b.jpg,,y",
        ",filename,species\n7,a.jpg,x\n3,b.jpg,y",
        "file,species,split\na.jpg,x,train\nb.jpg,y,test",
        "file,group\na.jpg,x\nb.jpg,y",
        "file,class_id,class_name\na.jpg,4,x\nb.jpg,2,y",
        "filename, x, y\na.jpg, 1, 0\nb.jpg,,1.0\nTotal,12,7",
        "file,label\na.jpg,x;\nb.jpg,[y]",
        'file,label,notes\na.jpg,x,"two\nlines"\nb.jpg,y,',
        "file,label\na.jpg,x\nfile,label\nb.jpg,y\nb.jpg,y",
    ],
)
def test_other_shapes(listing, text):
    assert labels(listing(text)) == {"a.jpg": ["x"], "b.jpg": ["y"]}


@pytest.mark.parametrize("cell", ["1500.5", "1,500.5", "1.500,5", "1\xa0500,5", "1.5005E+03"])
def test_spellings_of_a_weight(listing, cell):
    assert kept(listing(f"file;label;sample_weight\na.jpg;x;{cell}"))[0]["weight"] == 1500.5


def test_spellings_of_an_id():
    cells = ("30", "030", "30.0", "3.000000000000000000e+01", "3.5", "3e1")
    assert [as_number(cell) for cell in cells] == [30, 30, 30, 30, None, None]


@pytest.mark.parametrize("header", [",id", "id,image_id", "ID,image"])
def test_row_numbers_are_not_taken_for_numbered_files(listing, header):
    found = listing(f"{header},label\n0,1,x\n1,0,y", names=["0.jpg", "1.jpg"])
    assert labels(found) == {"0.jpg": ["y"], "1.jpg": ["x"]}


@pytest.mark.parametrize(
    "text",
    [
        "file,label_0,label_1,label_2\na.jpg,0,0,1\nb.jpg,1,0,0",
        'file,label\na.jpg,"[0, 0, 1]"\nb.jpg,"[1, 0, 0]"',
        "file,label\na.jpg,[0. 0. 1.]\nb.jpg,[1. 0. 0.]",
        "file,label\na.jpg,0 0 1\nb.jpg,1 0 0",
        "file;label\na.jpg;2,0\nb.jpg;0,0",
    ],
)
def test_one_hot_rows_and_decimal_commas_give_ids(listing, text):
    assert labels(listing(text)) == {"a.jpg": ["2"], "b.jpg": ["0"]}


@pytest.mark.parametrize(
    "text, code, expected",
    [
        (
            "file,tags\na.jpg,clear primary\nb.jpg,clear",
            "ambiguous_separator",
            ["clear|primary", "clear primary"],
        ),
        (
            "file,found" + "".join(f'\na.jpg,"[4, 2, {n}, 3]"' for n in range(4)),
            "boxes_as_labels",
            ["0|1|2|3|4"],
        ),
        ("a.jpg,hot dog\nb.jpg,hot\nc é.png,dog", "ambiguous_separator", ["dog|hot", "hot dog"]),
        ("file\tlabel\na.jpg\t0,5\nb.jpg\t1", "ambiguous_separator", ["0|5", "0,5"]),
        ("file;label\na.jpg;0,5\nb.jpg;1", "ambiguous_separator", ["0|5", "0,5"]),
    ],
)
def test_a_cell_that_may_be_meant_otherwise_is_refused(readings, text, code, expected):
    assert [labels_of(found)["a.jpg"] for found in readings(code, text, "--split=100")] == expected


def test_a_column_that_may_give_the_splits_is_refused(readings):
    text = "file,label,dataset\na.jpg,x,train\nb.jpg,y,test\nc é.png,y,train"
    own, drawn = map(splits_of, readings("unused_splits", text, "--split=100"))
    assert own == dict(zip(NAMES, ["train", "test", "train"], strict=True))
    assert drawn == dict.fromkeys(NAMES, "train")


@pytest.mark.parametrize(
    "text, class_names, expected",
    [
        ("file,label\na.jpg,x|y", (), ["x", "y"]),
        ("file,label\na.jpg,x; y", (), ["x", "y"]),
        ("file,label\na.jpg,x\na.jpg,y", (), ["x", "y"]),
        ("file,label1,label2\na.jpg,x,y\nb.jpg,x,", (), ["x", "y"]),
        ("file,label\na.jpg,x;y;", (), ["x", "y"]),
        ("file,label\na.jpg,['x' 'y z']", (), ["x", "y z"]),
        ("file;label\na.jpg;[np.str_('x'), np.str_('y, z')]", (), ["x", "y, z"]),
        ('file,label\na.jpg,"[x, y z]"', (), ["x", "y z"]),
        ("file,label\na.jpg,0 1\nb.jpg,1", (), ["0", "1"]),
        ("file,label\na.jpg,3 5", (), ["3", "5"]),
        ("file,label\na.jpg,\"['x', 'y']\"", (), ["x", "y"]),
        ('file,labels\na.jpg,"x, y"', (), ["x", "y"]),
        ('file,label\na.jpg,"x, y"\nb.jpg,x\nc é.png,y', (), ["x", "y"]),
        ("file,label\na.jpg,x y", ("x", "y"), ["x", "y"]),
        ('file,label\na.jpg,"tench, Tinca tinca"', (), ["tench, Tinca tinca"]),
        ("file,label\na.jpg,hot dog\nb.jpg,dog", ("hot dog", "hot", "dog"), ["hot dog"]),
        ("file,label\na.jpg,x|y", ("x|y",), ["x|y"]),
    ],
)
def test_several_labels(listing, text, class_names, expected):
    assert labels(listing(text, class_names=class_names))["a.jpg"] == expected


@pytest.mark.parametrize("repeated", [0, 12])
def test_many_repeated_rows_give_several_labels(listing, warned, repeated):
    names = [f"{i}.jpg" for i in range(20)]
    rows = [f"{name},x" for name in names] + [f"{name},y" for name in names[:repeated]]
    found = listing("\n".join([*rows, "19.jpg,x"]), names)
    assert list(labels(found).values()).count(["x", "y"]) == repeated and not warned


def test_a_stray_repeated_row_is_refused(listing, readings):
    expected = {f"{i}.jpg": "xy"[i % 2] for i in range(10)}
    text = "\n".join([*map(",".join, expected.items()), "0.jpg,y"])
    with raises("ambiguous_multi_label") as raised:
        listing(text, expected)
    assert "0.jpg (line 1 and line 11)" in str(raised.value)
    without, both = map(labels_of, readings("ambiguous_multi_label", text, names=expected))
    assert both == expected | {"0.jpg": "x|y"}
    assert without == {name: label for name, label in expected.items() if name != "0.jpg"}


def test_a_decimal_comma_does_not_make_two_classes(listing):
    text = "file;label\na.jpg;1\nb.jpg;0,5"
    with raises("ambiguous_separator") as raised:
        listing(text)
    assert re.search(r"line 3: .*0,5 ", str(raised.value))
    assert labels(listing(text, class_names=["0,5", "1"]))["b.jpg"] == ["0,5"]
    for meant in (text.replace("label", "labels"), text.replace(";1", ";1,2,3")):
        assert labels(listing(meant))["b.jpg"] == ["0", "5"]


@pytest.mark.parametrize(
    "text, cells, outcome",
    [
        ("name\ncat\ndog", ["0", "1"], "refused"),
        ("Class Name\ncat\ndog", ["cat", "dog"], "refused"),
        ("name\naddress\ndate", ["0", "1", "2"], "taken"),
        ("name\naddress\ndate", ["name", "address"], "taken"),
        ('["name", "cat", "dog"]', ["0", "1"], "taken"),
    ],
)
def test_a_title_does_not_become_class_0(listing, tmp_path, warned, text, cells, outcome):
    (tmp_path / "names").write_text(text)
    given = class_names.read(str(tmp_path / "names"))
    found = listing("\n".join(map(",".join, zip(NAMES, cells, strict=False))))
    if outcome == "refused":
        with raises("ambiguous_header"):
            number(found, given, Convert())
    else:
        assert number(found, given, Convert()).ids == {x: at for at, x in enumerate(cells)}
        assert not warned


def test_a_first_name_that_may_be_a_title_in_another_language(readings):
    Path("names").write_text("Tier\nKatze\nHund")
    found = readings("ambiguous_header", "a.jpg,0\nb.jpg,1", "--class_names=names", "--split=100")
    assert [labels_of(each) for each in found] == [
        {"a.jpg": "Tier", "b.jpg": "Katze"},
        {"a.jpg": "Katze", "b.jpg": "Hund"},
    ]


def test_rows_and_images_without_a_partner_are_listed(listing):
    assert skipped(listing("file,label\nother/c é.png,x\na.jpg,x\nb.jpg,")) == [
        ("other/c é.png", "no such image (line 2)"),
        ("b.jpg", "line 4 gives it no label"),
        ("sub/c é.png", "not in the label file"),
    ]


@pytest.mark.parametrize(
    "text, code, detail",
    [
        ("file,label,sample_weight\n\na.jpg,x,heavy", "bad_weight", "line 3: .*'heavy'"),
        ("file,label,sample_weight\na.jpg,x,-1", "bad_weight", "line 2"),
        ("file;label;sample_weight\na.jpg;x;1,234", "bad_weight", "line 2: .*1,234"),
        ("file,label,sample_weight\na.jpg,x,1\na.jpg,y,2", "conflicting_rows", "line 3: .* line 2"),
        ("file,label,split\na.jpg,x,later", "unknown_split", "line 2"),
        ("file,label\na.jpg,x\nb.jpg,x,y", "malformed_row", "line 3"),
        ('file,label\na.jpg,"x\nb.jpg,y', "unclosed_quote", "line 2"),
        ('file,label,notes\na.jpg,x,"big\nb.jpg,y,', "unclosed_quote", "line 2"),
        ("file,split\na.jpg,train\nb.jpg,test", "missing_column", "line 2"),
        (",file\n0,a.jpg\n1,b.jpg", "missing_column", "line 2"),
        ("file,class_id,category\na.jpg,1,x\nb.jpg,2,x", "ambiguous_label_column", "line 2"),
        ("a.jpg,x,2\nb.jpg,y,3", "ambiguous_label_column", "line 1"),
        ("file,label\ntrain/a.jpg,x\ntest/a.jpg,y", "ambiguous_file_name", "line 3"),
        ("file,label\nz.jpg,x\nw.jpg,y", "no_matching_images", "line 2"),
        ("p,x\nq,y\nr,x", "no_matching_images", "line 1"),
        (
            "file,x,y\na.jpg,1,0\nb.jpg,?,1\nc é.png,0,1\na.jpg,1,0",
            "bad_one_hot_value",
            r"line 3: '\?'",
        ),
        ("x\ny", "no_matching_images", "2 labels .* 3 images"),
        ("file,label,sample_weight\na.jpg,,1\nb.jpg,#REF!,2", "no_labels", "labels.csv"),
        ("file,label,sample_weight\na.jpg,,1\nb.jpg,,2", "no_labels", "labels.csv"),
    ],
)
def test_mistakes_name_the_line(listing, text, code, detail):
    with raises(code) as raised:
        listing(text)
    assert re.search(detail, str(raised.value))


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["2", "10", "2", "about 2"], ("mixed_ids_and_names", "line 4: .*'about 2'")),
        (["2", "10", "2", "#DIV/0!"], [str(n) for n in range(11)]),
        (["2", "2", "2", "2", "2", "none", "none"], ["2", "none"]),
        (["cat", "dog", "dog."], ("similar_class_names", "line 3.*line 2")),
        (["cat", "dog", "ｄｏｇ"], ("similar_class_names", "line 3.*line 2")),
    ],
)
def test_a_slip_does_not_become_a_class(listing, cells, expected):
    names = [f"{i}.jpg" for i in range(len(cells))]
    found = listing(
        "\n".join(map(",".join, zip(names, cells, strict=True))), names, label_separator="none"
    )
    if isinstance(expected, tuple):
        code, detail = expected
        with raises(code) as raised:
            number(found, None, Convert())
        assert re.search(detail, str(raised.value))
    else:
        assert number(found, None, Convert(drop_empty_classes=False, first_id=0)).names == expected


def test_ambiguous_names_and_orders_are_refused(listing):
    with raises("ambiguous_file_name") as raised:
        listing("1.jpg,x", names=["p/1.jpg", "q/1.jpg"])
    assert "line 1: 1.jpg" in str(raised.value)
    assert "p/1.jpg, q/1.jpg" in str(raised.value)
    with raises("ambiguous_image_order"):
        listing("x\ny", names=["10.jpg", "2.jpg"])


@pytest.mark.parametrize("text", ["n2\r\nn1\r\nn2\r\n\r\n", "Label\nn2\nn1\nn2"])
def test_one_label_a_line(listing, text):
    assert list(labels(listing(text)).values()) == [["n2"], ["n1"], ["n2"]]


def test_splits_come_from_a_column_or_from_folders(listing):
    by_column = listing("file,label,split\na.jpg,x,Valid\nb.jpg,y,train")
    by_folder = listing("a.jpg,x\nb.jpg,y", names=["val/a.jpg", "train/b.jpg"])
    for found in (by_column, by_folder):
        assert {row["labels"]: row["split"] for row in kept(found)} == {
            "x": "validation",
            "y": "train",
        }


def test_ids_weights_and_groups_reach_the_records(tmp_path):
    source = make(tmp_path / "photos", *(f"p{i}.jpg" for i in range(40)))
    rows = [f"p{i}.jpg,{'0|3' if i % 2 else '1.0'},{i / 4},patient{i // 4}" for i in range(40)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,sample_weight,group", *rows]))
    summary = convert(source, str(tmp_path / "data"), Convert(labels=str(tmp_path / "labels.csv")))
    assert summary.classes == ["0", "1", "2", "3"]
    assert summary.splits == {"train": 32, "validation": 8}
    assert manifest.read(str(tmp_path / "data")).max_labels == 2
    stored = records(tmp_path / "data")
    for i in range(40):
        record = stored[f"p{i}.jpg"]
        assert (record.classes, record.weight) == (["0", "3"] if i % 2 else ["1"], i / 4)
    assert not crossing(stored, lambda name: int(name[1:-4]) // 4)
