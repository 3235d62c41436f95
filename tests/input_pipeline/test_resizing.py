"""Antialiasing, timm's `squash`, and images that are far longer than they are wide."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from input_pipeline import preprocessing
from input_pipeline.datasets import train_dataset
from tests.conftest import ROOT
from tests.input_pipeline.test_cache import pixels_of, written
from tests.input_pipeline.test_datasets import config_of as pipeline_config
from tests.input_pipeline.test_decode import saved
from tests.input_pipeline.test_preprocessing import config_of, noise


def pale_noise(width, height):
    """Pillow clips between its two passes, and a bicubic filter takes this to neither limit."""
    return 64 + noise(width, height) // 2


def pillow_resize(pixels, shape, method=Image.BICUBIC):
    return np.asarray(Image.fromarray(pixels).resize(shape, method), int)


@pytest.mark.parametrize(
    ("family", "size", "rows", "columns", "method"),
    [
        ("default", 32, slice(100, 300), slice(200, 400), Image.BILINEAR),
        ("legacy", 32, slice(101, 301), slice(201, 401), Image.BICUBIC),  # Margins round up.
        ("finetune", 32, slice(None), slice(None), Image.BILINEAR),
        ("default", 320, slice(None), slice(None), Image.BILINEAR),
        ("finetune", 500, slice(None), slice(None), Image.BILINEAR),  # Only its width shrinks.
        ("finetune", 700, slice(None), slice(None), Image.BILINEAR),
    ],
)
@pytest.mark.both_stacks
def test_antialiased_evaluation_has_pillows_pixels(family, size, rows, columns, method):
    pixels = pale_noise(601, 401)
    view = preprocessing.for_evaluation(pixels, config_of(family, size, antialias=True))
    assert (
        np.abs(view.numpy() - pillow_resize(pixels[rows, columns], (size, size), method)).max() <= 1
    )


@pytest.mark.parametrize(
    "settings",
    [
        "data.preprocessing=default,data.cache=false",
        pytest.param("data.preprocessing=default", marks=pytest.mark.slow),
        pytest.param("data.preprocessing=legacy,data.cache=false", marks=pytest.mark.slow),
        pytest.param("data.preprocessing=timm,data.cache=false", marks=pytest.mark.slow),
        pytest.param("data.preprocessing=finetune", marks=pytest.mark.slow),
        pytest.param("data.preprocessing=default,data.whole_image=true", marks=pytest.mark.slow),
    ],
)
def test_antialiased_training_turns_fine_stripes_grey(tmp_path, settings):
    stripes = np.tile(np.uint8([0, 255]), (301, 151))[:, :301]
    source = written(tmp_path, [12], lambda _: saved(Image.fromarray(stripes), "PNG"))
    common = "eval.isize=32,data.augname=None,data.min_crop_area=0.35,data.antialias=true"
    config = pipeline_config(f"{common},runtime.transpose_input=false,{settings}")
    images = pixels_of(train_dataset(config, source, batch_size=12), 1)
    assert np.abs(images - 127.5)[:, :, 2:-2].max() < 8


@pytest.mark.parametrize(("family", "corner"), [("timm", 2), ("transformers", 1)])
def test_squash_resizes_to_a_square_and_then_crops(family, corner):
    pixels = pale_noise(153, 61)
    config = config_of(family, 33, crop_mode="squash", crop_pct=0.9)
    expected = pillow_resize(pixels, (36, 36))[corner : corner + 33, corner : corner + 33]
    assert np.abs(preprocessing.for_evaluation(pixels, config).numpy() - expected).max() <= 1
    assert preprocessing.evaluation_crops(config)
    assert not preprocessing.evaluation_crops(config_of(family, crop_mode="squash", crop_pct=1))


@pytest.mark.parametrize(("width", "height"), [(500, 375), (90, 50), (90, 701), (640, 20), (7, 9)])
@pytest.mark.both_stacks
def test_an_ordinary_image_is_resized_whole_and_then_cropped(width, height):
    """Resampling the window alone would round some pixels otherwise, and move stored scores."""
    pixels, short = noise(width, height), min(width, height)
    shape = (height * 256 // short, width * 256 // short)
    whole = tf.image.resize(pixels, shape, "bicubic", antialias=True).numpy().round().clip(0, 255)
    top, left = (round((side - 224) / 2) for side in shape)
    view = preprocessing.for_evaluation(pixels, config_of("timm", 224))
    assert np.array_equal(view, whole[top : top + 224, left : left + 224])


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(("width", "height"), [(301, 1), (3, 1000), (6001, 150)])
@pytest.mark.both_stacks
def test_a_strip_has_pillows_pixels(width, height, interpolation):
    pixels, short = pale_noise(width, height), min(width, height)
    method = Image.Resampling[interpolation.upper()]
    shape = (width * 37 // short, height * 37 // short)
    left, top = (round((side - 33) / 2) for side in shape)
    expected = pillow_resize(pixels, shape, method)[top : top + 33, left : left + 33]
    cropped = config_of("timm", 33, interpolation=interpolation)
    assert np.abs(preprocessing.for_evaluation(pixels, cropped).numpy() - expected).max() <= 1
    whole = config_of("timm", 33, interpolation=interpolation, whole_image=True)
    expected = pillow_resize(pixels, (33, 33), method)
    assert np.abs(preprocessing.for_evaluation(pixels, whole).numpy() - expected).max() <= 1


_PEAK_GROWTH = r"""
import io, re
import tensorflow as tf
from PIL import Image
from hparams import make_config
from input_pipeline import preprocessing
from tputrain.serving import eval_preprocessing

def png(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "grey").save(file, "PNG")
    return file.getvalue()

def ways(settings):
    config = make_config("toy", "eval.isize=224,data.antialias=true," + settings)
    seed = tf.zeros([2], tf.int64)
    def in_graph(file):
        max_pixels = preprocessing.max_useful_pixels(config)
        cached = preprocessing.downscale_for_cache(file, config, max_pixels)
        return (
            preprocessing.for_evaluation(file, config),
            preprocessing.crop_and_resize(file, config, seed),
            preprocessing.crop_and_resize_cached(*cached, config, seed),
        )
    traced = tf.function(in_graph, [tf.TensorSpec([], tf.string)], autograph=False)
    description = eval_preprocessing.describe(config) | {"quantize": "int8"}
    return traced, eval_preprocessing.Preprocessor(description)

def peak():
    # Not getrusage, whose peak starts at that of the parent process.
    return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) >> 10

cropping = ways("data.preprocessing=timm")
whole = ways("data.preprocessing=timm,data.whole_image=true")
for way in cropping + whole:
    way(png(50, 40))
before = peak()
for way in cropping:
    way(png(10_000, 1)), way(png(1, 10_000))
for way in whole:
    way(png(500_000, 1)), way(png(1, 500_000))
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_a_strip_takes_little_memory_in_evaluation_training_the_cache_and_exports():
    megabytes = subprocess.check_output([sys.executable, "-c", _PEAK_GROWTH], cwd=ROOT)
    assert int(megabytes) < 200
