"""`--export_format=safetensors`, against the files and the answers of timm and transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import yaml
from PIL import Image

from hparams import Config, architectures, overrides
from input_pipeline import preprocessing
from input_pipeline.normalization import normalize
from models import build_model, context, registry
from models.weights import pretrained
from tests.conftest import raises, tputrain
from tests.models import torch_reference as reference
from tests.models.weights.test_torch_models import (
    STORED,
    assert_answers,
    config_of,
    saved,
    with_torch,
)
from tputrain.serving.formats import safetensors_folder
from tputrain.serving.options import ExportOptions
from tputrain.serving.serving_model import Postprocessing, ServingModel

NAMES = ("ant", "<b>bee</b>", "قطة")


def config_for(model_name, settings=""):
    return overrides.apply(
        Config(),
        architectures.defaults(model_name),
        {"model.num_classes": 3, "data.class_names": NAMES, "runtime.mixed_precision": False},
        overrides.parse_pairs(f"data.preprocessing=timm,eval.isize=40,{settings}"),
    )


def write(config, model, folder, temperature=None):
    safetensors_folder.check(config, ExportOptions())
    safetensors_folder.write(ServingModel(config, model, Postprocessing(temperature)), str(folder))


@pytest.mark.parametrize(
    "name",
    [
        "ViTForImageClassification",
        pytest.param("Dinov2WithRegistersForImageClassification", marks=pytest.mark.both_stacks),
        "ConvNextForImageClassification",
        "ResNetForImageClassification",
        "vit_tiny_patch16_224",
        "convnext_tiny",
        "mobilenetv3_small_050",
    ],
)
def test_the_librarys_own_file_is_written_again(name, tmp_path):
    weights = pretrained.load(saved(tmp_path / "theirs", name))
    size = 20 if "tokens/pos_embed" in weights.weights else 32
    names = NAMES[: weights.num_classes]
    config = overrides.apply(config_of(weights), {"eval.isize": size, "data.class_names": names})
    model = build_model(config.model, size)
    pretrained.restore(model, weights, keep_classifier=True)

    write(config, model, tmp_path / "ours")

    written = safetensors.numpy.load_file(tmp_path / "ours/model.safetensors")
    assert {key: list(value.shape) for key, value in written.items()} == STORED[name]["shapes"]
    for key, value in written.items():
        # The class token takes in its position, and the other two are not used.
        if not any(word in key for word in ("cls_token", "pos", "mask_token", "num_batches")):
            np.testing.assert_array_equal(value, reference.filled(key, value.shape), key)
    assert pretrained.load(str(tmp_path / "ours")).class_names == names


@pytest.mark.parametrize(
    ("name", "size"), [("ViTForImageClassification", 34), ("vit_tiny_patch16_224", 28)]
)
def test_the_temperature_and_the_image_size_go_into_the_weights(name, size, tmp_path):
    weights = pretrained.load(saved(tmp_path / "theirs", name))
    config = overrides.apply(config_of(weights), {"eval.isize": size, "data.class_names": NAMES})
    model = build_model(config.model, size)
    pretrained.restore(model, weights, keep_classifier=True)

    write(config, model, tmp_path / "ours", temperature=2.5)

    logits = np.array(STORED[name]["answers"][str(size)])
    assert_answers(tmp_path / "ours", {size: logits / 2.5}, 1e-4)
    assert pretrained.load(str(tmp_path / "ours")).overrides["model.position_grid"] == size // 4


@pytest.mark.parametrize(
    ("model_name", "settings", "code", "advice"),
    [
        ("resnet18", "model.pooling=attention", "head", "model.pooling=token"),
        ("resnet18", "eval.tta=true", "head", "--tta"),
        ("resnet18", "model.in_channels=1", "preprocessing", "model.in_channels=3"),
        ("resnet18", "model.normalization=caffe", "preprocessing", "normalization=torch"),
        ("resnet18", "data.preprocessing=default", "preprocessing", "preprocessing=timm"),
        ("resnet18", "data.preprocessing=finetune", "preprocessing", "preprocessing=timm"),
        ("resnet18", "data.pixel_range=0|4095", "preprocessing", "pixel_range=None"),
        ("resnet18", "eval.isize=32x64", "preprocessing", "--image_size=64"),
        ("resnet18", "model.act_fn=silu", "architecture", "model.act_fn"),
        ("resnet18", "model.bn_type=gn", "architecture", "model.bn_type"),
        ("efficientnet-b0", "model.width_coefficient=0.5", "architecture", "width_coefficient"),
        ("efficientnet-b0", "data.preprocessing=transformers", "architecture", "onnx"),
        ("vit-tiny-patch16", "model.ln_epsilon=1e-12", "architecture", "model.ln_epsilon"),
        ("dinov2-small", "model.pooling=token_and_mean", "architecture", "model.pooling"),
        ("convnext-tiny", "eval.isize=24", "architecture", "--image_size=32"),
        ("siglip-base-patch16", "data.preprocessing=transformers", "head", "model.pooling=mean"),
        ("toy", "", "architecture", "--init_from"),
    ],
)
def test_what_the_library_would_compute_otherwise_is_refused(model_name, settings, code, advice):
    with raises(f"library_lacks_{code}") as raised:
        safetensors_folder.check(config_for(model_name, settings), ExportOptions())
    assert advice in str(raised.value)


@pytest.mark.parametrize(
    "option", [{"thresholds": True}, {"unknown_rate": 0.05}, {"flag_classes": ("ant",)}], ids=str
)
def test_decisions_are_refused(option):
    with raises("library_lacks_head") as raised:
        safetensors_folder.check(config_for("resnet18"), ExportOptions(calibrate=True, **option))
    assert f"apply --{next(iter(option))}." in str(raised.value)


def test_train_refuses_before_it_trains(shapes, tmp_path):
    flags = {"data_dir": shapes / "data", "model_dir": tmp_path / "run", "model_name": "toy"}
    outcome = tputrain("train", export_dir=tmp_path / "out", export_format="safetensors", **flags)
    assert outcome.refusal == "library_lacks_architecture"
    assert not list(tmp_path.rglob("model.ckpt*"))


@pytest.mark.slow
def test_the_flags_that_a_refusal_gives_avoid_it(shapes, tmp_path):
    settings = "train.max_steps=1,data.preprocessing=default,data.augname=None"
    settings += ",data.pixel_range=0|4095,eval.isize=32x48"
    flags = {"data_dir": shapes / "data", "model_name": "resnet18", "batch_size": 8}
    run = {"model_dir": tmp_path / "run", "engine": "strategy"}
    assert tputrain("train", hparam_str=settings, **run, **flags).json["step"] == 1
    export = {"export_dir": tmp_path / "export", "export_format": "safetensors"}

    checks = tputrain(
        "preflight", tpu_type="v4-8", engine="strategy", hparam_str=settings, **flags, **export
    )
    assert "library_lacks_preprocessing" in checks.out, checks.out

    advised = []
    for _ in range(3):
        outcome = tputrain("export", *advised, **run, **export)
        assert outcome.refusal.startswith("library_lacks_")
        advised.append(re.search(r"--(hparam_str|image_size)=[\w.=]+", outcome.err)[0])
    assert tputrain("export", *advised, **run, **export).json["step"] == 1
    card = (tmp_path / "export/1/README.md").read_text()
    assert "not scored with these settings" in card and "random weights" in card


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "pooling"),
    [pytest.param("Dinov2Model", "token", marks=pytest.mark.demo), ("SiglipVisionModel", "mean")],
)
def test_a_probe_has_its_card_and_reads_back(base, pooling, shapes, tmp_path):
    processor = {"image_processor_type": "ViTImageProcessor", "size": 28}
    weights = saved(tmp_path / "base", base, processor)
    run = tputrain(
        "train",
        data_dir=shapes / "data",
        model_dir=tmp_path / "run",
        init_from=weights,
        dataset_cfg="probe",
        hparam_str=f"model.pooling={pooling}",
        engine="strategy",
    ).json
    flags = {"export_format": "safetensors", "engine": "strategy"}
    folder = tmp_path / "export"
    tputrain("export", model_dir=tmp_path / "run", export_dir=folder, **flags)

    card = (folder / "1/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert f"top-1 {run['eval']['acc_top1']:.2%}" in card
    assert "does not know their licence" in card and str(tmp_path) not in card
    scores = tputrain("eval", export_dir=folder, data_dir=shapes / "data").json
    assert scores["acc_top1"] == pytest.approx(run["eval"]["acc_top1"])

    tputrain("export", init_from=folder, export_dir=tmp_path / "again", **flags)
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        assert (tmp_path / "again/1" / name).read_bytes() == (folder / "1" / name).read_bytes()

    tputrain("export", model_dir=tmp_path / "run", export_dir=folder, image_size=20, **flags)
    assert "top-1" not in (folder / "2/README.md").read_text()


TINY_VIT = "model.widths=32,model.depths=2,model.num_heads=2,model.patch_size=6"
TINY_CONVNEXT = "model.widths=8|16|24|32,model.depths=1|2|1|1"
TRANSFORMERS = "data.preprocessing=transformers"
EVERY_FAMILY = [
    ("resnet18", "train.loss_type=sigmoid,data.multiclass=true"),
    ("resnet50", f"{TRANSFORMERS},data.crop_mode=squash,data.interpolation=bilinear"),
    ("densenet121", "data.preprocessing=small"),
    ("efficientnet-b0", "data.preprocessing=finetune,data.antialias=true"),
    ("efficientnetv2-b0", "model.normalization=centered"),
    ("mobilenetv3-small", "data.crop_mode=squash"),
    ("mobilenetv3-large", "data.crop_pct=0.95"),
    ("convnext-tiny", TINY_CONVNEXT),
    ("convnext-tiny", f"{TINY_CONVNEXT},{TRANSFORMERS}"),
    ("vit-tiny-patch32", f"{TINY_VIT},model.pooling=mean"),
    ("vit-tiny-patch16", f"{TINY_VIT},{TRANSFORMERS},data.whole_image=true"),
    ("dinov2-small", TINY_VIT),
    ("dinov2-small", f"{TINY_VIT},{TRANSFORMERS}"),
    ("dinov2-small-reg", TINY_VIT),
    ("dinov2-small-reg", f"{TINY_VIT},{TRANSFORMERS},model.pooling=token_and_mean"),
    ("siglip-base-patch16", f"{TINY_VIT},{TRANSFORMERS},model.pooling=mean"),
]


def model_that_tells_apart(config, pixels):
    """Returns a random model in which every variable matters, and the images differ clearly."""
    model = build_model(
        overrides.apply(config, {"model.bn_momentum": 0, "model.survival_prob": 1}).model,
        pixels.shape[1],
    )
    variables = registry.variables(model)
    random = np.random.default_rng(0)
    for name, variable in variables.items():
        if not name.endswith("kernel"):
            centre = 0.5 if name.endswith("gamma") else 0
            variable.assign(random.uniform(centre - 0.2, centre + 0.2, variable.shape))
    with context.entered(context.Context(seed=0, step=0)) as step:
        model(pixels, training=True)
    for statistic, value in step.updates:  # Batch norm's. No variance may be near zero.
        statistic.assign(value + 0.05 * tf.reduce_mean(tf.abs(value)))
    variables["classifier/bias"].assign(tf.zeros(3))
    logits = model(pixels, training=False).numpy()
    scale = 1 / logits.std(axis=0)
    variables["classifier/kernel"].assign(variables["classifier/kernel"] * scale)
    variables["classifier/bias"].assign(-logits.mean(axis=0) * scale)
    return model


@pytest.mark.slow
def test_the_libraries_give_our_probabilities_for_every_family(real_data, tmp_path):
    photos = sorted(real_data("imagenet-sample").rglob("*.[jJ][pP]*[gG]"))[:6]
    expected = {}
    for index, (model_name, settings) in enumerate(EVERY_FAMILY):
        config = config_for(model_name, settings)
        images = [np.asarray(Image.open(photo).convert("RGB")) for photo in photos]
        resized = np.stack([preprocessing.for_evaluation(image, config) for image in images])
        pixels = normalize(resized.astype(np.float32), config.model.normalization).numpy()
        model = model_that_tells_apart(config, pixels)
        folder = tmp_path / f"{index}-{model_name}"
        write(config, model, folder, temperature=2.0)
        np.save(folder / "pixels.npy", pixels)
        activation = tf.sigmoid if config.data.multiclass else tf.nn.softmax
        expected[str(folder)] = activation(model(pixels, training=False) / 2).numpy()
        assert np.ptp(expected[str(folder)], axis=0).max() > 0.1

    for folder, by_library in with_torch("exports", json.dumps(list(expected)), *photos).items():
        for library, answers in by_library.items():
            from_pixels = np.abs(answers["pixels"] - expected[folder]).max()
            from_files = np.abs(answers["files"] - expected[folder]).max()
            print(Path(folder).name, library, from_pixels, from_files, answers["pixel_error"])
            assert tuple(answers["class_names"]) == NAMES
            assert from_pixels < 1e-4, (folder, library)
            # A grey level is 0.008 or more. Random weights magnify Pillow's other rounding.
            assert answers["pixel_error"] < 0.005, (folder, library)
            assert from_files < 0.15, (folder, library)
