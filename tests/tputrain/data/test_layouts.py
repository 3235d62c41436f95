"""The layouts of well-known data sets, each read at once or by the command that is offered."""

import collections
import json
import shutil

import pytest

from tests.conftest import tputrain
from tests.tputrain.data.converting import records
from tests.tputrain.data.following import follow

# For each layout, the number of refusals before it is read.
LAYOUTS = {
    "all-zero-rows": 0,
    "channel-files": 1,
    "class-in-file-name": 1,
    "classes-two-levels-down": 1,
    "comment-lines": 1,
    "few-bits-in-16": 0,
    "folders-plus-val-labels": 1,
    "group-column-unused": 0,
    "headerless-split-file-label": 0,
    "holder-folder-as-class": 2,
    "id-joined-files": 2,
    "ids-from-one": 1,
    "json-in-cell": 0,
    "json-labels": 0,
    "keyed-class-names": 0,
    "label-column-other-title": 1,
    "label-file-per-split": 0,
    "label-then-boxes": 1,
    "marks-minus-one": 0,
    "masks-beside-images": 1,
    "parquet": 0,
    "same-names-in-test": 0,
    "space-parted-tags": 1,
    "split-flag-column": 1,
    "split-lists": 1,
    "transposed-idx": 2,
    "webdataset": 0,
}
MORE_LAYOUTS = {
    "answers-in-nested-lists": 1,
    "array-file-labels": 0,
    "channels-as-pages": 1,
    "class-is-two-folders": 1,
    "fourth-band-as-alpha": 1,
    "ids-without-zeros": 0,
    "marker-in-file-name": 1,
    "names-from-image-table": 0,
    "object-in-cell": 0,
    "rows-of-absence": 1,
    "split-lists-per-class": 1,
    "split-names-as-labels": 1,
    "subject-above-class": 1,
    "tiff-of-many-bands": 1,
    "tiff-planes-16-bit": 0,
    "white-is-zero-16-bit": 0,
    "white-on-transparent": 1,
    "workbook-labels": 0,
    "xml-tags": 0,
}


@pytest.fixture
def layout(real_data, tmp_path, monkeypatch):
    def enter(name, archive="layouts"):
        folder = shutil.copytree(real_data(archive) / archive / name, tmp_path / name)
        monkeypatch.chdir(folder)
        return json.loads((folder / "expected.json").read_text())

    return enter


def test_a_table_of_pixels_is_refused_as_one(layout, tmp_path):
    arguments = layout("pixels-in-csv", "more-layouts")["args"]
    assert tputrain("convert", *arguments, data_dir=tmp_path / "data").refusal == "table_as_input"


@pytest.mark.parametrize("name", LAYOUTS | MORE_LAYOUTS)
def test_images(layout, tmp_path, name):
    expected = layout(name, "layouts" if name in LAYOUTS else "more-layouts")
    outcomes, offers = follow(*expected["args"], f"--data_dir={tmp_path / 'data'}")
    assert len(offers) == (LAYOUTS | MORE_LAYOUTS)[name], [outcome.err for outcome in outcomes]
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
            row_means = record.pixels.reshape(len(record.pixels), -1).mean(axis=1)
            assert row_means[0] > row_means[1:].max()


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
