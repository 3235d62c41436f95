"""Images of over 8 bits: one scale from the data set to the export."""

import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from input_pipeline import manifest
from input_pipeline.decode import decode
from tests.conftest import tputrain
from tests.tputrain.data import following
from tests.tputrain.data.converting import records
from tests.tputrain.data.test_images import png, saved
from tputrain.data import images

GREY = np.random.default_rng(0).integers(0, 256, (4, 12, 12), np.uint8)
LABELS = np.array([0, 1, 0, 1])


def deepened(grey, white, dtype):
    values = grey / 255 * white
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def png16(values, **chunks):
    height, width, channels = np.atleast_3d(values).shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], rows, **chunks)


def tiff48(values, order, deflate):
    strip = values.astype(order + "u2").tobytes()
    strip = zlib.compress(strip) if deflate else strip
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if deflate else 1, 262: 2}
    tags |= {273: 8, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, v) for tag, v in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(order + "HI", 42, 8 + len(strip))
    return start + strip + struct.pack(order + "H", len(tags)) + entries + bytes(4)


def pixels(prepared):
    return np.asarray(Image.open(io.BytesIO(prepared.content)).convert("RGB"))


@pytest.fixture
def run(tmp_path):
    """Converts arrays by name, or files of two classes."""

    def run(source, **flags):
        if isinstance(source, dict):
            np.savez(path := tmp_path / "a.npz", **source)
        else:
            path = tmp_path / "images"
            for index, content in enumerate(source):
                (path / str(index % 2)).mkdir(parents=True, exist_ok=True)
                (path / f"{index % 2}/{index}").write_bytes(content)
        flags |= {} if "x_val" in source else {"split": 100}
        return tputrain("convert", input=path, data_dir=tmp_path / "data", **flags)

    return run


def stored(tmp_path):
    found = records(tmp_path / "data")
    return [found[name].pixels for name in sorted(found, key=lambda name: Path(name).name)]


def readings(outcome, tmp_path):
    """The pixels that each command gives, of those that a refusal of blank images offers."""
    assert outcome.refusal == "blank_images" and not (tmp_path / "data").exists()
    found = []
    for command in following.offered(outcome):
        assert following.run(command).code == 0
        found.append(stored(tmp_path))
        shutil.rmtree(tmp_path / "data")
    return found


@pytest.mark.parametrize("white", [1, 255])
@pytest.mark.both_stacks
def test_floats_may_overshoot(run, tmp_path, white):
    values = deepened(GREY, white, np.float32)
    values[GREY == 255], values[GREY == 0] = white * 1.0000001, -1e-7
    assert values.max() > white
    outcome = run({"x": values, "y": LABELS})
    assert outcome.json["pixel_range"] == [0, white] and outcome.warnings == []
    np.testing.assert_array_equal(stored(tmp_path), GREY)
    # Or the export would take a 16-bit file for white.
    assert manifest.read(str(tmp_path / "data")).pixel_range is None


def test_splits_share_one_scale(run, tmp_path):
    train, test = deepened(GREY, 65535, np.uint16), GREY.astype(np.uint16)
    outcome = run({"x_train": train, "y_train": LABELS, "x_val": test, "y_val": LABELS})
    assert "4 of 8 images, such as a.npz/x_val[0]" in outcome.error and "black" in outcome.error
    visible, dark = readings(outcome, tmp_path)
    np.testing.assert_array_equal(visible, [*np.minimum(train, 255), *GREY])
    np.testing.assert_array_equal(dark, [*GREY, *np.rint(GREY / 257)])


