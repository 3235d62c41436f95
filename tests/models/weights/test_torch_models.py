"""Models that timm and transformers saved, against what those libraries answer."""

import io
import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from hparams import Config, architectures, overrides
from input_pipeline import preprocessing
from models import build_model, registry
from models.weights import pretrained
from tests.conftest import raises, tputrain
from tests.models import torch_reference as reference
from tpu_utils import hub

STORED = json.loads(reference.STORED.read_text())
PIXELS = np.round(127.5 * (reference.image(20) + 1)).astype(np.uint8)
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def saved(folder, name, processor=None, **changes):
    """The folder that the library wrote for this case of `reference.TINY`."""
    folder.mkdir(exist_ok=True)
    state = {key: reference.filled(key, shape) for key, shape in STORED[name]["shapes"].items()}
    safetensors.numpy.save_file(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(STORED[name]["config"] | changes))
    if processor is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def png_of(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def config_of(weights):
    defaults = architectures.defaults(weights.overrides["model.model_name"])
    classes = {"model.num_classes": weights.num_classes or 1}
    return overrides.apply(Config(), defaults, weights.overrides, classes)


def assert_answers(location, answers, tolerance):
    weights = pretrained.load(str(location))
    for size, expected in answers.items():
        model = build_model(config_of(weights).model, int(size))
        pretrained.restore(model, weights, keep_classifier=bool(weights.num_classes))
        images = np.stack([reference.image(int(size))] * 2)
        logits, features = registry.with_embeddings(model)(images, training=False)
        error = np.abs((logits if weights.num_classes else features)[0] - expected).max()
        print(location, size, error / np.abs(expected).max())
        assert error < tolerance * np.abs(expected).max(), (location, size)


ON_BOTH_STACKS = ("Dinov2WithRegistersForImageClassification", "convnext_tiny")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.both_stacks if name in ON_BOTH_STACKS else [])
        for name in reference.TINY
    ],
)
def test_tiny_models_answer_as_in_their_library(name, tmp_path):
    assert_answers(saved(tmp_path, name), STORED[name]["answers"], 1e-4)


