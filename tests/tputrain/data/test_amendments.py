"""--corrections and --groups, in the form that `audit` writes."""

import collections
import re
from pathlib import Path

import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import class_folders, make, records
from tests.tputrain.data.following import follow
from tputrain.data import spreadsheet


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_corrections_relabel_and_exclude_and_keep_the_ids():
    class_folders("in", **{"=a": 5, "b": 5, "c": 1})
    rows = [
        {"file": "=a/0.jpg", "label": "b"},
        {"file": "c/0.jpg", "label": "=a", "confidence": 0.9},
        {"file": "b/1.jpg", "label": "b", "exclude": True},
        {"file": "b/2.jpg", "exclude": True},
    ]
    spreadsheet.write("c.csv", ["file", "label", "exclude", "confidence"], rows)
    result = tputrain("convert", input="in", data_dir="d", corrections="c.csv").json
    assert result["classes"] == ["=a", "b", "c"]
    assert [entry["path"] for entry in result["skipped"]] == ["b/1.jpg", "b/2.jpg"]
    found = {file: record.classes for file, record in records("d").items()}
    assert len(found) == 9
    changed = {file: classes for file, classes in found.items() if [file[:-6]] != classes}
    assert changed == {"=a/0.jpg": ["b"], "c/0.jpg": ["=a"]}


@pytest.mark.parametrize(
    "text, code, detail",
    [
        ("file,label\na/0.jpg,bee", "unknown_class", "line 2: .*bee"),
        ("file,label\na/0.jpg,b\na/0.jpg,a", "conflicting_rows", "line 3"),
        ("file,exclude\na/0.jpg,perhaps", "bad_cell", "line 2: .*perhaps"),
        ("file,label\nz/0.jpg,a", "no_matching_images", "z/0.jpg"),
        ("a/0.jpg,b", "missing_column", "c.csv"),
    ],
)
def test_mistakes_in_corrections(text, code, detail):
    class_folders("in", a=1, b=1)
    Path("c.csv").write_text(text)
    outcome = tputrain("convert", "--dry_run", input="in", corrections="c.csv")
    assert outcome.refusal == code
    assert re.search(detail, outcome.error)


def test_groups_join_those_of_the_input():
    make("in", *(f"{i}.jpg" for i in range(40)))
    rows = [f"{i}.jpg,{'xy'[i % 2]},p{i // 2}" for i in range(40)]
    Path("t.csv").write_text("\n".join(["file,label,group", *rows]))
    rows_of_groups = [{"file": f"{i}.jpg", "group": i // 4} for i in range(40) if i % 4 in (1, 2)]
    spreadsheet.write("g.csv", ["file", "group"], rows_of_groups)
    tputrain("convert", input="in", labels="t.csv", groups="g.csv", data_dir="d")
    sides = collections.defaultdict(set)
    for file, record in records("d").items():
        sides[int(file[:-4]) // 4].add(record.split)
    assert sorted(map(sorted, sides.values())) == [["train"]] * 8 + [["validation"]] * 2


def test_groups_that_cross_the_inputs_splits_lead_to_a_new_draw():
    make("in", *(f"{s}/{c}/{i}.jpg" for s in ("train", "val") for c in "ab" for i in range(5)))
    pairs = [(f"train/{c}/{i}.jpg", f"val/{c}/{i}.jpg") for c in "ab" for i in range(5)]
    rows_of_groups = [{"file": file, "group": at} for at, pair in enumerate(pairs) for file in pair]
    spreadsheet.write("g.csv", ["file", "group"], rows_of_groups)
    assert len(follow("--input=in", "--groups=g.csv", "--data_dir=d").offers) == 1
    stored = records("d")
    assert all(stored[one].split == stored[other].split for one, other in pairs)
