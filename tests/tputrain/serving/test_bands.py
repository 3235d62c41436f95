"""A model sees the bands that it was trained on, wherever it is used."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from hparams import Config, errors, overrides
from input_pipeline import receiver
from tests.conftest import tputrain
from tests.runs import train
from tests.tputrain.data.test_images import saved
from tests.tputrain.data.test_tiff import tiff
from tests.tputrain.serving.photos import picture
from tests.tputrain.serving.server.conftest import SAVED_MODEL, TFLITE, copy_version, serving
from tputrain.serving import predict, versions
from training.run.folder import Run

FIVE = np.dstack([np.asarray(picture(seed=0)), np.asarray(picture(seed=1))[..., :2]])
PICKED = saved(FIVE[..., [3, 2, 1]], "PNG")  # The bands 4,3,2.
FIVE_BAND_TIFF = tiff(FIVE, photometric="minisblack", planarconfig="contig")


def answers(export, inputs):
    results = predict.Predictor(str(export)).run(inputs)
    return [result.error or result.outputs["probabilities"] for result in results]


@pytest.mark.parametrize("export", [SAVED_MODEL, TFLITE], ids=["saved_model", "tflite"])
def test_predict_and_serve_pick_the_bands_once(export, tmp_path):
    copy_version(tmp_path / "1", export, bands=[4, 3, 2])
    expected, unpicked = answers(export, [PICKED, saved(FIVE[..., :3], "PNG")])
    assert np.abs(expected - unpicked).max() > 1e-4

    four = FIVE[..., :4]
    inputs = [
        FIVE_BAND_TIFF,
        saved(four, "PNG"),
        Image.fromarray(four),
        FIVE,
        FIVE.transpose(2, 0, 1) / 255,
    ]
    *found, file_error, array_error = answers(tmp_path, [*inputs, PICKED, FIVE[..., :3]])
    np.testing.assert_allclose(found, [expected] * len(inputs), atol=1e-5)
    assert "4,3,2" in file_error and array_error == file_error

    with serving(tmp_path) as client:
        [served] = client.post("/predict", FIVE_BAND_TIFF).json()["predictions"]
        assert served["probability"] == pytest.approx(expected.max(), abs=1e-5)
        assert client.post("/predict", PICKED).status_code == 400


def test_a_model_without_bands_gives_no_answer_for_what_it_would_misread():
    marks = np.full((40, 60, 4), 255, np.uint8)
    marks[10:, :, 3] = 0
    misread = [
        FIVE_BAND_TIFF,
        tiff(FIVE[..., :4], photometric="rgb"),
        FIVE[..., :4],
        saved(marks, "PNG"),
        saved(marks, "WEBP", lossless=True),
        marks,
    ]
    black_marks = marks * np.uint8([0, 0, 0, 1])
    found = answers(TFLITE, [*misread, saved(black_marks, "PNG"), black_marks])
    assert [isinstance(x, str) for x in found] == [True] * len(misread) + [False, False]


@pytest.mark.both_stacks
def test_the_graph_picks_bands_or_refuses():
    def in_graph(bands):
        config = overrides.apply(Config(), {"eval.isize": 16, "data.bands": bands})
        return tf.function(
            lambda content: receiver.images_from_bytes(content[None], config)[0],
            [tf.TensorSpec([], tf.string)],
            autograph=False,
        )

    plain, reordered, grey, fourth = map(in_graph, [None, (3, 1, 2), (2,), (4,)])
    rgb = FIVE[..., :3]
    content = saved(rgb, "PNG")
    np.testing.assert_array_equal(reordered(content), plain(saved(rgb[..., [2, 0, 1]], "PNG")))
    np.testing.assert_array_equal(grey(content), plain(saved(rgb[..., 1], "PNG")))
    photo = saved(rgb, "JPEG")
    np.testing.assert_array_equal(reordered(photo), plain(photo).numpy()[..., [2, 0, 1]])
    for function, file in [
        (fourth, content),
        (grey, saved(FIVE[..., :4], "PNG")),
        (grey, saved(rgb, "PNG", transparency=(1, 2, 3))),
        (grey, saved(rgb, "GIF")),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError) as raised:
            function(file)
        assert errors.from_graph(raised.value.message).code == "bands_not_decodable"


def with_bands(shapes, folder, bands):
    """A copy of the converted shapes, which claims to hold these bands."""
    path = shutil.copytree(shapes / "data", folder / "data") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bands": bands}))
    return folder


@pytest.mark.slow
def test_a_run_keeps_its_bands_and_refuses_data_with_others(shapes, engine, tmp_path):
    own = with_bands(shapes, tmp_path / "own", [3, 2, 1])
    other = with_bands(shapes, tmp_path / "other", [1])
    run, export = tmp_path / "run", tmp_path / "export"
    assert train(other, run, "data.bands=2", engine=engine).refusal == "bands_mismatch"
    assert train(own, run, "data.bands=1|2", engine=engine).code == 2
    assert train(own, run, engine=engine).json
    assert Run(str(run)).read().config.data.bands == (3, 2, 1)

    version = tputrain("export", model_dir=run, export_dir=export, engine=engine).json[
        "export_path"
    ]
    assert versions.description(version)["bands"] == [3, 2, 1]
    assert tputrain("eval", export_dir=export, model_dir=run).json
    for root in (other, shapes):
        assert train(root, run, "train.epochs=3", engine=engine).refusal == "bands_mismatch"
        for model in ({"model_dir": run}, {"export_dir": export}):
            assert tputrain("eval", data_dir=root / "data", **model).refusal == "bands_mismatch"

    content = saved(FIVE[..., :3], "PNG")
    model = tf.saved_model.load(version)
    in_graph = model.signatures["serving_default"](image_bytes=tf.constant([content] * 2))
    np.testing.assert_allclose(answers(export, [content] * 2), in_graph["probabilities"], atol=1e-5)


@pytest.mark.slow
def test_a_run_without_bands_does_not_take_them_on_later(trained, shapes, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    data = with_bands(shapes, tmp_path / "other", [1]) / "data"
    assert tputrain("eval", model_dir=run, data_dir=data).refusal == "bands_mismatch"
    assert tputrain("train", model_dir=run, data_dir=data, epochs=41).refusal == "bands_mismatch"
