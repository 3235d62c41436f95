"""The layouts of well-known data sets, each read at once or by the command that is offered."""

import collections
import json
import shutil

import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import records
from tests.tputrain.data.following import follow

AT_ONCE = [
    "all-zero-rows",
    "few-bits-in-16",
    "headerless-split-file-label",
    "json-in-cell",
    "json-labels",
    "keyed-class-names",
    "label-file-per-split",
    "marks-minus-one",
    "parquet",
    "same-names-in-test",
    "webdataset",
]
WHEN_CORRECTED = [
    "channel-files",
    "class-in-file-name",
    "classes-two-levels-down",
    "comment-lines",
    "folders-plus-val-labels",
    "group-column-unused",
    "holder-folder-as-class",
    "id-joined-files",
    "ids-from-one",
    "label-column-other-title",
    "label-then-boxes",
    "masks-beside-images",
    "space-parted-tags",
    "split-flag-column",
    "split-lists",
    "transposed-idx",
]


@pytest.fixture
def layout(real_data, tmp_path, monkeypatch):
    def enter(name):
        folder = shutil.copytree(real_data("layouts") / "layouts" / name, tmp_path / name)
        monkeypatch.chdir(folder)
        return json.loads((folder / "expected.json").read_text())

    return enter


@pytest.mark.parametrize("name", AT_ONCE + WHEN_CORRECTED)
def test_images(layout, tmp_path, name):
    expected = layout(name)
    outcomes, offers = follow(*expected["args"], f"--data_dir={tmp_path / 'data'}")
    assert len(offers) == (name in WHEN_CORRECTED)
    classes, stored = outcomes[-1].json["classes"], records(tmp_path / "data")
    labels = {file: sorted(record.classes) for file, record in stored.items()}
    assert labels == {file: sorted(names) for file, names in expected["labels"].items()}
    assert classes == expected.get("classes", classes)
    if "splits" in expected:
        assert {file: record.split for file, record in stored.items()} == expected["splits"]
    sides = collections.defaultdict(set)
    for file, group in expected.get("groups", {}).items():
        sides[group].add(stored[file].split)
    assert all(len(splits) == 1 for splits in sides.values())
    for record in stored.values():
        assert record.pixels.max() >= expected.get("min_brightest", 0)
        if expected.get("top_row_brightest"):
            assert record.pixels[0].mean() > max(record.pixels[1:].mean(axis=1).flat)


@pytest.mark.parametrize("name", ["records-further-down", "unlabelled-test-records"])
def test_records(layout, name):
    expected = layout(name)
    found = tputrain("inspect", *expected["args"]).json
    assert not [problem for problem in found["problems"] if problem["severity"] == "error"]
    counts = collections.Counter(
        (expected["splits"][key], label) for key, [label] in expected["labels"].items()
    )
    assert counts == {
        (split, label): count
        for split, details in found["details"].items()
        for label, count in zip(found["classes"], details["class_counts"], strict=True)
    }