@pytest.mark.parametrize(
    "file_format, dtype, white",
    [
        ("PNG", np.uint16, 4095),
        ("PNG", np.uint16, 65535),
        ("TIFF", np.uint16, 1023),
        ("TIFF", np.int32, 255),
        ("TIFF", np.int32, 2**31 - 1),
        ("TIFF", np.float32, 1),
    ],
)
@pytest.mark.both_stacks
def test_files_share_one_scale_that_8_bit_files_ignore(run, tmp_path, file_format, dtype, white):
    grey = np.stack([GREY[0], GREY[1] // 5, GREY[2], GREY[3]])  # Alone, the second fits less.
    grey[0, 0, 0] = 255
    values = deepened(grey[:3], white, dtype)
    if dtype == np.float32:
        values[0, 0, 0] = 1.0000001
    outcome = run([*(saved(image, file_format) for image in values), saved(grey[3], "BMP")])
    np.testing.assert_array_equal(stored(tmp_path), grey)
    assert outcome.json["pixel_range"] == manifest.read(f"{tmp_path}/data").pixel_range
    assert outcome.json["pixel_range"] == [0, white] and f"{white} is white" in outcome.err
    assert outcome.warnings == []


@pytest.mark.both_stacks
def test_a_stated_range_clips_and_is_part_of_the_command(run, tmp_path):
    values = GREY.astype(np.int16) * 8 - 1000
    source = {"x": values, "y": LABELS}
    outcome = run(source)
    assert outcome.refusal == "unknown_pixel_range"
    assert f"--pixel_range={values.min()},{values.max()}" in outcome.error
    first = run(source, pixel_range="-200,310").json
    np.testing.assert_array_equal(stored(tmp_path), np.clip((values + 200) / 2, 0, 255))
    assert run(source, pixel_range="-200,310").json == first | {"already_done": True}
    assert run(source, pixel_range="-200,311").refusal == "data_dir_not_empty"


def test_files_with_negative_values_need_a_range(run, tmp_path):
    files = [saved(image / np.float32(127.5) - 1, "TIFF") for image in GREY]
    outcome = run(files)
    assert outcome.refusal == "unknown_pixel_range" and "--pixel_range" in outcome.error
    assert run(files, pixel_range="-1,1").warnings == []
    np.testing.assert_array_equal(stored(tmp_path), GREY)


def test_a_few_files_with_negative_values_are_not_left_out(run):
    files = [saved(image / np.float32(255), "TIFF") for image in GREY]
    files[0] = saved(GREY[0] / np.float32(127.5) - 1, "TIFF")
    assert "--pixel_range" in run(files).error


def test_a_hot_pixel_or_a_wrong_range_is_refused(run, tmp_path):
    values = deepened(GREY, 4095, np.uint16)
    values[:, 0, 0] = 65535
    files = [saved(image, "PNG") for image in values]
    outcome = run(files)
    assert "4 of 4 images, such as 0/0" in outcome.error
    visible, dark = readings(outcome, tmp_path)
    np.testing.assert_array_equal(visible, np.rint(np.minimum(values, 4095) / 4095 * 255))
    np.testing.assert_array_equal(dark, np.rint(values / 257))
    outcome = run(files, pixel_range="-100,0")
    assert "all white" in outcome.error
    [visible] = readings(outcome, tmp_path)
    assert np.median(visible) == pytest.approx(np.median(GREY), abs=8)


def test_8_bit_arrays_are_scaled_only_on_request_and_8_bit_files_never(run, tmp_path):
    source = {"x": GREY // 16, "y": LABELS}
    np.testing.assert_array_equal(readings(run(source), tmp_path), [GREY // 16 * 17, GREY // 16])
    assert run(source, pixel_range="0,15").json["pixel_range"] == [0, 15]
    np.testing.assert_array_equal(stored(tmp_path), GREY // 16 * 17)
    shutil.rmtree(tmp_path / "data")
    outcome = run([saved(image, "PNG") for image in GREY], pixel_range="0,15")
    assert outcome.warnings == ["unused_flag"]
    np.testing.assert_array_equal(stored(tmp_path), GREY)


@pytest.mark.parametrize("text", ["4095", "1,1", "5,0", "0,nan", "0,inf", "a,b", "0,1,2"])
def test_a_range_is_two_rising_numbers(run, text):
    assert run({"x": GREY, "y": LABELS}, pixel_range=text).refusal == "bad_flag_value"


COLOUR = np.random.default_rng(1).integers(0, 4500, (5, 7, 3))
SHOWN = np.rint(np.clip((COLOUR - 100) / 4000, 0, 1) * 255)


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def in_graph(content):
    return decode(content, (100, 4100))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.both_stacks
def test_colour_tiffs_keep_their_low_bits(order, deflate):
    prepared = images.prepare(tiff48(COLOUR, order, deflate), images.Options(scale=(100, 4100)))
    assert np.abs(pixels(prepared) - SHOWN).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("clear", [None, "alpha", "key"])
@pytest.mark.both_stacks
def test_the_graph_and_pillow_scale_16_bit_pngs_alike(channels, clear):
    values, opacity, chunks = COLOUR[..., :channels], np.ones((5, 7, 1)), {}
    if clear == "alpha":
        opacity = np.linspace(0, 1, 35).reshape(5, 7, 1)
        values = np.dstack([values, opacity * 65535])
    elif clear == "key":
        opacity[2, 3], chunks = 0, {"tRNS": values[2, 3].astype(">u2").tobytes()}
    content = png16(values, **chunks)
    converted = pixels(images.prepare(content, images.Options(scale=(100, 4100))))
    assert np.abs(converted - (SHOWN[..., :channels] * opacity + 255 * (1 - opacity))).max() < 2
    np.testing.assert_array_equal(in_graph(content), converted)
    np.testing.assert_array_equal(in_graph(saved(converted, "PNG")), converted)


@pytest.mark.slow
def test_an_export_scales_files_as_convert_did(trained, shapes, engine, tmp_path):
    plain = min(shapes.glob("images/validation/*/*.png"))
    deep = tmp_path / "deep.png"
    deep.write_bytes(png16(deepened(np.asarray(Image.open(plain)), 4095, np.uint16)))
    flags = {"engine": engine, "hparam_str": "data.pixel_range=0|4095"}
    version = tputrain("export", model_dir=trained, export_dir=tmp_path / "export", **flags)
    folder = version.json["export_path"]

    def predicted():
        outcome = tputrain("predict", plain, deep, export_dir=folder)
        return [row["probability"] for row in outcome.json["predictions"]], outcome.warnings

    (expected, found), warnings = predicted()
    assert found == pytest.approx(expected, abs=1e-6) and "blank_images" not in warnings
    model = tf.saved_model.load(folder)
    files = tf.constant([plain.read_bytes(), deep.read_bytes()])
    served = model.signatures["serving_default"](image_bytes=files)["probabilities"].numpy()
    np.testing.assert_allclose(served[1], served[0], atol=1e-6)

    path = Path(folder, "assets.extra/tputrain.json")
    description = json.loads(path.read_text())
    assert description.pop("pixel_range") == [0, 4095]
    path.write_text(json.dumps(description | {"format_version": 1}))
    (_, found), warnings = predicted()
    assert found != pytest.approx(expected, abs=1e-3) and "blank_images" in warnings
