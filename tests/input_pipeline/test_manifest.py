import json

import pytest

from input_pipeline import manifest
from tests import shards
from tests.conftest import raises

VERSION_1 = {
    "format_version": 1,
    "class_names": ["a", "b"],
    "splits": {
        "train": {
            "shards": [{"name": "train-0", "count": 3, "num_bytes": 90, "crc32c": "AAAAAA=="}],
            "class_counts": [1, 2],
        }
    },
    "image_side": 8,
    "max_labels": 1,
    "label_offset": 1,
    "fingerprint": "abc",
}
VERSION_2 = VERSION_1 | {
    "format_version": 2,
    "pixel_range": [0, 4095],
    "digests": {"name": "digests.bin", "crc32c": "AAAAAA==", "kind": "file"},
}


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_an_upgrade_keeps_what_was_stored_and_adds_every_later_field(stored):
    upgraded = manifest.upgrade(stored)
    assert upgraded == upgraded | stored | {"format_version": manifest.FORMAT_VERSION}
    parsed = manifest.parse(json.dumps(stored).encode(), "manifest.json")
    assert parsed.to_json() == upgraded
    assert (parsed.parts, parsed.settings, parsed.outgrown) == (1, None, [])
    assert manifest.upgrade(upgraded) == upgraded


@pytest.mark.parametrize(
    ("old", "new", "code", "detail"),
    [
        ('"a",', "", "damaged_manifest", "2 class_names.* 3 class_counts"),
        ('"a",', "7,", "damaged_manifest", "class_names"),
        ('"count": 6', '"count": "6"', "damaged_manifest", "'6'"),
        ('"count": 6,', "", "damaged_manifest", "'count'"),
        ('"c"', '"c",', "damaged_manifest", "line [67]"),
        ('"format_version": ', '"format_version": -', "damaged_manifest", "format_version"),
        ('"format_version": ', '"format_version": 9', "newer_format", "manifest.json"),
        ('"count": 6', '"count": 5', "damaged_shard", "6 records.* 5"),
    ],
)
def test_a_typo_in_an_edited_manifest_is_refused(tmp_path, old, new, code, detail):
    shards.converted(tmp_path, train=[[0, 1, 2, 0, 1, 2]])
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with raises(code) as caught:
        shards.opened(tmp_path)
    caught.match(detail)
