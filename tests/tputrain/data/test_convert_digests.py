import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from input_pipeline import manifest
from tests.tputrain.data.converting import class_folders, contents, image_table, records
from tputrain.api.requests import Convert
from tputrain.data import turning
from tputrain.data.convert.pipeline import convert


def digests(data):
    """Each record's, by its name."""
    rows = image_table(data)
    return {name: bytes.fromhex(rows[name]["file_digest"]) for name in records(data)}


@pytest.mark.parametrize("max_side", [None, 6])
def test_each_record_has_its_source_file_s_digest(tmp_path, max_side):
    source, data = tmp_path / "photos", tmp_path / "data"
    convert(class_folders(source, a=20, b=20), str(data), Convert(max_side=max_side))
    assert manifest.read(str(data)).digests.kind == "file"
    for name, digest in digests(data).items():
        assert digest == hashlib.sha256((source / name).read_bytes()).digest()[:8]


@pytest.mark.both_stacks
def test_an_array_s_digest_is_of_its_values_as_they_came(tmp_path):
    pixels = np.random.default_rng(0).random((20, 5, 6, 3))
    np.savez(tmp_path / "a.npz", x=pixels, y=np.arange(20) % 2)
    convert(str(tmp_path / "a.npz"), str(tmp_path / "data"), Convert(pixel_range="0,0.5"))
    assert manifest.read(str(tmp_path / "data")).digests.kind == "array"
    assert digests(tmp_path / "data") == {
        f"a.npz/x[{i}]": hashlib.sha256(image).digest()[:8] for i, image in enumerate(pixels)
    }


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(bytes(80))])
def test_repeating_convert_mends_the_table(tmp_path, damage):
    source, data = class_folders(tmp_path / "photos", a=5, b=5), tmp_path / "data"
    convert(source, str(data))
    whole = contents(data)
    damage(data / "images.parquet")
    assert not convert(source, str(data)).already_done
    assert contents(data) == whole


def test_a_folder_of_version_1_opens_and_is_whole(tmp_path):
    source, data = class_folders(tmp_path / "photos", a=5, b=5), tmp_path / "data"
    convert(source, str(data))
    written = json.loads((data / "manifest.json").read_text())
    del written["digests"], written["pixel_range"]
    (data / "manifest.json").write_text(json.dumps(written | {"format_version": 1}))
    (data / "images.parquet").unlink()
    assert convert(source, str(data)).already_done
    assert manifest.read(str(data)).digests is None


def sideways_folders(source):
    (exif := Image.Exif())[0x0112] = 6
    for path in Path(class_folders(source, a=5, b=5)).rglob("*.jpg"):
        Image.open(path).save(path, exif=exif)
    return source


def test_turned_photos_are_known_by_their_sources_however_they_were_stored(tmp_path, monkeypatch):
    source = sideways_folders(tmp_path / "photos")
    shutil.copy(source / "a/0.jpg", source / "b/copy.jpg")
    old, new = tmp_path / "old", tmp_path / "new"
    with monkeypatch.context() as patch:  # As earlier releases did.
        patch.setattr(turning, "has_tables", lambda _: False)
        before = convert(str(source), str(old))
    assert convert(str(source), str(new)).duplicates == before.duplicates != []
    assert digests(new) == digests(old)
    assert {record.image[:2] for record in records(old).values()} == {b"\x89P"}
    assert {record.image[:2] for record in records(new).values()} == {b"\xff\xd8"}
    assert convert(str(source), str(old)).already_done
    assert convert(str(source), str(old), Convert(extend=True)).already_done


def test_an_unfinished_folder_of_turned_pngs_is_finished_as_a_new_one(tmp_path, monkeypatch):
    source = sideways_folders(tmp_path / "photos")
    old, new = tmp_path / "old", tmp_path / "new"
    with monkeypatch.context() as patch:
        patch.setattr(turning, "has_tables", lambda _: False)
        convert(str(source), str(old))
    for name in ("manifest.json", "images.parquet", "train-00003-of-00008"):
        (old / name).unlink()
    for folder in (old, new):
        convert(str(source), str(folder))
    assert contents(old) == contents(new)


def test_raw_records_hold_a_turned_photo_s_own_pixels(tmp_path):
    source = sideways_folders(tmp_path / "photos")
    convert(str(source), str(tmp_path / "data"), Convert(record_format="raw"))
    assert len(stored := records(tmp_path / "data")) == 10
    for name, record in stored.items():
        assert record.image == ImageOps.exif_transpose(Image.open(source / name)).tobytes()
