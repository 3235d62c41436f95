import csv
import functools
import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image, ImageOps

from tests.conftest import HAS_ESTIMATOR, tputrain
from tests.runs import train
from tputrain.serving.formats import keras_file

DEFAULT_ENGINE = "estimator" if HAS_ESTIMATOR else "strategy"

# Nothing of this project, and no Keras object, is within this script's reach.
SERVE = """
import json, pathlib, sys
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
serve = model.signatures["serving_default"]
files = [pathlib.Path(path).read_bytes() for path in sys.argv[2:]]
answers = [serve(image_bytes=tf.constant(part)) for part in (files[:1], files[1:8], files[8:])]
print(json.dumps([name.decode() for answer in answers for name in answer["class_names"].numpy()]))
"""


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    @functools.cache
    def version(engine, export_format="saved_model"):
        flags = {"export_dir": tmp_path_factory.mktemp("export"), "export_format": export_format}
        return tputrain("export", model_dir=trained, engine=engine, **flags).json["export_path"]

    return version


@pytest.fixture(scope="module")
def files(shapes):
    return sorted(shapes.glob("images/validation/*/*.png"))


@functools.cache
def loaded(folder):
    return tf.saved_model.load(folder)


def answer(folder, paths, signature="serving_default"):
    contents = tf.constant([Path(path).read_bytes() for path in paths])
    return {
        k: v.numpy() for k, v in loaded(folder).signatures[signature](image_bytes=contents).items()
    }


def test_tensorflow_alone_serves_evals_accuracy(exported, trained, files, engine, tmp_path):
    Image.open(files[0]).save(tmp_path / "first.jpg", quality=100, subsampling=0)
    command = [sys.executable, "-I", "-c", SERVE, exported(engine), *files, "first.jpg"]
    *names, of_jpeg = json.loads(subprocess.check_output(command, cwd=tmp_path))
    scores = json.loads((trained / "metrics.json").read_text())["evaluations"][-1]
    assert np.mean([file.parent.name for file in files] == np.array(names)) == scores["acc_top1"]
    assert of_jpeg == names[0]


@pytest.mark.slow
def test_saved_model_cli_answers(exported, files, engine, tmp_path):
    Image.open(files[-1]).save(tmp_path / "last.jpg")
    paths = [files[0], tmp_path / "last.jpg"]
    np.save(tmp_path / "files.npy", np.array([path.read_bytes() for path in paths]))
    tool = [Path(sys.executable).with_name("saved_model_cli"), "run", "--dir", exported(engine)]
    tool += ["--tag_set=serve", "--signature_def=serving_default", "--inputs=image_bytes=files.npy"]
    subprocess.run([*tool, "--outdir=out"], cwd=tmp_path, check=True, capture_output=True)
    expected = answer(exported(engine), paths)["probabilities"]
    np.testing.assert_allclose(np.load(tmp_path / "out/probabilities.npy"), expected, atol=1e-5)


@pytest.mark.both_stacks
def test_signatures_for_decoded_images_and_embeddings(exported, files, engine):
    folder, images = exported(engine), tf.constant(np.stack([Image.open(f) for f in files[:3]]))
    for name, output in (("serving_default", "probabilities"), ("embeddings", "embeddings")):
        found = loaded(folder).signatures[f"images:{name}"](images=images)[output]
        np.testing.assert_allclose(found, answer(folder, files[:3], name)[output], atol=1e-6)
    assert found.shape == (3, 16)


@pytest.mark.both_stacks
def test_other_formats_give_the_saved_models_probabilities(exported, files):
    images = np.stack([Image.open(file) for file in files[::10]])
    expected = answer(exported(DEFAULT_ENGINE), files[::10])["probabilities"]
    lite = Interpreter(f"{exported('auto', 'tflite')}/model.tflite")
    assert not [op for op in lite._get_ops_details() if op["op_name"].startswith("Flex")]
    lite.allocate_tensors()
    for image, probabilities in zip(images, expected, strict=True):
        lite.set_tensor(lite.get_input_details()[0]["index"], image[None])
        lite.invoke()
        found = lite.get_tensor(lite.get_output_details()[0]["index"])
        np.testing.assert_allclose(found[0], probabilities, atol=1e-3)
    plain = keras.models.load_model(f"{exported('auto', 'keras')}/model.keras")
    np.testing.assert_allclose(plain(images.astype(np.float32)), expected, atol=1e-3)


