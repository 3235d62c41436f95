import csv
import functools
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image
from sklearn.metrics import precision_score

from hparams import make_config, overrides
from tests.conftest import ROOT, raises, tputrain
from tests.tputrain.serving import clients, formats
from tputrain.serving import runtimes, versions
from tputrain.serving.export_data import ExportData
from tputrain.serving.options import ExportOptions

RELEASED = ROOT / "tests/released"
FITS = {"calibrate": True, "unknown_rate": 0.2}
STEP = 200  # Of `trained`, which then still makes mistakes.


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    @functools.cache
    def version(export_format, **flags):
        flags |= {"export_dir": tmp_path_factory.mktemp("export"), "export_format": export_format}
        return tputrain(
            "export", model_dir=trained, engine="strategy", checkpoint=STEP, **flags
        ).json

    return version


@pytest.fixture(scope="module")
def files(shapes):
    return sorted(shapes.glob("images/validation/*/*.png"))


def answers(export, files, signature="serving_default"):
    opened = runtimes.open_version(export["export_path"])
    return opened.run([file.read_bytes() for file in files], signature)


def stored_description(version):
    return json.loads(Path(version, versions.DESCRIPTION).read_text())


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, value in ours.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(value, theirs[name], atol=1e-4, err_msg=name)
        else:
            assert value.dtype == theirs[name].dtype and (value == theirs[name]).all(), name


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["onnx", "tflite", "keras"])
def test_every_format_answers_as_the_saved_model(exported, files, file_format):
    for signature in ("serving_default", "embeddings"):
        pair = (exported(name, **FITS) for name in (file_format, "saved_model"))
        assert_same(*(answers(export, files, signature) for export in pair))


@pytest.mark.both_stacks
def test_the_temperature_and_unknown_are_applied(exported, files, tmp_path):
    export = exported("onnx", **FITS)
    fitted, plain = answers(export, files), answers(exported("onnx"), files)
    assert plain.keys() == {"classes", "class_names", "probabilities"}
    tempered = np.log(plain["probabilities"]) / export["fitted"]["temperature"]
    assert export["fitted"]["temperature"] != 1
    np.testing.assert_allclose(
        fitted["probabilities"], scipy.special.softmax(tempered, 1), atol=1e-4
    )
    assert fitted["unknown"].sum() == 20  # Of 103.
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    assert answers(export, [tmp_path / "noise.png"])["unknown"].all()


@pytest.mark.parametrize(
    ("file_format", "client"),
    [("onnx", clients.ONNX), ("tflite", clients.LITERT)],
    ids=["onnx", "litert"],
)
@pytest.mark.both_stacks
def test_the_documented_clients_run_without_tputrain(
    exported, files, file_format, client, tmp_path
):
    export = exported(file_format, quantize="int8")
    shutil.copytree(export["export_path"], tmp_path / "export/1")
    Image.open(files[-1]).resize((45, 30)).save(tmp_path / "cat.jpg")
    barred = "import sys; sys.modules.update(tputrain=None, tensorflow=None, keras=None)\n"
    command = [sys.executable, "-I", "-c", barred + clients.PREPROCESS + client]
    name, probability = subprocess.check_output(command, cwd=tmp_path).split()
    expected = answers(export, [tmp_path / "cat.jpg"])
    assert name == expected["class_names"][0]
    assert float(probability) == pytest.approx(expected["probabilities"].max(), abs=0.01)


@pytest.mark.both_stacks
def test_a_plain_tflite_file_keeps_its_one_input_and_output(exported):
    lite = Interpreter(f"{exported('tflite')['export_path']}/model.tflite")
    ends = [*lite.get_input_details(), *lite.get_output_details()]
    assert [(end["name"], end["dtype"], list(end["shape_signature"])) for end in ends] == [
        ("images", np.uint8, [-1, 24, 24, 3]),
        ("Identity", np.float32, [-1, 4]),
    ]
    signature = {"inputs": ["images"], "outputs": ["probabilities"]}
    assert lite.get_signature_list() == {"serving_default": signature}


@pytest.mark.slow
def test_a_plain_saved_model_keeps_the_released_signatures_and_description(engine, tmp_path):
    def ends(version):
        return {
            (name, key): (value.dtype, value.shape.as_list())
            for name, signature in tf.saved_model.load(version).signatures.items()
            for key, value in (
                signature.structured_input_signature[1] | signature.structured_outputs
            ).items()
        }

    then = RELEASED / "a28edab"
    now = tputrain("export", model_dir=then / "run", export_dir=tmp_path, engine=engine).json
    assert ends(now["export_path"]) == ends(str(then / "export/1"))
    old = stored_description(RELEASED / "format-2/export/1") | {"format_version": 6}
    assert stored_description(now["export_path"]).items() >= old.items()


