"""--bands, scientific TIFF files and blank images, through `convert`."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.conftest import tputrain
from tests.tputrain.data.converting import class_folders, records
from tests.tputrain.data.following import each_reading

pytestmark = pytest.mark.usefixtures("here")
FLAGS = ["--input=in", "--data_dir=d", "--split=100"]
BANDS = np.random.default_rng(0).integers(0, 256, (4, 9, 11, 6), np.uint8)


def write(images, suffix=".tif", **options):
    for number, pixels in enumerate(images):
        path = Path("in", "ab"[number // 2], f"{number}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix == ".tif":
            tifffile.imwrite(path, pixels, **options)
        else:
            Image.fromarray(pixels).save(path)


def pixels(stored):
    return np.array([stored[name].pixels for name in sorted(stored)])


def assert_read(expected, *flags):
    assert tputrain("convert", *FLAGS, *flags).json["skipped"] == []
    np.testing.assert_array_equal(pixels(records("d")), expected)


PLANES = BANDS.transpose(0, 3, 1, 2)
MANY_BANDS = {
    "interleaved": (BANDS, {"photometric": "minisblack", "planarconfig": "contig"}),
    "planes": (
        PLANES,
        {"photometric": "minisblack", "planarconfig": "separate", "compression": "zlib"},
    ),
    "imagej": (PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "ome": (PLANES.astype(np.uint16) * 257, {"ome": True, "metadata": {"axes": "CYX"}}),
}


@pytest.mark.parametrize("form", MANY_BANDS)
def test_many_bands_need_a_choice(form):
    images, options = MANY_BANDS[form]
    write(images, **options)
    first, second = map(pixels, each_reading("needs_bands", *FLAGS))
    np.testing.assert_array_equal(first, BANDS[..., :3])
    np.testing.assert_array_equal(second, BANDS[..., [3, 2, 1]])
    assert_read(BANDS[..., 5], "--bands=6")


def test_planes_of_16_bits_in_big_endian_tiles():
    options = {"planarconfig": "separate", "byteorder": ">", "tile": (16, 16)}
    write(PLANES[:, :3].astype(np.uint16) * 257, photometric="rgb", **options)
    assert_read(BANDS[..., :3])


def test_white_is_zero():
    write(65535 - BANDS[..., 0].astype(np.uint16) * 257, photometric="miniswhite")
    assert_read(BANDS[..., 0])


def test_a_fourth_band_that_is_tagged_as_alpha():
    images = BANDS[..., :4].copy()
    images[..., 3] //= 64
    write(images, photometric="rgb", extrasamples=["unassalpha"])
    outcome = tputrain("convert", *FLAGS)
    np.testing.assert_array_equal(pixels(each_reading(outcome.refusal, *FLAGS)[0]), BANDS[..., :3])


def test_white_marks_on_a_transparent_ground():
    images = np.full((4, 9, 11, 2), 255, np.uint8)
    images[..., 1] = BANDS[..., 0]
    write(images, ".png")
    np.testing.assert_array_equal(pixels(each_reading("blank_images", *FLAGS)[0]), BANDS[..., 0])


def test_a_band_that_is_empty_is_refused():
    images = BANDS[..., :3].copy()
    images[..., 2] = 0
    write(images, ".png")
    colour, red, green = map(pixels, each_reading("blank_images", *FLAGS, "--bands=3"))
    np.testing.assert_array_equal(colour, images)
    np.testing.assert_array_equal([red, green], [images[..., 0], images[..., 1]])


def test_a_truly_blank_file_is_kept():
    class_folders("in", a=2, b=2)
    Image.new("RGB", (9, 9), "white").save("in/a/white.png")
    Image.new("RGBA", (9, 9)).save("in/a/clear.png")
    Image.new("L", (9, 9)).save("in/b/black.tif")
    assert tputrain("convert", *FLAGS).json["splits"] == {"train": 7}


@pytest.mark.parametrize("bands", ["0", "1,2", "red", "1,2,3,4", "7"])
def test_bands_that_cannot_be_taken(bands):
    write(BANDS, **MANY_BANDS["interleaved"][1])
    assert tputrain("convert", *FLAGS, bands=bands).code == 2 and not Path("d").exists()


def test_an_extension_takes_the_folder_s_bands():
    options = MANY_BANDS["interleaved"][1]
    write(BANDS[:3], **options)
    tputrain("convert", *FLAGS, bands="5,3,1")
    write(BANDS, **options)
    assert tputrain("convert", *FLAGS, "--extend", bands="1").refusal == "bands_mismatch"
    assert_read(BANDS[..., [4, 2, 0]], "--extend")