def test_formats_do_not_share_a_folder(trained, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/saved_model.pb").touch()
    flags = {"export_dir": tmp_path, "export_format": "tflite"}
    assert tputrain("export", model_dir=trained, **flags).refusal == "other_export_format"


def test_an_export_that_disagrees_is_not_published(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(keras_file, "normalize", lambda pixels, mode: pixels)
    outcome = tputrain("export", model_dir=trained, export_dir=tmp_path, export_format="keras")
    assert (outcome.code, outcome.error_code) == (1, "self_check_failed")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_exif_file_is_served_as_its_upright_copy(exported, engine, real_data, tmp_path):
    originals = sorted(real_data("image-formats").rglob("exif/*.jpg"))
    copies = [tmp_path / f"{path.stem}.png" for path in originals]
    for path, copy in zip(originals, copies, strict=True):
        ImageOps.exif_transpose(Image.open(path)).save(copy, compress_level=1)
    ours, theirs = (answer(exported(engine), each)["probabilities"] for each in (originals, copies))
    assert len(ours) >= 8
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_predict_takes_any_format_and_keeps_names_as_text(exported, trained, files, tmp_path):
    names = ["=1+1", "<b>x</b>", "café, crème", "-2"]
    (tmp_path / "names.json").write_text(json.dumps(names))
    folder = {"export_dir": tmp_path / "export"}
    flags = {"class_names": tmp_path / "names.json", "export_format": "keras"}
    assert tputrain("export", model_dir=trained, **folder, **flags).json
    photos = tmp_path / "photos"
    photos.mkdir()
    Image.open(files[0]).save(photos / "a.jpg", "WEBP", lossless=True)
    (photos / "b.png").write_bytes(files[0].read_bytes()[:60])
    (photos / ".DS_Store").write_bytes(b"junk")
    outcome = tputrain("predict", photos, top_k=4, csv=tmp_path / "out.csv", **folder)
    good, bad = outcome.json["predictions"]
    (expected,) = answer(exported(DEFAULT_ENGINE), files[:1])["probabilities"]
    assert (good["class"], good["class_name"]) == (expected.argmax(), names[expected.argmax()])
    ranked = [row["probability"] for row in good["top_k"]]
    assert ranked == pytest.approx(sorted(expected)[::-1], abs=1e-5)
    assert bad.keys() == {"file", "error"} and "truncated" in bad["error"]
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    by_class = [float(rows[0][f"probability_{name}"]) for name in names]
    assert by_class == pytest.approx(expected, abs=1e-5)
    cells = {row["class_name"] for row in rows}
    assert cells == {"'=1+1", "<b>x</b>", "café, crème", "'-2", ""}


USERS_MODEL = """
import keras
def build_model(num_classes, size):
    layers = keras.layers
    return keras.Sequential([
        keras.Input((size, size, 3)), layers.Conv2D(4, 3), layers.BatchNormalization(),
        layers.GlobalAveragePooling2D(), layers.Dropout(0.1), layers.Dense(num_classes),
    ])
"""
FAMILIES = [
    "resnet9",
    "resnet18",
    "efficientnet-b0",
    "efficientnetv2-b0",
    "mobilenet",
    "densenet121",
    "nasnetmobile",
    "airbench",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mine.py", *FAMILIES])
def test_every_family_takes_a_step_and_exports(shapes, tmp_path, monkeypatch, engine, name):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(USERS_MODEL)
    hparams = "train.max_steps=1,train.optimizer=sgd,eval.isize=32,eval.every_steps=0"
    done = train(shapes, "run", hparams, model_name=name, engine=engine, export_dir="export").json
    assert done["step"] == 1 and (tmp_path / "export/1/saved_model.pb").exists()
