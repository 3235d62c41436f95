"""Scientific TIFF files, written by tifffile and compared with the arrays that went in."""

import io
import pickle

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.tputrain.data.test_images import saved
from tputrain.data import images
from tputrain.data import tiff as tiff_reader
from tputrain.data.images import NeedsBands, Options

BANDS = np.random.default_rng(0).integers(0, 256, (20, 36, 7), np.uint8)
PLANES = BANDS.transpose(2, 0, 1)
MASK = np.where(BANDS[..., 6] > 100, 255, 0).astype(np.uint8)
WHITES = {"u1": 255, "u2": 4095, "i2": 1023, "u4": 2**32 - 1, "f4": 1, "f8": 1}


def tiff(values, *more_pages, **options):
    """`more_pages` are pairs of values and options."""
    stream = io.BytesIO()
    of_file = {
        key: options.pop(key) for key in ("bigtiff", "byteorder", "imagej", "ome") if key in options
    }
    with tifffile.TiffWriter(stream, **of_file) as writer:
        writer.write(values, **options)
        for page, page_options in more_pages:
            writer.write(page, **page_options)
    return stream.getvalue()


def deepened(values, dtype):
    scaled = values / 255 * WHITES[dtype]
    return (scaled if dtype[0] == "f" else np.rint(scaled)).astype(dtype)


def read(content, bands=None, dtype="u1"):
    options = Options(scale=(0, WHITES[dtype]), bands=bands)
    stored = images.prepare(content, options)
    assert images.check(content, options)[:3] == stored[1:4]
    return np.asarray(Image.open(io.BytesIO(stored.content)))


def refusal(content, bands=None):
    with pytest.raises(NeedsBands) as raised:
        images.check(content, Options(bands=bands))
    return pickle.loads(pickle.dumps(raised.value))


@pytest.mark.parametrize("dtype", WHITES)
@pytest.mark.parametrize(
    "layout",
    [{}, {"tile": (16, 16), "compression": "zlib"}, {"bigtiff": True, "byteorder": ">"}],
    ids=["strips", "tiles", "bigtiff"],
)
def test_every_sample_type_and_layout(dtype, layout):
    values = deepened(BANDS, dtype)
    planes = values.transpose(2, 0, 1)
    for content in (
        tiff(values[..., :3], photometric="rgb", **layout),
        tiff(planes[:3], photometric="rgb", planarconfig="separate", **layout),
        tiff(planes[:3], photometric="minisblack", planarconfig="separate", **layout),
    ):
        np.testing.assert_array_equal(read(content, dtype=dtype), BANDS[..., :3])
    inverted = tiff(planes[0], photometric="miniswhite", **layout)
    np.testing.assert_array_equal(read(inverted, dtype=dtype), 255 - PLANES[0])
    for content in (
        tiff(values, photometric="minisblack", planarconfig="contig", **layout),
        tiff(planes, photometric="minisblack", planarconfig="separate", **layout),
        tiff(planes, photometric="minisblack", **layout),
    ):
        error = refusal(content)
        assert error.num_bands == refusal(content, (8,)).num_bands == 7
        assert values.dtype.name in str(error)
        np.testing.assert_array_equal(read(content, (7, 3, 2), dtype), BANDS[..., [6, 2, 1]])


