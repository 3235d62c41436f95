"""SigLIP as a zero-shot classifier, a backbone and a teacher. A tiny one has random weights, and
its logits are those that transformers gave. test_siglip_flowers.py has the published one."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import special

from hparams import catalog
from models import build_model, feature_maps
from models.weights import pretrained
from tests import shards
from tests.conftest import raises, tputrain
from tests.models import torch_reference as reference
from tests.models.weights.test_torch_models import STORED, config_of, saved
from tests.runs import checkpoint
from tests.training.distillation.test_train import files_in, unmeasured  # noqa: F401
from tpu_utils import hub
from tputrain.data.shapes import CLASSES
from tputrain.jobs import staging
from training import initial

NAMES = reference.SIGLIP_NAMES
LOGITS = np.array(STORED["SiglipModel"]["zero_shot"])
STUDENT = {"model_name": "toy", "hparam_str": "train.batch_size=8,train.epochs=1,eval.isize=16"}


@pytest.fixture
def siglip(tmp_path):
    folder = tmp_path / "siglip"
    saved(folder, "SiglipModel", {"image_processor_type": "SiglipImageProcessor", "size": 20})
    reference.write_tokenizer(folder)
    return folder


def names_file(tmp_path, names):
    (tmp_path / "names.txt").write_text("\n".join(names))
    return tmp_path / "names.txt"


def zero_shot_model(location, names, size=20):
    weights = pretrained.load(str(location)).for_classes(names)
    model = build_model(config_of(weights).model, size)
    pretrained.restore(model, weights, keep_classifier=True)
    return model


def normalised(paths, size):
    """The images as SigLIP's processor gives them."""
    images = [Image.open(path).convert("RGB").resize((size, size), Image.BICUBIC) for path in paths]
    return np.stack(images).astype(np.float32) / 127.5 - 1


@pytest.mark.both_stacks
def test_names_give_the_logits_of_transformers(siglip):
    logits = zero_shot_model(siglip, NAMES)(np.stack([reference.image(20)] * 2), training=False)
    assert np.abs(logits - LOGITS).max() < 1e-5
    assert np.diff(np.sort(LOGITS)).min() > 1e-4  # So each name is told from every other.


def test_the_separators_of_folder_names_are_spaces(siglip):
    tower = pretrained.load(str(siglip)).text_tower
    assert tower.token_ids("big_dog/pug") == tower.token_ids("big dog pug")
    assert tower.token_ids("big_dog") != tower.token_ids("bigdog")


def test_the_text_tower_is_part_of_the_weights_id(siglip):
    with_text = initial.hash_weights(pretrained.load(str(siglip)))
    (siglip / hub.TOKENIZER).unlink()
    assert initial.hash_weights(pretrained.load(str(siglip))) != with_text


def test_every_patch_has_a_gradient_for_grad_cam(siglip):
    function = tf.function(feature_maps.with_gradients(zero_shot_model(siglip, NAMES)))
    maps, gradients = function(np.stack([reference.image(20)] * 2), [0, 1])
    assert maps.shape == gradients.shape == (2, 5, 5, 16)
    assert np.abs(gradients).sum(axis=-1).min() > 0


@pytest.mark.parametrize(
    "export_format",
    [
        pytest.param("keras", marks=pytest.mark.both_stacks),
        *(
            pytest.param(name, marks=[pytest.mark.slow, pytest.mark.both_stacks])
            for name in ("saved_model", "onnx", "tflite")
        ),
    ],
)
def test_a_zero_shot_export_gives_the_softmax_of_those_logits(export_format, siglip, tmp_path):
    pixels = np.round(127.5 * (reference.image(20) + 1)).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    flags = {"class_names": names_file(tmp_path, CLASSES), "export_format": export_format}
    assert tputrain("export", init_from=siglip, export_dir=tmp_path / "export", **flags).json

    result = tputrain(
        "predict", tmp_path / "image.png", export_dir=tmp_path / "export", top_k=4
    ).json
    [prediction] = result["predictions"]
    found = {answer["class_name"]: answer["probability"] for answer in prediction["top_k"]}
    expected = dict(zip(NAMES, special.softmax(LOGITS[:4]), strict=False))
    assert found == pytest.approx(expected, abs=5e-4)  # The file's pixels are rounded.


def test_names_that_cannot_make_a_classifier_are_refused(siglip, tmp_path):
    def refusal(names, **flags):
        given = {"class_names": names_file(tmp_path, names), "export_dir": tmp_path / "export"}
        return tputrain("export", init_from=siglip, **given, **flags).refusal

    assert refusal(["cat"]) == "too_few_classes"
    assert refusal(["7", "9"]) == "classes_without_names"
    assert refusal(["C", "dog", "c++"]) == "indistinct_class_names"
    assert refusal(["cat", "dog"], export_format="safetensors") == "library_lacks_head"
    (siglip / hub.TOKENIZER).write_bytes(b"not a tokenizer")
    assert refusal(["cat", "dog"]) == "damaged_tokenizer"
    (siglip / hub.TOKENIZER).unlink()
    assert refusal(["cat", "dog"]) == "no_classifier"
    assert not (tmp_path / "export").exists()


def test_a_tower_that_we_cannot_build_is_refused(tmp_path):
    vision = STORED["SiglipModel"]["config"]["vision_config"] | {"hidden_act": "relu"}
    with raises("modified_architecture"):
        pretrained.load(saved(tmp_path, "SiglipModel", vision_config=vision))


