"""What `check` says of an image's content: its digest, its thumbnail, and what would blank it."""

import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from hparams.errors import UserError
from tests.tputrain.data.test_images import RGB, saved, sideways
from tests.tputrain.data.test_pixel_range import png16
from tests.tputrain.data.test_tiff import tiff
from tputrain.data import images
from tputrain.data.array_images import channels_last, check_array, prepare_array
from tputrain.data.images import NeedsBands, Options

GREY = RGB[..., 0]
OPAQUE = np.full_like(GREY, 255)
MASK = np.where(GREY > 100, OPAQUE, 0)
DEEP = RGB.astype(np.uint16) * 13 + 5


def digest(content, **options):
    return images.check(content, Options(**options)).pixel_digest


def pixels(stored):
    return np.asarray(Image.open(io.BytesIO(stored.content)))


def test_what_is_hashed_never_changes():
    expected = hashlib.sha256(b"6 8 3 |u1\n" + RGB.tobytes()).digest()[:8]
    assert digest(saved(RGB, "PNG")) == int.from_bytes(expected, "big")


def test_lossless_copies_share_a_digest_and_other_images_do_not():
    cut_out = np.dstack([RGB, MASK])
    cleared = cut_out * (MASK[..., None] > 0)
    kinds = [
        [
            *(saved(RGB, name, lossless=True) for name in ("PNG", "BMP", "TIFF", "WEBP", "PPM")),
            saved(np.dstack([RGB, OPAQUE]), "PNG"),
            saved(np.dstack([RGB, OPAQUE]), "TIFF"),
            tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
            RGB,
            RGB.astype(np.int64),
        ],
        [
            saved(GREY, "PNG"),
            saved(GREY, "GIF"),
            saved(np.dstack([GREY] * 3), "PNG"),
            saved(np.dstack([GREY, OPAQUE]), "PNG"),
            tiff(255 - GREY, photometric="miniswhite", bigtiff=True),
            GREY,
        ],
        [saved(cut_out, "WEBP", lossless=True), saved(cleared, "PNG"), tiff(cut_out), cut_out],
        [saved(np.dstack([GREY, MASK]), "PNG"), saved(np.dstack([GREY] * 3 + [MASK]), "PNG")],
        [png16(DEEP), tiff(DEEP), tiff(DEEP, byteorder=">"), DEEP],
        [png16(DEEP[..., 0]), tiff(DEEP[..., 0]), saved(DEEP[..., 0].astype(np.int32), "TIFF")],
        [png16(DEEP ^ 1)],
        [saved(cleared[..., :3], "PNG")],
        [saved(GREY.reshape(8, 6), "PNG")],
        [saved(np.dstack([RGB, 0 * MASK]), "PNG")],
        [saved(np.dstack([RGB[::-1], 0 * MASK]), "PNG")],
    ]
    found = [
        {
            digest(x) if isinstance(x, bytes) else check_array(x, Options()).pixel_digest
            for x in kind
        }
        for kind in kinds
    ]
    assert [len(digests) for digests in found] == [1] * len(kinds)
    assert len(set.union(*found)) == len(kinds)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_its_upright_pixels_whatever_the_options(orientation):
    content, upright = sideways((64, 48), orientation)
    expected = digest(saved(upright.astype(np.uint8), "PNG"))
    assert digest(content) == digest(content, max_side=8) == digest(content, bands=(2,)) == expected
    tagged = content[:2] + b"\xff\xfe\0\x06note" + content[2:]
    assert digest(tagged) == expected


def test_the_thumbnail_is_made_from_the_picture_at_its_full_size():
    def seen(content, **options):
        return images.check(content, Options(**options), thumbnail=Image.Image.tobytes).thumbnail

    content, _ = sideways((64, 48))
    assert (
        seen(content, max_side=8)
        == ImageOps.exif_transpose(Image.open(io.BytesIO(content))).tobytes()
    )
    assert seen(saved(np.dstack([GREY, MASK]), "PNG")) == np.where(MASK, GREY, OPAQUE).tobytes()
    assert seen(png16(DEEP), bands=(2,)) == DEEP[..., 1].astype(np.float32).tobytes()
    assert images.check(content).thumbnail is None


def drawing():
    """An antialiased ring, as an alpha plane."""
    plane = Image.new("L", (64, 64))
    ImageDraw.Draw(plane).ellipse((16, 16, 48, 48), outline=255, width=6)
    return np.asarray(plane.filter(ImageFilter.GaussianBlur(1)))


