import io
import random
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.tputrain.data.converting import make, picture
from tputrain.data import images, turning
from tputrain.serving.image_inputs import ImagePreparer

RGB = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def saved(image, file_format, **options):
    stream = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream, file_format, **options)
    return stream.getvalue()


def stored(content, max_side=None):
    """The RGB pixels that TensorFlow reads from what `prepare` returns."""
    import tensorflow as tf

    prepared = images.prepare(content, images.Options(max_side))
    assert images.check(content, images.Options(max_side))[:3] == prepared[1:4]
    if prepared.format == "JPEG":
        pixels = tf.io.decode_jpeg(prepared.content, 3, dct_method="INTEGER_ACCURATE")
    else:
        pixels = tf.io.decode_png(prepared.content, 3)
    assert pixels.shape == (prepared.height, prepared.width, 3)
    return pixels.numpy().astype(float)


def png(width, height, depth, colour_type, rows=b"", **chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))
        for name, data in parts.items()
        for body in [name.encode() + data]
    )


def test_plain_files_keep_their_bytes():
    plain = [saved(RGB, "JPEG"), saved(RGB[..., 0], "JPEG", progressive=True), saved(RGB, "PNG")]
    for content in [*plain, saved(RGB, "JPEG", exif=b"Exif\0\0damaged")]:
        assert images.prepare(content, images.Options(max_side=8))[:3] == (content, 6, 8)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(file_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(RGB, file_format, exif=exif, lossless=True)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert upright.size == ((6, 8) if orientation > 4 else (8, 6))
    assert np.abs(stored(content) - upright).mean() <= (file_format == "JPEG" and orientation > 1)
    assert (
        0x0112 not in Image.open(io.BytesIO(images.prepare(content).content)).getexif()
        or orientation == 1
    )


@pytest.mark.parametrize(
    "content, expected",
    [
        (png(2, 1, 8, 6, bytes([0, 0, 0, 0, 0, 0, 0, 0, 128])), [255, 127]),
        (png(2, 1, 16, 0, b"\0\x80\x80\xff\xff"), [128, 255]),
        (png(2, 1, 16, 0, b"\0\x80\x80\x01\x01", tRNS=b"\x80\x80"), [255, 1]),
        (png(2, 1, 8, 0, b"\0\x05\x06", tRNS=b"\0\x05"), [255, 6]),
        (png(2, 1, 4, 0, b"\0\x56", tRNS=b"\0\x05"), [255, 102]),
        (png(2, 1, 2, 0, b"\0\x60", tRNS=b"\0\x01"), [255, 170]),
        (
            png(2, 1, 16, 2, b"\0" + b"\x12\x34" * 3 + b"\x34\x00" * 3, tRNS=b"\x12\x34" * 3),
            [255, 52],
        ),
        (png(2, 1, 8, 3, b"\0\0\1", PLTE=bytes([9] * 3 + [7] * 3), tRNS=b"\0"), [255, 7]),
        (saved(np.float32([[0.2, 1]]), "TIFF"), [51, 255]),
    ],
    ids=range(9),
)
@pytest.mark.both_stacks
def test_alpha_goes_on_white_and_depth_is_scaled(content, expected):
    np.testing.assert_array_equal(stored(content)[0], np.transpose([expected] * 3))


@pytest.mark.slow
@pytest.mark.both_stacks
def test_every_sample_format_is_within_two_grey_levels(real_data):
    import tensorflow as tf

    paths = images.find_images(str(real_data("image-formats")))
    assert len(paths) == 67
    for path in paths:
        content, image = tf.io.read_file(path).numpy(), Image.open(path)
        if image.format == "PNG" and content[24] == 16:  # libpng is the judge of these.
            layers = tf.io.decode_png(content, 4, tf.uint16).numpy() / 257
        elif image.mode == "I;16":
            layers = np.dstack([np.asarray(image) / 257] * 3 + [np.full(image.size[::-1], 255)])
        else:
            layers = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"), float)
        alpha = layers[..., 3:] / 255
        expected = layers[..., :3] * alpha + 255 * (1 - alpha)
        most = 1 if images.check(content).is_turned_jpeg else 0.5
        assert np.abs(stored(content) - expected).mean() < most, path


def sideways(size, orientation=6, mode="RGB", **options):
    """A JPEG of smooth colours under a sensor's noise, and its upright pixels."""
    noise = np.random.default_rng(1).integers(-9, 10, (*size[::-1], 3))
    pixels = np.asarray(Image.fromarray(RGB // 2 + 64).resize(size)) + noise
    (exif := Image.Exif())[0x0112] = orientation
    photo = Image.fromarray(pixels.astype(np.uint8)).convert(mode)
    content = saved(photo, "JPEG", exif=exif, **{"quality": 92, **options})
    return content, np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))), float)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("mode, subsampling", [("RGB", 0), ("RGB", 2), ("L", 0)])
