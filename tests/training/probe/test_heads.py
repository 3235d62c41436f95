"""The probe's choice between its heads, and runs with an attention head."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from hparams import overrides
from hparams.facts import Facts
from tests.conftest import tputrain
from tests.runs import assert_same, checkpoint, train
from tests.training.probe.test_probe import config_of, probing
from tpu_utils.runtime import Device
from tputrain.serving import runtimes
from training.plan import Plan
from training.probe import workload
from training.run.folder import Run

SIZE = {"image_size": 64}


def draw_specks(folder, per_class, seed):
    """Images of any brightness, tint and grain. The class is whether there is one small speck."""
    random = np.random.default_rng(seed)
    for name in ("clean", "speck"):
        (folder / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = random.normal(random.uniform(30, 110, 3), random.uniform(2, 25), (64, 64, 3))
            if name == "speck":
                top, left = random.integers(4, 56, 2)
                pixels[top : top + 3, left : left + 3] = 255
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(folder / name / f"{index}.png")


@pytest.fixture(scope="module")
def specks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("specks")
    draw_specks(folder / "photos/train", 60, seed=0)
    draw_specks(folder / "photos/validation", 20, seed=1)
    assert tputrain("convert", input=folder / "photos", data_dir=folder / "data").json
    return folder


@pytest.fixture(scope="module")
def attending(specks, trained):
    """A probe of the specks, and its result."""
    run = specks / "run"
    return run, probing(specks / "data", run, trained, engine="strategy", **SIZE).json


@pytest.mark.both_stacks
def test_a_small_mark_gets_the_attention_head(attending):
    run, result = attending
    assert result["pooling"] == Run(run).read().config.model.pooling == "attention"
    assert result["eval"]["acc_top1"] >= 0.95


@pytest.mark.slow
def test_the_pooled_head_misses_that_mark_and_can_be_asked_for(
    attending, specks, trained, tmp_path
):
    run = shutil.copytree(attending[0], tmp_path / "run")
    flags = {"engine": "strategy", **SIZE}
    assert probing(specks / "data", run, trained, **flags).json["already_done"]
    result = probing(specks / "data", run, trained, hparam_str="model.pooling=token", **flags).json
    assert result["pooling"] == "token"
    assert result["eval"]["acc_top1"] < attending[1]["eval"]["acc_top1"]


@pytest.mark.slow
def test_with_other_data_the_head_is_chosen_anew(attending, trained, tmp_path):
    random = np.random.default_rng(0)
    for index in range(40):  # Dark or bright: both heads make no mistake, and so they tie.
        path = tmp_path / f"photos/{'ab'[index % 2]}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 50, (64, 64, 3), np.uint8) + 200 * (index % 2)
        Image.fromarray(pixels).save(path)
    run = shutil.copytree(attending[0], tmp_path / "run")
    flags = {"engine": "strategy", **SIZE}
    assert probing(tmp_path / "photos", run, trained, **flags).json["pooling"] == "token"
    from_run = probing(tmp_path / "photos", tmp_path / "next", attending[0], **flags)
    assert from_run.json["pooling"] == "token"


@pytest.mark.slow
def test_every_engine_fits_fine_tunes_and_resumes_the_head(specks, trained, tmp_path, engine):
    flags = {"init_from": trained, "engine": engine, **SIZE}
    hparams = "model.pooling=attention,data.whole_image=true,train.epochs=1"
    result = train(specks, tmp_path / "whole", hparams, **flags).json
    assert result["probe"]["acc_top1"] >= 0.95
    probe, tuned = checkpoint(tmp_path / "whole", 1), checkpoint(tmp_path / "whole")
    for name in ("classifier_queries/kernel", "classifier_values/kernel", "conv1/kernel"):
        assert np.any(probe[name] != tuned[name])
    assert train(specks, tmp_path / "run", f"{hparams},train.max_steps=3", **flags).json
    assert train(specks, tmp_path / "run", hparams, **flags).json
    assert_same(checkpoint(tmp_path / "run"), tuned)


@pytest.mark.slow
@pytest.mark.parametrize(
    "export_format, quantize",
    [
        ("saved_model", None),
        ("keras", None),
        ("onnx", None),
        ("tflite", None),
        ("onnx", "int8"),
        ("tflite", "int8"),
    ],
)
def test_every_format_has_the_head(attending, specks, tmp_path, export_format, quantize):
    run, result = attending
    flags = {"export_format": export_format, "unknown_rate": 0.1, "calibrate": True}
    if quantize:
        flags["quantize"] = quantize
    export = tputrain("export", model_dir=run, export_dir=tmp_path, **flags).json
    files = sorted(specks.glob("photos/validation/*/*.png"))
    answers = runtimes.open_version(export["export_path"]).run([f.read_bytes() for f in files])
    is_right = answers["class_names"] == [file.parent.name.encode() for file in files]
    assert is_right.mean() == pytest.approx(result["eval"]["acc_top1"], abs=0.05 if quantize else 0)


@pytest.mark.parametrize(
    "recipe, text, name, chooses",
    [
        ("probe", "", "resnet18", True),
        ("probe", "model.pooling=attention", "resnet18", False),
        ("probe", "model.pooling=mean", "dinov2-small", False),
        ("probe", "", "mine.py", False),
        ("auto", "", "resnet18", False),
    ],
)
def test_only_the_probe_recipe_chooses_and_never_against_the_user(recipe, text, name, chooses):
    assert config_of(recipe, text, name).train.choose_pooling == chooses


@pytest.mark.parametrize("side, size", [(240, 224), (32, 182)])
def test_a_probe_on_a_cpu_keeps_the_pixels_that_the_images_have(side, size):
    config = config_of("probe", name="dinov2-small", facts=Facts(800, side, ("a", "b")))
    assert config.eval.isize == size


def tries_attention(config, num_images, kind="cpu"):
    """Whether the fit tries that head. A search's estimate must agree."""
    source = SimpleNamespace(train=SimpleNamespace(num_examples=num_images), eval=None)
    plan, device = Plan(config, source, "probe"), Device("strategy", kind=kind)
    is_tried = workload.Workload(plan, device, 16).config.train.choose_pooling
    assert (workload.attention_flops(plan, device) > 0) == is_tried
    return is_tried


def test_attention_is_not_tried_where_its_fit_would_take_long():
    def is_tried(num_classes):
        config = config_of("probe", "", "toy")
        config = overrides.apply(config, {"eval.isize": 256, "model.num_classes": num_classes})
        return tries_attention(config, 4000)

    assert is_tried(10) and not is_tried(100)


def test_attention_is_tried_only_where_its_patches_fit():
    def is_tried(num_images, kind="cpu"):
        config = config_of("probe", "train.probe_mb=100", "toy")
        config = overrides.apply(config, {"eval.isize": 128})
        return tries_attention(config, num_images, kind)

    # An image has 32 x 32 patches of 16 channels, which is 32 KiB in float16.
    assert is_tried(2000) and not is_tried(3200)
    assert is_tried(700, "tpu") and not is_tried(2000, "tpu")