@pytest.mark.parametrize(
    ("name", "processor", "short_side", "size", "resample"),
    [
        ("ViTModel", {"size": 24}, None, 24, Image.BILINEAR),
        ("ViTModel", None, None, 20, Image.BILINEAR),
        (
            "Dinov2Model",
            {**IMAGENET, "size": {"shortest_edge": 33}, "crop_size": {"height": 18, "width": 18}},
            33,
            18,
            Image.BICUBIC,
        ),
        ("ConvNextForImageClassification", {"size": 29, "resample": 2}, 33, 29, Image.BILINEAR),
        ("ConvNextForImageClassification", {"size": 384}, None, 384, Image.BICUBIC),
    ],
)
def test_a_processors_settings_give_its_pixels(
    name, processor, short_side, size, resample, tmp_path
):
    config = config_of(pretrained.load(saved(tmp_path, name, processor)))
    noise = np.random.RandomState(0).randint(64, 192, (66, 104, 3), np.uint8)
    shape = (short_side * 104 // 66, short_side) if short_side else (size, size)
    left, top = ((side - size) // 2 for side in shape)
    expected = np.asarray(Image.fromarray(noise).resize(shape, resample), int)
    pixels = preprocessing.for_evaluation(noise, config).numpy()
    assert np.abs(pixels - expected[top : top + size, left : left + size]).max() <= 1
    assert config.model.normalization == ("torch" if "Dino" in name else "tf")


def timm_folder(folder, **settings):
    name = next(name for name in reference.TINY if "pretrained_cfg" in STORED[name]["config"])
    return saved(folder, name, pretrained_cfg=STORED[name]["config"]["pretrained_cfg"] | settings)


@pytest.mark.parametrize(
    ("library", "settings", "side", "corner"),
    [
        ("timm", {"crop_pct": 0.86}, 23, 2),
        ("timm", {"crop_pct": 1.0}, 20, 0),
        ("timm", {"crop_pct": None}, 22, 1),
        ("transformers", {"size": 23}, 23, 1),
        ("transformers", {"size": {"height": 29, "width": 29}}, 29, 4),
    ],
)
def test_weights_that_squash_and_then_crop_get_their_pixels(
    library, settings, side, corner, tmp_path
):
    if library == "timm":
        squash = {"input_size": [3, 20, 20], "crop_mode": "squash", "interpolation": "bicubic"}
        folder = timm_folder(tmp_path, **squash, **settings)
    else:
        processor = {"image_processor_type": "DeiTImageProcessor", "crop_size": 20}
        folder = saved(tmp_path, "ViTModel", processor | settings)
    noise = np.random.RandomState(0).randint(64, 192, (66, 104, 3), np.uint8)
    expected = np.asarray(Image.fromarray(noise).resize((side, side), Image.BICUBIC), int)
    pixels = preprocessing.for_evaluation(noise, config_of(pretrained.load(folder))).numpy()
    assert np.abs(pixels - expected[corner : corner + 20, corner : corner + 20]).max() <= 1


@pytest.mark.parametrize(
    "settings",
    [{"crop_mode": "border"}, {"interpolation": "nearest"}, {"input_size": [3, 20, 24]}],
    ids=str,
)
def test_timms_other_preprocessing_is_refused(settings, tmp_path):
    with raises("unsupported_preprocessing") as raised:
        pretrained.load(timm_folder(tmp_path, **settings))
    [key] = settings
    assert key in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "code", "detail"),
    [
        ({"model_type": "swin"}, "unsupported_architecture", "swin"),
        ({"hidden_act": "relu"}, "modified_architecture", "relu"),
        ({"intermediate_size": 32}, "modified_architecture", "intermediate_size"),
        ({"hidden_size": {}}, "bad_weights_config", "config.json"),
        ({"id2label": {"0": "cat"}}, "class_names_mismatch", "1 classes"),
    ],
)
def test_a_model_that_would_not_compute_the_same_is_refused(changes, code, detail, tmp_path):
    with raises(code) as raised:
        pretrained.load(saved(tmp_path, "ViTForImageClassification", {}, **changes))
    assert detail in str(raised.value)


@pytest.mark.parametrize(
    ("processor", "detail"),
    [
        ({"do_normalize": False}, "do_normalize"),
        ({"size": {"height": 20, "width": 24}}, "'width': 24"),
        ({"size": {"longest_edge": 20}}, "longest_edge"),
        ({"size": {"max_height": 20, "max_width": 20}}, "max_height"),
        ({"size": {"shortest_edge": 20, "longest_edge": 20}}, "longest_edge"),
        ({"size": 20, "do_pad": True, "pad_size": {"height": 24, "width": 24}}, "pad_size"),
        ({"image_processor_type": "DeiTImageProcessor", "size": 20}, "224"),
        ({"image_processor_type": "OtherImageProcessor"}, "OtherImageProcessor"),
        ({"image_mean": [0, 0, 0]}, "[0, 0, 0]"),
        ({"rescale_factor": 1.0}, "rescale_factor"),
        ({"resample": 0}, "resample"),
    ],
)
def test_a_processor_that_would_give_other_pixels_is_refused(processor, detail, tmp_path):
    with raises("unsupported_preprocessing") as raised:
        pretrained.load(saved(tmp_path, "ViTForImageClassification", processor))
    assert detail in str(raised.value)


_BASE_SIZE = {"model.widths": (768,), "model.depths": (12,), "model.num_heads": 12}


