"""An output replaces its own earlier output, and nothing else."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import ROOT, tputrain
from tests.tputrain.data.converting import picture
from tests.tputrain.data.predicting import shared_export  # noqa: F401
from tputrain.data import shapes

RELEASED = ROOT / "tests/released/format-4"
PHOTO = "photos/circle/0000.png"
PREDICT = "predict photos --export_dir=export"
INSPECT = (
    "inspect --data_dir=photos --model_name=toy --batch_size=4 --preview_count=2 "
    "--hparam_str=data.augname=None"
)
EVAL = "eval --model_dir=run --data_dir=photos"
REPORT = "report --model_dir=run --data_dir=photos --max_images=2"
AUDIT = "audit --data_dir=photos"
TRAIN = "train --data_dir=photos --model_name=toy --epochs=1 --batch_size=4"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes.draw_folder("photos", per_class=3)
    for name in ("run", "export"):
        shutil.copytree(RELEASED / name, name)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(line, code="would_overwrite"):
    before = everything()
    assert tputrain(*line.split()).refusal == code
    assert everything() == before


@pytest.mark.parametrize(
    "line",
    [
        f"predict --export_dir=export --embeddings {PHOTO} photos/cross/0000.png",
        f"{PREDICT} --csv={PHOTO}",
        f"{PREDICT} --csv=labels.csv",
        f"{PREDICT} --csv=reviewed.csv",
        f"{PREDICT} --csv=export/1/saved_model.pb",
        f"{PREDICT} --embeddings=labelled.npz",
        f"{PREDICT} --embeddings=run/trained_on.npz",
        f"{PREDICT} --csv=link.png",
        f"{PREDICT} --csv=broken-link",
        f"{PREDICT} --csv=pipe",
        f"{EVAL} --csv=labels.csv",
        f"{EVAL} --csv=run/config.yaml",
        f"{EVAL} --export_dir=export --csv=labels.csv",
        f"{REPORT} --output=index.html",
        f"{INSPECT} --preview={PHOTO}",
        f"{INSPECT} --preview=link.png",
    ],
)
def test_a_file_of_another_kind_is_refused(line):
    write("labels.csv", b"file,label\n1.jpg,cat\n")
    write("reviewed.csv", b"file,rank,class,class_name,probability,error,my notes\r\n")
    write("index.html", b"<!doctype html>\n<html>\n<title>My notes on tputrain</title>")
    np.savez("labelled.npz", files=["1.jpg"], embeddings=[[1.0]], labels=[0])
    os.symlink(PHOTO, "link.png")
    os.symlink("unmounted/1.jpg", "broken-link")
    os.mkfifo("pipe")
    assert_refused(line)


@pytest.mark.parametrize(
    "line, theirs",
    [
        (REPORT, "run/report.html"),
        (f"{INSPECT} --preview_dir=out", "out/augmented-00900.png"),
        (f"{INSPECT} --preview_dir=out", "out/augmented.csv"),
        (f"{AUDIT} --output=out", "out/audit.html"),
        (f"{AUDIT} --output=out", "out/groups.csv"),
        (f"{AUDIT} --output=out", "out/corrections.csv"),
        (f"{TRAIN} --model_dir=out", "out/metrics.json"),
        (f"{TRAIN} --model_dir=out", "out/checkpoint"),
        (f"{TRAIN} --model_dir=out", "out/model.ckpt-7.h5"),
        (f"{TRAIN} --model_dir=out", "out/archive/best.json"),
    ],
)
def test_so_is_a_folder_with_such_a_file(line, theirs):
    write(theirs, picture(theirs, file_format="PNG"))
    assert_refused(line)


@pytest.mark.parametrize("theirs", ["images/circle/0000.png", "export/1/saved_model.pb"])
def test_the_demo_stays_out_of_the_users_folders(theirs, monkeypatch):
    monkeypatch.setattr("tputrain.commands.convert.run", lambda _: pytest.fail("It has begun."))
    write(f"out/{theirs}", picture(theirs, (32, 32), "PNG"))
    assert_refused("demo --work_dir=out")


def test_the_demo_goes_on_in_its_own_folder():
    shapes.draw_folder("out/images", per_class=1)
    write("out/data/notes.txt", b"This stops it at its next step.")
    assert tputrain("demo", work_dir="out").refusal == "data_dir_not_empty"


def test_no_output_is_put_among_the_images():
    os.symlink("photos/circle", "link")
    assert_refused(f"{INSPECT} --preview=link/grid.png", "output_inside_input")
    assert_refused(f"{INSPECT} --preview_dir=photos/augmented", "output_inside_input")
    assert_refused(f"{AUDIT} --output=link/audit", "output_inside_input")


def test_two_outputs_need_two_files():
    assert_refused(f"{PREDICT} --csv=out --embeddings=./out", "conflicting_flags")


@pytest.mark.parametrize(
    "line, written, other_command",
    [
        (f"{PREDICT} --csv=out.csv --embeddings=out.npz", "out.csv", f"{EVAL} --csv=out.csv"),
        pytest.param(
            f"{EVAL} --csv=out.csv", "out.csv", f"{PREDICT} --csv=out.csv", marks=pytest.mark.slow
        ),
        pytest.param(
            f"{REPORT} --output=audit/audit.html", "audit/audit.html", AUDIT, marks=pytest.mark.slow
        ),
        pytest.param(
            AUDIT, "audit/audit.html", f"{REPORT} --output=audit/audit.html", marks=pytest.mark.slow
        ),
        pytest.param(
            f"{INSPECT} --preview=grid.png --preview_dir=out",
            "grid.png",
            f"{INSPECT} --preview=out/augmented-00000.png",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["predict", "eval", "report", "audit", "inspect"],
)
def test_a_command_replaces_its_own_output_and_no_other_commands(line, written, other_command):
    assert tputrain(*line.split()).json
    with open(written, "ab") as file:
        file.write(b"stale")
    assert tputrain(*line.split()).json and not Path(written).read_bytes().endswith(b"stale")
    assert_refused(other_command)


def test_an_empty_file_is_replaced_and_a_link_is_written_through():
    write("results/answers.csv", b"")
    os.symlink("results/answers.csv", "latest.csv")
    assert tputrain(*PREDICT.split(), csv="latest.csv").json
    assert os.path.islink("latest.csv") and PHOTO in Path("results/answers.csv").read_text()


def test_in_a_bucket(gcs):  # noqa: F811
    gcs.put("labels.csv", b"file,label\n")
    assert tputrain(*PREDICT.split(), csv=gcs.url("labels.csv")).refusal == "would_overwrite"
    for _ in range(2):
        assert tputrain(*PREDICT.split(), csv=gcs.url("a.csv"), embeddings=gcs.url("a.npz")).json
    assert gcs.objects["labels.csv"] == b"file,label\n"
