import csv
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import ExifTags, Image

from input_pipeline.decode import decode
from tests.conftest import ROOT, raises
from tests.tputrain.serving.photos import damaged_jpeg, encoded, picture
from tputrain.api.requests import Predict
from tputrain.api.results import Predictions
from tputrain.commands import predict as predict_command
from tputrain.commands.predict import describe
from tputrain.data import images, turning
from tputrain.serving import image_inputs, predict, runtimes
from tputrain.serving.upgrade import upgrade

RELEASE = ROOT / "tests/released/a28edab"
EXPORT = RELEASE / "export"


@pytest.fixture(scope="module")
def model():
    return predict.Predictor(str(EXPORT))


@pytest.fixture
def batches(model, monkeypatch):
    """The files that reach the export, batch by batch."""
    seen = []
    run = model._runtime.run

    def record_and_run(images, signature):
        seen.append(images)
        return run(images, signature)

    monkeypatch.setattr(model._runtime, "run", record_and_run)
    return seen


def predictions(model, inputs):
    return [result.to_prediction(model.class_names, 1).to_json() for result in model.run(inputs)]


def probabilities(model, files):
    return [result.outputs["probabilities"] for result in model.run(files)]


@pytest.mark.both_stacks
def test_what_the_export_decodes_is_passed_on_and_gets_converts_answer(model, batches):
    image, files = picture(), []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        files.append(encoded(image, "JPEG", exif=exif))
    files += [encoded(image.convert("CMYK"), "JPEG"), encoded(image, "BMP"), encoded(image, "GIF")]
    image.putalpha(picture(seed=1).convert("L"))
    files.append(encoded(image, "PNG", exif=exif))
    found = probabilities(model, files)
    assert batches == [files]
    expected = probabilities(model, [encoded(images.upright(file), "PNG") for file in files])
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert np.abs(np.subtract(found[0], found[5])).max() > 2e-4  # So a missed rotation would show.


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("size", [(160, 128), (160, 120), (163, 125)])
def test_a_sideways_jpeg_is_seen_as_evaluation_sees_it(model, batches, monkeypatch, size, is_large):
    """Rotating these sizes shifts none of the JPEG's blocks, its colour blocks, and all of them."""
    monkeypatch.setattr(turning, "_LARGE_PIXELS", 0 if is_large else 10**6)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise = np.random.default_rng(0).integers(-12, 13, (*size[::-1], 3))
    pixels = (np.asarray(picture(*size)) + noise).clip(0, 255).astype(np.uint8)
    content = encoded(Image.fromarray(pixels), "JPEG", quality=92, exif=exif)
    predictions(model, [content])
    [[served]], stored = batches, images.prepare(content).content
    seen, evaluated = (decode(tf.constant(file)).numpy().astype(int) for file in (served, stored))
    assert seen.shape == (*size, 3) and np.abs(seen - evaluated).mean() < 1


@pytest.mark.slow
def test_published_samples_of_every_format_get_converts_answer(model, real_data):
    files, stored = [], []
    for path in images.find_images(str(real_data("image-formats"))):
        try:
            content = Path(path).read_bytes()
            stored.append(images.prepare(content).content)
            files.append(content)
        except images.Unreadable:
            assert "error" in predictions(model, [path])[0]
    assert len(files) > 50
    expected = probabilities(model, stored)
    np.testing.assert_allclose(probabilities(model, files), expected, atol=3e-4)


@pytest.mark.both_stacks
def test_what_only_pillow_forgives_is_answered_and_damage_fails_alone(model):
    sound = encoded(picture(), "PNG")
    wrong_checksum = sound[:-13] + bytes([sound[-13] ^ 1]) + sound[-12:]
    rows = predictions(
        model, [sound, damaged_jpeg(), wrong_checksum, encoded(picture(), "JPEG")[:-99]]
    )
    assert ["damaged" in row.get("error", "") for row in rows] == [False, True, False, True]
    assert rows[2]["probability"] == pytest.approx(rows[0]["probability"], abs=1e-6)


def test_batches_are_bounded_by_pixels_and_by_count(model, batches, monkeypatch):
    monkeypatch.setattr(image_inputs, "BATCH_PIXELS", 10_000)
    sides = [60, 60, 60, 200, *[4] * 33]
    predictions(model, [encoded(picture(side, side), "JPEG") for side in sides])
    assert list(map(len, batches)) == [2, 1, 1, 32, 1]