@pytest.mark.parametrize(
    ("model_type", "model_name", "expected"),
    [
        (
            "vit",
            "vit-base-patch16",
            {**_BASE_SIZE, "model.patch_size": 16, "model.ln_epsilon": 1e-12},
        ),
        ("dinov2", "dinov2-base", {**_BASE_SIZE, "model.patch_size": 14, "model.ln_epsilon": 1e-6}),
        (
            "dinov2_with_registers",
            "dinov2-base-reg",
            {"model.patch_size": 16, "model.num_registers": 4},
        ),
        (
            "convnext",
            "convnext-tiny",
            {"model.widths": (96, 192, 384, 768), "model.depths": (3, 3, 9, 3)},
        ),
        ("resnet", "resnet50", {}),
    ],
)
def test_a_config_may_leave_out_its_defaults(model_type, model_name, expected, tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "depths": None}))
    found = pretrained.load(str(tmp_path)).overrides
    assert (found["model.model_name"], found["eval.isize"]) == (model_name, 224)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("ViTModel", "intermediate_size"), ("ResNetForImageClassification", "hidden_sizes")],
)
def test_a_default_that_does_not_suit_the_other_keys_is_refused(name, left_out, tmp_path):
    with raises("modified_architecture") as raised:
        pretrained.load(saved(tmp_path, name, {}, **{left_out: None}))
    assert left_out in str(raised.value)


def test_a_damaged_processor_file_is_named(tmp_path):
    with raises("bad_weights_config") as raised:
        pretrained.load(saved(tmp_path, "ViTForImageClassification", processor=[]))
    assert "preprocessor_config.json" in str(raised.value)


def test_a_missing_processor_file_is_warned_of(tmp_path, warned):
    assert pretrained.load(saved(tmp_path, "ViTModel")).normalization_is_guessed
    assert warned == ["no_preprocessor_config"]
    assert not pretrained.load(saved(tmp_path, "ViTModel", {})).normalization_is_guessed


def test_class_names_are_kept_unless_they_are_placeholders_or_have_no_classifier(tmp_path):
    def names(name, **changes):
        return pretrained.load(saved(tmp_path, name, {}, **changes)).class_names

    labels = {"2": "crane", "0": "crane", "1": "ant"}
    assert names("ViTForImageClassification", id2label=labels) == ("crane", "ant", "crane")
    assert names("ViTForImageClassification") is None
    assert names("ViTModel", id2label=labels) is None


def test_the_processors_file_is_downloaded_too_and_once(tmp_path, monkeypatch):
    saved(tmp_path / "hub", "ViTModel", {"size": 24})
    (tmp_path / "commit").mkdir()

    def download(repo, name, revision):
        return str((tmp_path / "hub" / name).rename(tmp_path / "commit" / name))

    def from_cache(repo, name, revision):
        path = tmp_path / "commit" / name
        return str(path) if path.exists() else None

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", from_cache)
    assert [pretrained.load("hf://me/net").overrides["eval.isize"] for _ in range(2)] == [24, 24]


def test_a_hub_model_with_no_processors_file_loads_offline_too(tmp_path, monkeypatch):
    cache = tmp_path / "models--me--net"
    (cache / "snapshots").mkdir(parents=True)
    saved(cache / "snapshots/abc", "ViTModel")
    asked = []

    def download(repo, name, revision):
        """As the client does when the Hub has no such file."""
        asked.append(name)
        (cache / ".no_exist/abc").mkdir(parents=True)
        (cache / ".no_exist/abc" / name).touch()
        raise OSError("404")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert [pretrained.load("hf://me/net@abc").overrides["eval.isize"] for _ in range(2)] == [
        20,
        20,
    ]
    assert asked == ["preprocessor_config.json"]


@pytest.mark.both_stacks
def test_bfloat16_weights_are_read(tmp_path):
    exact = pretrained.load(saved(tmp_path, "ViTModel", {})).weights
    state = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    halves = {key: value.astype(tf.bfloat16.as_numpy_dtype) for key, value in state.items()}
    safetensors.numpy.save_file(halves, tmp_path / "model.safetensors")
    for name, value in pretrained.load(str(tmp_path)).weights.items():
        assert value.dtype == np.float32 and np.any(value != exact[name])
        np.testing.assert_allclose(value, exact[name], rtol=2**-8)