def test_a_turned_jpeg_keeps_its_size_and_its_picture(orientation, mode, subsampling):
    content, upright = sideways((320, 240), orientation, mode, subsampling=subsampling)
    prepared = images.prepare(content)
    assert prepared.format == "JPEG" and len(prepared.content) <= 1.05 * len(content)
    assert np.abs(Image.open(io.BytesIO(prepared.content)) - upright).mean() < 0.5


def test_a_turned_progressive_jpeg_stays_so_for_its_size():
    content, _ = sideways((320, 240), progressive=True)
    prepared = images.prepare(content).content
    assert "progressive" in Image.open(io.BytesIO(prepared)).info and len(prepared) <= 1.05 * len(
        content
    )


@pytest.mark.parametrize("options", [{"quality": 50}, {"subsampling": 1}, {"quality": 100}])
@pytest.mark.both_stacks
def test_a_small_jpeg_whose_blocks_shift_stays_within_a_grey_level(options):
    content, upright = sideways((203, 157), **options)
    assert images.check(content).format == "JPEG"
    assert np.abs(stored(content) - upright).mean() < 1


def test_a_large_jpeg_whose_blocks_shift_keeps_its_size_and_is_served_as_stored(monkeypatch):
    monkeypatch.setattr(turning, "_LARGE_PIXELS", 1000)
    intake = ImagePreparer(
        SimpleNamespace(description={"pixel_range": None, "bands": None}, file_format="onnx")
    )
    content, upright = sideways((320, 236))
    prepared = images.prepare(content).content
    assert len(prepared) <= 1.05 * len(content) and np.abs(stored(content) - upright).mean() > 1
    assert intake.prepare(content).content == prepared
    np.testing.assert_array_equal(images.upright(content), stored(content))
    aligned, _ = sideways((320, 236), orientation=8)
    assert intake.prepare(aligned).content == aligned


@pytest.mark.parametrize(("size", "subsampling"), [((320, 232), "4:2:0"), ((320, 240), "4:2:2")])
def test_a_large_jpeg_whose_colour_blocks_shift_keeps_its_size(monkeypatch, size, subsampling):
    monkeypatch.setattr(turning, "_LARGE_PIXELS", 1000)
    content, _ = sideways(size, subsampling=subsampling, quality=98)
    prepared = images.prepare(content).content
    assert len(prepared) <= 1.05 * len(content)
    intake = ImagePreparer(
        SimpleNamespace(description={"pixel_range": None, "bands": None}, file_format="onnx")
    )
    assert intake.prepare(content).content == prepared


@pytest.mark.both_stacks
def test_shrinking_is_close_to_a_direct_resize():
    photo = Image.fromarray(RGB).resize((800, 600), Image.Resampling.BICUBIC)
    exif = Image.Exif()
    exif[0x0112] = 6
    expected = np.rot90(np.asarray(photo.resize((160, 120))), -1)
    for file_format in ("JPEG", "TIFF"):
        assert np.abs(stored(saved(photo, file_format, exif=exif), 160) - expected).mean() < 3


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
@pytest.mark.both_stacks
def test_whatever_damage_passes_tensorflow_can_decode(file_format):
    whole, rng, passed = picture(0, (24, 24), file_format), random.Random(0), 0
    damaged = [whole[:-cut] for cut in range(1, 24)]
    for at in (rng.randrange(len(whole)) for _ in range(300)):
        damaged.append(
            whole[:at] + bytes([rng.choice([0, 255, rng.randrange(256)])]) + whole[at + 1 :]
        )
    for content in damaged:
        try:
            images.check(content)
        except images.Unreadable:
            continue
        passed += stored(content).ndim == 3
    assert 0 < passed < len(damaged)


def test_limits_refuse_from_the_header_and_let_a_phone_photo_pass(monkeypatch):
    for side in (12_000, 60_000):
        with pytest.raises(images.Unreadable, match="limit of .* pixels"):
            images.prepare(png(side, side, 8, 2))
    assert images.check(saved(Image.new("L", (12_000, 9_000)), "JPEG")).unchanged
    monkeypatch.setattr(images, "MAX_FILE_BYTES", 100)
    with pytest.raises(images.Unreadable, match="limit of 100"):
        images.prepare(picture(0))


def test_heic_works_with_its_decoder():
    pytest.importorskip("pillow_heif")
    content = saved(Image.new("RGB", (64, 48), (200, 100, 50)), "HEIF")
    assert np.abs(stored(content) - (200, 100, 50)).max() <= 3


def test_find_images_goes_by_content_and_skips_junk(tmp_path):
    make(tmp_path, "b.jpg", "a/bare", "._b.jpg", "__MACOSX/b.jpg")
    (tmp_path / "notes.txt").write_text("P1 is the first")
    (tmp_path / "empty.png").touch()
    found = images.find_images(str(tmp_path))
    assert found == [str(tmp_path / name) for name in ("a/bare", "b.jpg", "empty.png")]
    assert images.find_images(found[1]) == [found[1]]