@pytest.mark.parametrize(
    ("file_format", "stated", "is_refused"),
    [
        ("saved_model", {}, True),
        ("saved_model", {"whole_image": True}, True),
        ("saved_model", {"preprocessing": "default"}, False),
        ("saved_model", {"format_version": 4, "pixel_range": None, "quantize": None}, False),
        ("tflite", {}, False),
    ],
)
def test_a_strip_is_refused_only_where_it_would_fill_the_memory(file_format, stated, is_refused):
    description = upgrade(
        {"format_version": 1, "image_size": 224, "preprocessing": "timm"} | stated
    )
    preparer = image_inputs.ImagePreparer(
        types.SimpleNamespace(description=description, file_format=file_format)
    )
    strip = encoded(Image.new("L", (200_000, 1)), "PNG")
    if is_refused:
        with pytest.raises(images.Unreadable, match="200,000 x 1 pixels is too thin"):
            preparer.prepare(strip)
    else:
        assert preparer.prepare(strip).num_pixels == 200_000


def test_embeddings_are_the_signatures_and_keep_their_files_names(model, tmp_path):
    photos = shutil.copytree(RELEASE / "images/validation/cross", tmp_path / "ü")
    (photos / "0000a.png").write_bytes(b"text")
    request = Predict(photos, export_dir=EXPORT, embeddings=tmp_path / "out/e.npz")
    found = predict_command.run(request, model).to_json()
    assert [len(row) for row in found["predictions"]] == [4, 2, 4]
    stored, paths = np.load(tmp_path / "out/e.npz"), [photos / "0000.png", photos / "0001.png"]
    assert stored["files"].tolist() == list(map(str, paths))
    loaded = model._runtime._model
    expected = loaded.signatures["embeddings"](tf.constant([path.read_bytes() for path in paths]))
    np.testing.assert_allclose(stored["embeddings"], expected["embeddings"], atol=1e-6)


@pytest.mark.parametrize("flag", ["csv", "embeddings"])
def test_a_folder_as_the_output_is_refused_before_the_work(model, batches, flag, tmp_path):
    request = Predict(RELEASE / "images", export_dir=EXPORT, **{flag: tmp_path})
    with raises("output_is_folder"):
        predict_command.run(request, model)
    assert not batches


@pytest.mark.both_stacks
def test_the_first_releases_tflite_export_answers_as_its_saved_model(model):
    lite = predict.Predictor(str(Path(__file__).with_name("a28edab_tflite")))
    found, expected = (
        predictions(each, [str(RELEASE / "images/validation")]) for each in (lite, model)
    )
    assert found == [pytest.approx(row, abs=1e-5) for row in expected]
    with raises("no_embeddings"):
        list(lite.run([b""], embed=True))


@pytest.mark.both_stacks
def test_a_released_tflite_file_with_bool_outputs_gives_its_decisions():
    """59acea5 exported a28edab's `run-multi` with --thresholds and --unknown_rate=0.2."""
    export = runtimes.open_version(str(Path(__file__).with_name("bool_tflite")))
    details = Interpreter(export.model_file).get_output_details()
    stored_as_bool = [output["name"] for output in details if output["dtype"] == np.bool_]
    assert stored_as_bool == ["labels", "unknown"]

    files = sorted(RELEASE.glob("images/*/*/*.png"))
    outputs = export.run([file.read_bytes() for file in files])
    expected = {
        "labels": outputs["probabilities"] >= export.description["thresholds"],
        "unknown": outputs["distance"] > export.description["max_distance"],
    }
    assert outputs["distance"].shape == (len(files),)
    for name, decisions in expected.items():
        assert decisions.any() and not decisions.all()
        np.testing.assert_array_equal(outputs[name], decisions, strict=True)


def test_labels_and_unknown_reach_the_json_the_text_and_the_csv(tmp_path):
    def row(name, labels, unknown):
        outputs = {"classes": 1, "probabilities": np.array([0.25, 0.75, 0.5])}
        outputs |= {"labels": np.array(labels, bool), "unknown": np.bool_(unknown)}
        return predict.ImageResult(name, outputs).to_prediction("abc", 1)

    rows = [row("x", [1, 0, 1], False), row("y", [0, 0, 0], False), row("z", [0, 1, 0], True)]
    result = Predictions(predictions=rows)
    assert rows[1].to_json() == {
        "file": "y",
        "class": 1,
        "class_name": "b",
        "probability": 0.75,
        "labels": [],
        "unknown": False,
    }
    assert [label.class_id for label in result[0].labels] == [2, 0]
    assert describe(result).splitlines() == [
        "x: c 50.0%, a 25.0%",
        "y: no label (nearest: b 75.0%)",
        "z: unknown (nearest: b 75.0%)",
    ]
    path = tmp_path / "out.csv"
    predict.write_csv(str(path), rows, [{}] * len(rows))
    lines = csv.DictReader(path.read_text("utf-8-sig").splitlines())
    keys = "file", "class_name", "above_threshold", "unknown"
    assert [" ".join(map(line.get, keys)) for line in lines] == [
        "x b False False",
        "x c True False",
        "x a True False",
        "y b False False",
        "z b True True",
    ]