@pytest.mark.parametrize("file_format", ["onnx", "tflite"])
@pytest.mark.parametrize("kind", ["int8", *slow("float16")])
@pytest.mark.both_stacks
def test_quantising_reports_what_the_published_file_does(
    exported, trained, files, file_format, kind
):
    export = exported(file_format, quantize=kind)
    before, after = (export["quantization"][name] for name in ("float32", "quantized"))
    scores = json.loads((trained / "metrics.json").read_text())["evaluations"][0]
    assert before["acc_top1"] == scores["acc_top1"]
    found, exact = answers(export, files), answers(exported(file_format), files)
    labels = np.array([file.parent.name.encode() for file in files], object)
    assert after["acc_top1"] == np.mean(found["class_names"] == labels)
    assert export["quantization"]["agreement"] == np.mean(found["classes"] == exact["classes"])
    assert 1e-6 < np.abs(found["probabilities"] - exact["probabilities"]).mean() < 0.02
    path = Path(export["export_path"], versions.MODEL_FILES[file_format])
    assert after["num_bytes"] == path.stat().st_size and after["latency_ms"] > 0


def test_a_quantisation_that_loses_accuracy_is_not_published(trained, tmp_path, monkeypatch):
    grey = np.full((8, 24, 24, 3), 128, np.uint8)  # These give far too narrow activation ranges.
    monkeypatch.setattr(ExportData, "calibration_images", lambda _: grey)
    flags = {"export_dir": tmp_path, "export_format": "onnx", "quantize": "int8"}
    outcome = tputrain("export", model_dir=trained, **flags)
    assert (outcome.code, outcome.error_code) == (3, "quantization_loss")
    assert not list(tmp_path.iterdir())
    assert tputrain("export", model_dir=trained, max_loss=100, **flags).json


@pytest.mark.parametrize("file_format", ["onnx", *slow("tflite")])
def test_eval_of_an_export_gives_its_runs_scores(exported, trained, shapes, file_format, tmp_path):
    data = (
        {"data_dir": shapes / "images/validation"}
        if file_format == "onnx"
        else {"model_dir": trained}
    )
    folder = Path(exported(file_format)["export_path"]).parent
    found = tputrain("eval", export_dir=folder, csv=tmp_path / "answers.csv", **data).json
    scores = json.loads((trained / "metrics.json").read_text())["evaluations"][0]
    for key in ("step", "num_examples", "acc_top1", "balanced_accuracy", "loss", "ece"):
        assert found[key] == pytest.approx(scores[key], abs=1e-4)
    assert found["num_seen"] == (0 if "model_dir" in data else None) and "fitted_on" not in found
    with open(tmp_path / "answers.csv", encoding="utf-8-sig") as file:
        correct = [row["correct"].lower() == "true" for row in csv.DictReader(file)]
    assert np.mean(correct) == scores["acc_top1"]


@pytest.mark.slow
def test_eval_says_what_was_fitted_and_takes_a_released_export(exported, shapes):
    folder = exported("onnx", **FITS)["export_path"]
    found = tputrain("eval", export_dir=folder, data_dir=shapes / "data").json
    assert found["fitted_on"] == {"split": "validation", "num_examples": 103}
    assert found["num_unknown"] == 20
    then = RELEASED / "a28edab"
    found = tputrain("eval", export_dir=then / "export", data_dir=then / "data").json
    recorded = json.loads((then / "answers.json").read_text())["eval"]["json"]
    assert found["loss"] == pytest.approx(recorded["loss"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("file_format", formats.WITH_GRAPH)
def test_every_label_above_its_own_threshold_is_returned(shapes, files, file_format, tmp_path):
    run = RELEASED / "a28edab/run-multi"
    data = {"data_dir": shapes / "images/validation"}
    names = stored_description(RELEASED / "a28edab/export/1")["class_names"]
    flags = {"export_format": file_format, "thresholds": True, "calibrate": True, "image_size": 24}
    export = tputrain("export", model_dir=run, export_dir=tmp_path, **data, **flags).json
    found, about = answers(export, files), versions.description(export["export_path"])
    assert len(set(about["thresholds"])) > 2 and found["labels"].any() and not found["labels"].all()
    assert (found["labels"] == (found["probabilities"] >= about["thresholds"])).all()
    scores = tputrain("eval", export_dir=tmp_path, **data).json
    rows = {row["class_name"]: row for row in scores["per_class"]}
    for name in names:
        claimed = found["labels"][:, about["class_names"].index(name)]
        truth = [file.parent.name == name for file in files]
        assert rows[name]["precision"] == pytest.approx(precision_score(truth, claimed))


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ({"quantize": "int8"}, "conflicting_flags"),
        ({"unknown_rate": 5}, "bad_flag_value"),
        ({"unknown_rate": 0}, "bad_flag_value"),
        ({"thresholds": True}, "thresholds_need_multi_label"),
        ({"calibrate": True, "split": "train"}, "too_few_images_to_fit"),
        ({"calibrate": True, "data_dir": "nowhere"}, "no_data"),
        ({"unknown_rate": 0.001}, "too_few_images_for_rate"),
    ],
)
def test_what_cannot_be_fitted_is_refused(trained, tmp_path, flags, code):
    assert tputrain("export", model_dir=trained, export_dir=tmp_path, **flags).refusal == code
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_centroids_never_come_from_the_images_that_set_the_distance(
    exported, trained, shapes, tmp_path
):
    images, data = shapes / "images/validation", tmp_path / "data"
    assert tputrain("convert", input=images, data_dir=data, split="100/0").json
    found = exported("onnx", data_dir=data, split="train", **FITS)["fitted"]
    expected = exported("onnx", **FITS)["fitted"]  # Whose centroids are of the run's images.
    assert found["max_distance"] == pytest.approx(expected["max_distance"], rel=1e-3)