def test_a_probe_starts_from_the_names_of_its_classes(siglip, tmp_path):
    shards.converted(tmp_path / "data", ["5", "cross", "square"], train=[[0, 1, 2]])
    flags = {"data_dir": tmp_path / "data", "init_from": siglip, "dataset_cfg": "probe"}
    assert tputrain("train", model_dir=tmp_path / "run", **flags).json["probe_only"]

    # One image for each class cannot show that the names mislead. The fit changes the kernel only
    # within the span of the three images' embeddings.
    fitted = checkpoint(tmp_path / "run")["classifier/kernel"]
    of_names, _ = pretrained.load(str(siglip)).text_tower.classifier(["cross", "square"])
    prior = np.pad(of_names, [(0, 0), (1, 0)])  # The class 5 has no name, and starts at zero.
    assert np.linalg.matrix_rank(fitted - prior, tol=1e-3) == 2
    assert np.linalg.matrix_rank(fitted, tol=1e-3) == 3
    assert tputrain("train", model_dir=tmp_path / "run", **flags).json["already_done"]


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize(
    "engine",
    [
        "strategy",
        pytest.param("estimator", marks=[pytest.mark.slow, pytest.mark.estimator]),
        pytest.param("jax", marks=[pytest.mark.slow, pytest.mark.jax]),
    ],
)
def test_a_student_learns_from_names_and_no_labels(engine, siglip, shapes, tmp_path):
    pool = shapes / "images/validation/cross"
    names = ["square", "cross", "circle"]
    flags = {"unlabelled_dir": pool, "teacher": siglip, "class_names": names_file(tmp_path, names)}
    flags |= {"model_dir": tmp_path / "run", "engine": engine, **STUDENT}
    outcome = tputrain("train", **flags)

    distilled = outcome.json["distillation"]
    assert outcome.json["step"] == 25 // 8
    assert outcome.json["eval"] is distilled["teacher"]["eval"] is None
    assert "no_eval_split" in outcome.warnings
    stored = tmp_path / "run/distillation"
    assert not (stored / "scratch").exists()
    soft = np.load(stored / "soft_labels.npz")
    images = normalised([pool / name for name in files_in(stored, "shards/*/unlabelled-*")], 20)
    expected = zero_shot_model(siglip, names)(images, training=False).numpy()
    assert soft["logits"] == pytest.approx(
        np.take_along_axis(expected, soft["classes"], axis=1), abs=0.01
    )
    shutil.rmtree(siglip)
    assert tputrain("train", **flags).json["already_done"]


@pytest.mark.slow
@pytest.mark.usefixtures("unmeasured")
def test_with_labels_the_teacher_is_scored_and_a_student_knows_what_it_saw(
    siglip, shapes, tmp_path
):
    names = names_file(tmp_path, CLASSES)
    data = {"data_dir": shapes / "data"}
    result = tputrain("train", teacher=siglip, model_dir=tmp_path / "a", **data, **STUDENT).json
    assert tputrain("export", init_from=siglip, class_names=names, export_dir=tmp_path / "e").json
    expected = tputrain("eval", export_dir=tmp_path / "e", **data).json
    scores = result["distillation"]["teacher"]["eval"]
    assert scores["acc_top1"] == pytest.approx(expected["acc_top1"])
    assert scores["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    assert scores["num_seen"] is None

    flags = {"unlabelled_dir": shapes / "images/validation/cross", "class_names": names}
    assert tputrain("train", teacher=siglip, model_dir=tmp_path / "b", **flags, **STUDENT).json
    assert tputrain("eval", model_dir=tmp_path / "b", **data).json["num_seen"] == 25


@pytest.mark.slow
def test_a_search_probes_it(siglip, shapes, tmp_path):
    flags = {"data_dir": shapes / "data", "init_from": siglip, "time_limit": "20m"}
    result = tputrain("search", model_dir=tmp_path / "run", **flags).json
    first = result["candidates"][0]
    assert first["settings"]["method"] == "probe" and first["status"] == "finished"
    assert first["settings"]["model_name"].startswith("siglip")
    assert "failed" not in [candidate["status"] for candidate in result["candidates"]]


def test_a_teacher_that_cannot_know_the_classes_is_refused(siglip, shapes, tmp_path):
    def refusal(**flags):
        given = {"teacher": siglip, "unlabelled_dir": shapes / "images/validation/cross", **flags}
        return tputrain("train", model_dir=tmp_path / "run", **given).refusal

    names = names_file(tmp_path, CLASSES)
    assert refusal() == "missing_flag"
    assert refusal(class_names=names, hparam_str="train.probe=first") == "conflicting_flags"
    assert refusal(class_names=names, hparam_str="data.multiclass=true") == "teacher_does_not_fit"
    pool = shapes / "images/validation/cross"
    as_data = tputrain("train", model_dir=tmp_path / "run", teacher=siglip, data_dir=pool)
    assert as_data.refusal == "no_data" and "--unlabelled_dir" in as_data.error
    backbone = saved(tmp_path / "backbone", "Dinov2Model")
    assert refusal(class_names=names, teacher=backbone) == "no_teacher"
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_preflight_checks_a_run_without_labels(siglip, shapes, tmp_path):
    folder = tmp_path / "shards"
    assert tputrain("convert", input=shapes / "images", labels="none", data_dir=folder).json
    flags = {"unlabelled_dir": folder, "class_names": names_file(tmp_path, CLASSES)}
    flags |= {"model_name": "toy", "batch_size": 64, "epochs": 10, "tpu_type": "v3-8"}
    result = tputrain("preflight", teacher=siglip, **flags).json
    assert result["ok"] and result["total_steps"] == 10 * 263 // 64


def test_a_job_uploads_a_teacher_from_the_hub():
    values, [upload] = staging.plan({"teacher": catalog.SIGLIP}, "gs://bucket/job")
    assert (upload.source, upload.url) == (catalog.SIGLIP, values["teacher"])