@pytest.mark.slow
def test_a_multi_label_classifier_serves_a_sigmoid_of_each_logit(tmp_path):
    name, problem = "ViTForImageClassification", "multi_label_classification"
    folder = saved(tmp_path / "weights", name, {"size": 20}, problem_type=problem)
    result = tputrain("export", init_from=folder, export_dir=tmp_path / "export").json
    served = tf.saved_model.load(result["export_path"])
    answers = served.signatures["serving_default"](image_bytes=tf.constant([png_of(PIXELS)]))
    expected = tf.sigmoid(STORED[name]["answers"]["20"])
    np.testing.assert_allclose(answers["probabilities"][0], expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "file_format",
    ["saved_model", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tflite", "keras"))],
)
def test_a_backbone_exports_its_embeddings(file_format, tmp_path):
    folder = saved(tmp_path / "weights", "ViTModel", {"size": 20})
    flags = {"init_from": folder, "export_dir": tmp_path / "export", "export_format": file_format}
    result = tputrain("export", engine="strategy", **flags).json
    assert result["embedding_size"] == 16
    if file_format == "saved_model":
        served = tf.saved_model.load(result["export_path"])
        answers = served.signatures["serving_default"](image_bytes=tf.constant([png_of(PIXELS)]))
        assert list(answers) == ["embeddings"]
        found = answers["embeddings"]
    elif file_format == "keras":
        import keras

        found = keras.models.load_model(f"{result['export_path']}/model.keras")(PIXELS[None] * 1.0)
    else:
        interpreter = Interpreter(f"{result['export_path']}/model.tflite")
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], PIXELS[None])
        interpreter.invoke()
        found = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(found[0], STORED["ViTModel"]["answers"]["20"], atol=0.02)


def with_torch(*arguments):
    python = os.environ.get("TPUTRAIN_TORCH_PYTHON")
    if not python:
        pytest.skip("set TPUTRAIN_TORCH_PYTHON to a Python that has timm and transformers")
    command = [python, reference.__file__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}))


@pytest.mark.slow
def test_models_of_full_size_answer_as_in_their_library(tmp_path):
    for name, record in with_torch("full", tmp_path).items():
        assert_answers(tmp_path / name, record["answers"], 1e-3)


@pytest.mark.slow
def test_efficientnets_and_mobilenets_answer_as_in_timm(tmp_path):
    for name, record in with_torch("mobile", tmp_path).items():
        assert_answers(tmp_path / name, record["answers"], 1e-4)


@pytest.mark.slow
def test_published_weights_answer_and_serve_as_in_transformers(real_data, tmp_path):
    if missing := [name for name in reference.PUBLISHED if not hub.cached(name)]:
        pytest.skip(f"{missing[0]} is not in the Hugging Face cache")
    photos = sorted(real_data("imagenet-sample").rglob("*.[jJ][pP]*[gG]"))
    photos = photos[:: len(photos) // 20][:20]
    files = tf.constant([photo.read_bytes() for photo in photos])
    for name, record in with_torch("published", *photos).items():
        assert_answers(f"hf://{name}", record["answers"], 1e-3)
        exported = tputrain("export", init_from=f"hf://{name}", export_dir=tmp_path / name).json
        served = tf.saved_model.load(exported["export_path"])
        answers = served.signatures["serving_default"](image_bytes=files)
        if "dinov2" in name:
            ours, theirs = answers["embeddings"].numpy(), np.array(record["photos"])
            errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        else:
            names = pretrained.load(f"hf://{name}").class_names
            errors = [
                min(abs(row[i] - top["score"]) for i, n in enumerate(names) if n == top["label"])
                for row, tops in zip(
                    answers["probabilities"].numpy(), record["photos"], strict=True
                )
                for top in tops
            ]
        print(name, max(errors))
        assert max(errors) < 0.03