def test_the_range_of_white_is_zero_is_that_of_the_stored_values():
    content = tiff(deepened(PLANES[0], "u2"), photometric="miniswhite")
    assert images.check(content).levels.most == 4095


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("tag", ["unassalpha", "assocalpha", "unspecified"])
def test_a_fourth_band_is_alpha_only_if_it_is_tagged_so_and_looks_so(dtype, tag):
    def with_fourth(colour, band):
        values = deepened(np.dstack([colour, band]), dtype)
        return tiff(values, photometric="rgb", extrasamples=[tag])

    clouded = np.where(BANDS[..., 4] > 200, 255, BANDS[..., 3] // 2 + 60)
    for infrared in (BANDS[..., 3], BANDS[..., 3] // 2 + 60, clouded, clouded // 2 * (MASK == 0)):
        content = with_fourth(BANDS[..., :3], infrared)
        assert refusal(content).num_bands == 4
        np.testing.assert_array_equal(read(content, (1, 2, 3), dtype), BANDS[..., :3])
        np.testing.assert_array_equal(read(content, (4,), dtype), infrared)
    padded = with_fourth(BANDS[..., :3], np.full_like(MASK, 255))
    np.testing.assert_array_equal(read(padded, dtype=dtype), BANDS[..., :3])

    alpha = MASK.copy()
    alpha[0] = 51
    covered = BANDS[..., :3] * (alpha[..., None] / 255)
    cut_out = with_fourth(covered if tag == "assocalpha" else BANDS[..., :3], alpha)
    if tag == "unspecified":
        assert refusal(cut_out).num_bands == 4
    else:
        assert np.abs(read(cut_out, dtype=dtype) - (covered + 255 - alpha[..., None])).max() <= 1


@pytest.mark.parametrize(
    "options",
    [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}],
    ids=["imagej", "one header", "ome"],
)
def test_the_channels_of_a_hyperstack(options):
    content = tiff(PLANES[:3], metadata={"axes": "CYX"}, photometric="minisblack", **options)
    assert refusal(content).num_bands == 3
    np.testing.assert_array_equal(read(content, (3, 1, 2)), BANDS[..., [2, 0, 1]])


def test_pages_that_are_not_channels():
    grey, rgb = PLANES[0], BANDS[..., :3]
    thumbnail = (grey[::4, ::4], {})
    for first, *others in (
        [grey, thumbnail],
        [grey, (grey[:-1, :-1], {"subfiletype": 1})],
        [grey, (PLANES[1], {}), (grey[:-2], {})],
        [rgb, (BANDS[..., 3:6], {})],
    ):
        np.testing.assert_array_equal(read(tiff(first, *others)), first)
    fax = saved(MASK > 0, "TIFF", save_all=True, append_images=[Image.fromarray(MASK == 0)])
    np.testing.assert_array_equal(read(fax), MASK)
    np.testing.assert_array_equal(read(tiff(grey, thumbnail, (PLANES[1], {})), (2,)), PLANES[1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_applies_it(orientation):
    tags = [(274, "H", 1, orientation)]
    plain = Image.open(io.BytesIO(tiff(BANDS[..., :3], extratags=tags)))
    planar = tiff(PLANES[:3], photometric="rgb", planarconfig="separate", extratags=tags)
    np.testing.assert_array_equal(read(planar), ImageOps.exif_transpose(plain))


def test_lzw_needs_no_further_package():
    lzw = {"compression": "tiff_lzw"}
    pages = [Image.fromarray(deepened(plane, "u2")) for plane in PLANES[:2]]
    stack = saved(pages[0], "TIFF", save_all=True, append_images=pages[1:], **lzw)
    np.testing.assert_array_equal(read(stack, (2,), "u2"), PLANES[1])
    np.testing.assert_array_equal(read(saved(BANDS[..., :4], "TIFF", **lzw), (4,)), PLANES[3])


@pytest.mark.parametrize("dtype", [*WHITES, "i1"])
@pytest.mark.parametrize("byteorder", "<>")
def test_without_a_codec_pillow_reads_exactly_or_the_package_is_named(
    dtype, byteorder, monkeypatch
):
    """Pillow reads Deflate through the same code as LZW, which tifffile cannot write."""
    values = deepened(BANDS, dtype) if dtype in WHITES else BANDS.view(dtype)
    planes = values.transpose(2, 0, 1)
    shared = {"compression": "zlib", "byteorder": byteorder, "extratags": [(274, "H", 1, 6)]}
    files = {
        "grey": tiff(planes[0], **shared),
        "inverted": tiff(planes[0], photometric="miniswhite", **shared),
        "pages": tiff(planes[:2], photometric="minisblack", **shared),
        "inverted pages": tiff(planes[:2], photometric="miniswhite", **shared),
        "rgb": tiff(values[..., :3], photometric="rgb", **shared),
    }
    for planar, samples in (("contig", values), ("separate", planes)):
        for photometric, num_colours in (("minisblack", 1), ("rgb", 3)):
            for extra in ([], ["unspecified"], ["assocalpha"], ["unassalpha"], [0, 0], [2, 0]):
                count = num_colours + len(extra)
                if count > 1:
                    files[f"{planar} {photometric} {extra}"] = tiff(
                        samples[..., :count] if planar == "contig" else samples[:count],
                        photometric=photometric,
                        planarconfig=planar,
                        extrasamples=extra,
                        **shared,
                    )
    options = Options(scale=(-128, 4095), bands=(1,))
    expected = {name: images.check(content, options) for name, content in files.items()}

    monkeypatch.setattr(tiff_reader, "_has_codecs", lambda page: False)
    readable = set()
    for name, content in files.items():
        try:
            assert images.check(content, options) == expected[name], name
            readable.add(name)
        except images.NeedsCodec as error:
            assert "pip install imagecodecs" in str(error)
    if dtype == "u1":
        assert {"contig rgb ['unspecified']", "separate rgb []", "inverted pages"} <= readable
    if dtype in ("u1", "u2"):
        assert {"grey", "pages", "rgb", "contig rgb ['assocalpha']"} <= readable
    elif dtype != "f8" and byteorder == "<":
        assert "grey" in readable


def test_every_band_counts_against_the_limit_and_damage_is_reported():
    content = tiff(PLANES, photometric="minisblack", planarconfig="separate")
    assert images.read_header(content, BANDS.size).size == (36, 20)
    with pytest.raises(images.TooLarge):
        images.read_header(content, BANDS.size - 1)
    stream = io.BytesIO(content)
    tifffile.TiffFile(stream).pages.first.tags["ImageLength"].overwrite(40)
    with pytest.raises(images.Unreadable):
        images.check(stream.getvalue(), Options(bands=(1,)))
    for length in (6, 40, len(content) // 2, len(content) - 1):
        with pytest.raises(images.Unreadable):
            images.check(content[:length], Options(bands=(1,)))