def test_without_a_run_one_split_cannot_serve_for_both(shapes, warned):
    settings = {"data.data_dir": str(shapes / "data"), "eval.split": "train"}
    config = overrides.apply(make_config("toy", "eval.isize=24"), settings)
    data = ExportData(config)
    named = overrides.apply(config, {"data.class_names": data.eval_source.class_names})
    with raises("centroids_need_other_split"):
        ExportOptions(unknown_rate=0.05).check(named, data)
    assert len(data.calibration_images()) == 160
    assert warned == ["calibrated_on_scored_split"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "wrong", "flags"),
    [
        ("keras_file._STEP_SLOPE", -1.0, {"export_format": "keras", "unknown_rate": 0.2}),
        ("onnx_file.Model.embed", lambda _, images: np.zeros((len(images), 16)), {}),
        ("onnx_quantization.to_float16", lambda model: spoiled(model), {"quantize": "float16"}),
    ],
    ids=["unknown", "embeddings", "float16"],
)
def test_no_output_escapes_the_self_check(trained, tmp_path, monkeypatch, target, wrong, flags):
    monkeypatch.setattr(f"tputrain.serving.formats.{target}", wrong)
    flags = {"export_dir": tmp_path, "export_format": "onnx", **flags}
    outcome = tputrain("export", model_dir=trained, **flags)
    assert (outcome.code, outcome.error_code) == (1, "self_check_failed")
    assert not list(tmp_path.iterdir())


def spoiled(model):
    kernel = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    kernel.raw_data = bytes(len(kernel.raw_data))
    return model.SerializeToString()


@pytest.mark.slow
def test_flowers_with_resnet18(real_data, tmp_path):
    """A fifth of the flowers is kept from both training and fitting."""
    data, run = tmp_path / "data", tmp_path / "run"
    assert tputrain(
        "convert", input=real_data("flowers") / "flowers", data_dir=data, split="60/20/20"
    ).json
    weights = {"init_from": "hf://timm/resnet18.a1_in1k", "dataset_cfg": "probe"}
    assert tputrain("train", data_dir=data, model_dir=run, **weights).json

    def export(name, **flags):
        return tputrain("export", model_dir=run, export_dir=tmp_path / name, **flags).json

    others = sorted(real_data("imagenet-sample").rglob("*.JPEG"))
    small = export("int8", export_format="onnx", quantize="int8", unknown_rate=0.05)
    before, after = (small["quantization"][name] for name in ("float32", "quantized"))
    assert before["acc_top1"] - after["acc_top1"] <= 0.015 + 1e-9
    assert after["num_bytes"] < 0.3 * before["num_bytes"]
    assert answers(small, others)["unknown"].mean() >= 0.9
    scores = tputrain("eval", export_dir=small["export_path"], data_dir=data, split="test").json
    assert scores["num_unknown"] <= 0.1 * scores["num_examples"]
    onnx, saved = export("onnx", export_format="onnx"), export("saved")
    onnx, saved = (runtimes.open_version(each["export_path"]) for each in (onnx, saved))
    images = [file.read_bytes() for file in others[:32]]
    assert_same(onnx.run(images), saved.run(images))


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "tf2onnx" and find(name))
    flags = {"model_dir": tmp_path / "no-run", "export_dir": tmp_path, "export_format": "onnx"}
    outcome = tputrain("export", **flags)
    assert outcome.refusal == "missing_extra"
    assert "pip install '.[onnx]'" in outcome.error


@pytest.mark.parametrize("file_format", ["onnx", "tflite"])
@pytest.mark.both_stacks
def test_a_damaged_or_newer_export_is_explained(exported, files, file_format, tmp_path):
    version = shutil.copytree(exported(file_format)["export_path"], tmp_path / "1")
    about = stored_description(version)
    (version / versions.DESCRIPTION).write_text(json.dumps(about | {"class_names": ["only"]}))
    assert tputrain("predict", files[0], export_dir=tmp_path).refusal == "wrong_class_count"
    model = version / versions.MODEL_FILES[file_format]
    model.write_bytes(model.read_bytes()[:500])
    assert tputrain("predict", files[0], export_dir=tmp_path).refusal == "damaged_export"
    (version / versions.DESCRIPTION).write_text('{"format_version": 99}')
    assert tputrain("predict", files[0], export_dir=tmp_path).refusal == "newer_format"
    for text in ('{"format_version": 4}', '{"format_version": 1}', "[]", "{"):
        (version / versions.DESCRIPTION).write_text(text)
        with raises("damaged_export"):
            versions.description(str(version))
