"""An export is scored with its own run, by its own classes, on the pixels that it is served."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.conftest import ROOT, tputrain
from tests.tputrain.second_run import folders
from tests.tputrain.second_run.folders import COLOURS, ENGINE
from tputrain.serving import versions

KERAS = {"export_format": "keras", **ENGINE}


@pytest.fixture(scope="module")
def root(tmp_path_factory, trained):
    """The probe `a` and its `export`; and `b`, of other images, with its classes in reverse."""
    root = tmp_path_factory.mktemp("exports")
    photos = folders.draw_folder(root / "photos")
    assert folders.probe(photos, root / "a", trained, export_dir=root / "export", **KERAS).json
    (root / "reversed.txt").write_text("\n".join(reversed(COLOURS)))
    others = folders.draw_folder(root / "others", seed=500)
    assert folders.probe(others, root / "b", trained, class_names=root / "reversed.txt").json
    return root


@pytest.fixture
def older(root, tmp_path):
    """The export, as a release that named no run described it."""
    path = shutil.copytree(root / "export", tmp_path / "export") / "1" / versions.DESCRIPTION
    description = json.loads(path.read_text())
    for name in ("run_id", "data_set_id", "chosen_on"):
        del description[name]
    path.write_text(json.dumps(description | {"format_version": 3}))
    return tmp_path / "export"


def test_another_run_is_refused(root):
    flags = {"export_dir": root / "export", "data_dir": root / "photos"}
    assert tputrain("eval", model_dir=root / "a", **flags).json["num_seen"] == 24
    assert tputrain("eval", model_dir=root / "b", **flags).refusal == "export_of_other_run"


def test_an_older_export_is_matched_to_its_run_by_its_weights(root, older):
    flags = {"export_dir": older, "data_dir": root / "photos"}
    assert tputrain("eval", model_dir=root / "a", **flags).json["num_seen"] == 24
    scores = tputrain("eval", export_dir=older, model_dir=root / "b").json
    assert scores["num_seen"] is None and scores["acc_top1"] == 1
    assert [row["class_name"] for row in scores["per_class"]] == list(reversed(COLOURS))


@pytest.mark.slow
def test_a_released_export_is_matched_to_its_run_and_to_no_other_classes(root):
    release = ROOT / "tests/released/format-4"
    flags = {"export_dir": release / "export", "data_dir": release / "data"}
    assert tputrain("eval", model_dir=release / "run", **flags).json["num_seen"] == 0
    assert tputrain("eval", model_dir=root / "a", **flags).refusal == "other_classes"


@pytest.mark.slow
def test_an_export_is_scored_with_its_own_crop_and_not_with_its_runs(root, tmp_path):
    flags = {"model_dir": root / "a", "hparam_str": "data.whole_image=false"}
    flags["hparam_str"] += ",data.preprocessing=timm,data.crop_pct=0.5"
    assert tputrain("export", export_dir=tmp_path, **flags, **KERAS).json
    scores = tputrain("eval", export_dir=tmp_path, model_dir=root / "a").json
    assert scores["loss"] == pytest.approx(
        tputrain("eval", **flags, **ENGINE).json["loss"], abs=1e-5
    )


def test_an_export_names_its_run_and_holds_no_path(root):
    text = (root / "export/1" / versions.DESCRIPTION).read_text()
    description, config = json.loads(text), (root / "a/config.yaml").read_text()
    assert description["run_id"] in config and description["data_set_id"] in config
    assert "/" not in text


def test_class_names_cannot_swap_the_models_own(root, tmp_path):
    flags = {"export_dir": tmp_path, "class_names": root / "reversed.txt", **KERAS}
    assert tputrain("export", model_dir=root / "a", **flags).refusal == "wrong_class_order"


@pytest.fixture(scope="module")
def deep(root):
    """Grey images of 12 bits as PNG, and of floats as TIFF."""
    random = np.random.default_rng(0)
    for colour in COLOURS:
        (root / "deep" / colour).mkdir(parents=True)
        values = random.integers(0, 4096, (16, 16))
        Image.fromarray(values.astype(np.uint16)).save(root / "deep" / colour / "a.png")
        floats = Image.fromarray(np.float32(values / 4095))
        floats.save(root / "deep" / colour / "b.tiff")
    return root / "deep"


@pytest.mark.parametrize(
    "scored", ["model_dir", pytest.param("export_dir", marks=pytest.mark.slow)]
)
def test_eval_and_predict_see_the_same_pixels(root, deep, tmp_path, scored):
    what = {scored: root / ("a" if scored == "model_dir" else "export"), **ENGINE}
    assert tputrain("eval", data_dir=deep, csv=tmp_path / "eval.csv", **what).json
    with open(tmp_path / "eval.csv", encoding="utf-8-sig") as file:
        evaluated = {row["file"]: row for row in csv.DictReader(file)}
    predictions = tputrain("predict", deep, export_dir=root / "export").json["predictions"]
    assert len(predictions) == len(evaluated) == 6
    for predicted in predictions:
        row = evaluated[predicted["file"].removeprefix(f"{deep}/")]
        assert row["answer"] == predicted["class_name"]
        assert float(row["probability"]) == pytest.approx(predicted["probability"], abs=1e-4)


def test_shards_of_another_pixel_range_are_refused(root, deep, tmp_path):
    flags = {"pixel_range": "0,4095", "split": "50/50"}
    assert tputrain("convert", input=deep, data_dir=tmp_path / "data", **flags).json
    flags = {"model_dir": root / "a", "data_dir": tmp_path / "data", **ENGINE}
    assert tputrain("eval", **flags).refusal == "pixel_range_mismatch"
    assert tputrain("eval", hparam_str="data.pixel_range=0|1023", **flags).code == 2
    assert tputrain("eval", hparam_str="data.pixel_range=0|4095", **flags).json
