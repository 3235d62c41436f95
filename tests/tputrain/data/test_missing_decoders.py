"""Images that only lack a decoder are refused, not skipped."""

import contextlib
import io
import os
from pathlib import Path

import pytest
from PIL import Image, features

from tests.conftest import ROOT, finish, start, tputrain
from tests.tputrain.data.converting import class_folders, picture, records
from tests.tputrain.data.predicting import shared_export  # noqa: F401
from tputrain.data import decoders, images

RELEASED = ROOT / "tests/released/format-4"
INSTALL = "\npip install pillow-heif"


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif")
    monkeypatch.chdir(tmp_path)
    class_folders("photos", circle=5, cross=5)


@contextlib.contextmanager
def without(name, pillow_name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoders, "MISSING", [x for x in decoders.OPTIONAL if x.format == name])
        patch.setattr(images, "_FORMATS", [x for x in images._FORMATS if x != pillow_name])
        yield


def add(name, file_format="HEIF"):
    Path("photos/cross", name).write_bytes(picture(name, (64, 48), file_format))


def test_an_installation_without_the_extra():
    add("IMG_1.HEIC")
    Path("hidden").mkdir()
    Path("hidden/pillow_heif.py").write_text("raise ImportError")
    env = {"PYTHONPATH": os.path.abspath("hidden")}
    outcome = finish(start("convert", input="photos", data_dir="new", env=env))
    assert outcome.refusal == "missing_decoder"
    assert "cross/IMG_1.HEIC" in outcome.error and INSTALL in outcome.error
    assert not os.path.exists("new")


@pytest.mark.parametrize(
    "name", ["IMG_1.HEIC", "exported.jpg", pytest.param("bare", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "command, flags",
    [
        ("convert", {"input": "photos", "data_dir": "new"}),
        ("train", {"data_dir": "photos", "model_dir": "new", "model_name": "toy", "epochs": 1}),
        ("eval", {"data_dir": "photos", "model_dir": RELEASED / "run", "csv": "new"}),
        ("predict photos", {"export_dir": RELEASED / "export", "csv": "new"}),
    ],
)
def test_every_command_refuses_before_it_writes(name, command, flags):
    add(name)
    with without("HEIC", "HEIF"):
        outcome = tputrain(*command.split(), **flags)
    assert outcome.refusal == "missing_decoder"
    assert name in outcome.error and INSTALL in outcome.error and not os.path.exists("new")


def test_a_dry_run_refuses_too_and_excluded_files_do_not_count():
    add("IMG_1.HEIC")
    with without("HEIC", "HEIF"):
        assert tputrain("convert", "--dry_run", input="photos").refusal == "missing_decoder"
        assert not tputrain("convert", input="photos", data_dir="d", exclude="*.HEIC").json[
            "skipped"
        ]


@pytest.mark.parametrize(
    "name, pillow_name",
    [("AVIF", "AVIF"), ("WebP", "WEBP"), ("JPEG 2000", "JPEG2000"), ("TIFF", "TIFF")],
)
def test_the_formats_that_pillow_may_lack(name, pillow_name):
    if name == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow cannot write AVIF")
    add("bare", pillow_name)
    with without(name, pillow_name):
        outcome = tputrain("convert", input="photos", data_dir="new")
    assert outcome.refusal == "missing_decoder"
    assert f"1 {name} " in outcome.error and "\npip install" in outcome.error


def test_what_reads_without_the_library_is_taken_and_a_damaged_file_is_skipped():
    add("plain.tif", "TIFF")
    Path("photos/cross/cut.heic").write_bytes(picture("cut", (64, 48), "HEIF")[:40])
    with without("TIFF", None):
        [skipped] = tputrain("convert", input="photos", data_dir="new").json["skipped"]
    assert skipped["path"] == "cross/cut.heic" and "cross/plain.tif" in records("new")


def test_an_image_in_memory_gets_the_advice_as_its_error():
    stream = io.BytesIO()
    Image.new("RGB", (64, 48)).save(stream, "HEIF")
    with without("HEIC", "HEIF"), pytest.raises(images.Unreadable, match="pip install pillow-heif"):
        images.prepare(stream.getvalue())


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "exported.jpg"])
def test_a_folder_that_skipped_them_is_not_called_done(name, monkeypatch):
    add(name)
    with without("HEIC", "HEIF"), monkeypatch.context() as patch:
        patch.setattr(images, "check_decoders", lambda _: None)
        assert tputrain("convert", input="photos", data_dir="d").json["skipped"]
    outcome = tputrain("convert", input="photos", data_dir="d")
    assert outcome.refusal == "data_dir_not_empty" and "--extend" in outcome.error
    tputrain("convert", "--extend", input="photos", data_dir="d")
    assert f"cross/{name}" in records("d")
