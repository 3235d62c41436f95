"""The published SigLIP on the flowers. Skipped without the weights and the photos."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tests.conftest import tputrain
from tests.models.weights.test_siglip import names_file, normalised, zero_shot_model
from tests.models.weights.test_torch_models import with_torch
from tests.test_accuracy import cached
from tests.training.distillation.test_flowers import divide
from tpu_utils import hub

pytestmark = pytest.mark.slow
REPO = "google/siglip-base-patch16-224"
NAMES = ("daisy", "dandelion", "roses", "sunflowers", "tulips")


@pytest.fixture(scope="module")
def export_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero-shot")
    names = names_file(folder, NAMES)
    assert tputrain(
        "export", init_from=cached(REPO), class_names=names, export_dir=folder / "e"
    ).json
    return folder / "e"


def test_the_logits_are_those_of_transformers(export_dir, real_data, tmp_path):
    photos = sorted(real_data("flowers").rglob("*.jpg"))[::100]
    pixels = normalised(photos, 224)
    np.save(tmp_path / "pixels.npy", pixels)
    expected = with_torch("zero-shot", hub.cached(REPO), tmp_path / "pixels.npy", *NAMES)
    logits = zero_shot_model(cached(REPO), NAMES, 224)(pixels, training=False)
    print("Largest difference:", np.abs(logits - np.array(expected)).max())
    assert np.abs(logits - np.array(expected)).max() < 1e-3

    # These files hold the very pixels that transformers had, so no resizing can differ.
    files = [tf.io.encode_png(np.round(127.5 * (x + 1)).astype(np.uint8)) for x in pixels]
    exported = tf.saved_model.load(str(export_dir / "1"))
    probabilities = exported.signatures["serving_default"](tf.stack(files))["probabilities"]
    assert np.abs(np.log(probabilities) - special.log_softmax(expected, axis=1)).max() < 1e-3


def test_names_alone_classify_the_flowers(export_dir, real_data):
    scores = tputrain("eval", export_dir=export_dir, data_dir=real_data("flowers") / "flowers").json
    assert scores["acc_top1"] >= 0.94


def test_photos_without_labels_give_a_model_for_a_phone(real_data, tmp_path):
    divide(real_data("flowers") / "flowers", tmp_path, seed=0)
    shutil.move(tmp_path / "labelled", tmp_path / "unlabelled")  # Its subfolders mean nothing.
    assert tputrain(
        "train",
        unlabelled_dir=tmp_path / "unlabelled",
        class_names=names_file(tmp_path, NAMES),
        teacher=cached(REPO),
        init_from=cached("timm/mobilenetv3_small_100.lamb_in1k"),
        model_dir=tmp_path / "student",
    ).json
    scores = tputrain("eval", model_dir=tmp_path / "student", data_dir=tmp_path / "held-out").json
    assert scores["num_seen"] == 0 and scores["acc_top1"] >= 0.8