def test_blanked_by_names_only_our_own_conversion():
    def cause(colour, alpha, bands=None):
        values = np.dstack([np.broadcast_to(colour, (64, 64, 3)), np.broadcast_to(alpha, (64, 64))])
        return images.check(saved(values.astype(np.uint8), "PNG"), Options(bands=bands)).blanked_by

    photo, ring = np.asarray(Image.fromarray(RGB).resize((64, 64))), drawing()
    faint = np.full((64, 64), 12)
    faint[5, 5] = 255
    assert [cause(255, ring), cause(250, ring), cause(photo, 0), cause(photo, faint)] == [
        "alpha"
    ] * 4
    assert [cause(255, ring, (1, 2, 3)), cause(photo, 255, (4,))] == ["bands"] * 2
    sound = [
        cause(0, ring),
        cause(220, ring),
        cause(photo, ring),
        cause(photo, 128),
        cause(0, np.maximum(ring, 10)),  # A soft shadow.
        cause(255, ring, (4,)),
        cause(photo, 0, (1, 2, 3)),
        cause(255, 255),
        cause(0, 0),
        cause(7, 255, (1,)),
    ]
    assert sound == [None] * len(sound)
    deep_marks = np.dstack([np.full((64, 64), 4095), ring.astype(int) * 257])
    assert images.check(png16(deep_marks)).blanked_by == "alpha"


@pytest.mark.slow
def test_no_sample_file_counts_as_blanked(real_data):
    paths = images.find_images(str(real_data("image-formats")))
    assert {images.check(Path(path).read_bytes()).blanked_by for path in paths} == {None}


def test_bands_are_taken_from_any_format_and_alpha_is_one_of_them():
    def taken(content, *bands):
        stored = images.prepare(content, Options(bands=bands, scale=(0, 255)))
        np.testing.assert_array_equal(
            images.upright(content, Options(bands=bands, scale=(0, 255))), pixels(stored)
        )
        return pixels(stored)

    rgba = np.dstack([RGB, MASK])
    for content in (
        saved(rgba, "PNG"),
        saved(rgba, "WEBP", lossless=True, exact=True),
        png16(rgba),
    ):
        np.testing.assert_array_equal(taken(content, 1, 2, 3), RGB)
        np.testing.assert_array_equal(taken(content, 4, 3, 2), rgba[..., :0:-1])
    for content in (saved(rgba[..., 2:], "PNG"), png16(rgba[..., 2:])):
        np.testing.assert_array_equal(taken(content, 2), MASK)
    np.testing.assert_array_equal(taken(saved(GREY, "BMP"), 3, 2, 1), GREY)
    assert images.check(saved(RGB, "JPEG"), Options(bands=(1, 2, 3))).unchanged
    for values, num_bands in [(GREY, 1), (rgba[..., 2:], 2), (RGB, 3)]:
        with pytest.raises(NeedsBands) as raised:
            images.check(saved(values, "PNG"), Options(bands=(4,)))
        assert raised.value.num_bands == num_bands


def test_parse_bands():
    assert [images.parse_bands(text) for text in ("2", "4, 3,2")] == [(2,), (4, 3, 2)]
    for text in ("", "0", "1,2", "1,2,3,4", "-1", "1.5", "red"):
        with pytest.raises(UserError) as raised:
            images.parse_bands(text)
        assert raised.value.code == "bad_flag_value"


def test_arrays_are_scaled_and_have_their_bands_picked():
    signed = RGB / 127.5 - 1
    assert check_array(signed, Options()).levels.least == signed.min()
    np.testing.assert_array_equal(pixels(prepare_array(signed, Options(scale=(-1, 1)))), RGB)
    np.testing.assert_array_equal(
        pixels(prepare_array(GREY // 51, Options(scale=(0, 5)))), GREY // 51 * 51
    )
    np.testing.assert_array_equal(pixels(prepare_array(MASK > 0, Options())), MASK)
    cut_out = np.dstack([RGB, MASK]) / 255
    on_white = np.where(MASK[..., None], RGB, 255)
    np.testing.assert_array_equal(pixels(prepare_array(cut_out, Options())), on_white)
    assert prepare_array(RGB, Options(max_side=4))[1:4] == (3, 4, "JPEG")

    five = np.dstack([RGB, GREY // 2, GREY // 3])
    [shaped] = channels_last(five.transpose(2, 0, 1)[None], "x", bands=(5,))
    np.testing.assert_array_equal(pixels(prepare_array(shaped, Options(bands=(5,)))), GREY // 3)
    for values in (five, five[..., :4], five[..., :2]):
        with pytest.raises(NeedsBands):
            check_array(values, Options())
    for values in (signed, np.full((2, 2), np.nan)):
        with pytest.raises(images.Unreadable):
            prepare_array(values, Options())
