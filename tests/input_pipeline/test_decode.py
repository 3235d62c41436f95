import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from input_pipeline import limits
from input_pipeline.decode import decode
from tests.shards import raises_in_graph
from tputrain.data import images

pytestmark = pytest.mark.both_stacks
UNSUPPORTED = "unsupported_image_format"
TOO_LARGE = "image_size_out_of_range"

decode_in_graph = tf.function(decode, [tf.TensorSpec([], tf.string)], autograph=False)
PIXELS = np.random.default_rng(0).integers(0, 256, (11, 13, 4), np.uint8)


def saved(image, format, **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def picture(mode):
    image = Image.fromarray(PIXELS)
    return image if mode == "RGBA" else image.convert("RGB").convert(mode)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def distance_from_convert(content):
    """A rotated JPEG is stored with a small loss, so it is compared with its source."""
    stored = content if images.check(content).is_turned_jpeg else images.prepare(content).content
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(stored))).convert("RGB"))
    decoded = decode_in_graph(content).numpy()
    assert decoded.shape == expected.shape
    return np.abs(decoded.astype(int) - expected)


def bmp(depth, rows, width, *, top_down=False, masks=(), palette=b"", compression=None):
    info = b"".join(struct.pack("<I", mask) for mask in masks)
    height = -len(rows) if top_down else len(rows)
    if compression is None:
        compression = 3 if masks else 0
    size = 56 if len(masks) == 4 else 40
    info = struct.pack("<IiiHHI20x", size, width, height, 1, depth, compression) + info + palette
    pixels = b"".join(row.tobytes() + bytes(-row.nbytes % 4) for row in rows)
    return b"BM" + struct.pack("<I4xI", 14 + len(info + pixels), 14 + len(info)) + info + pixels


def exif_last(png):
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4], "big")
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def on_larger_canvas(gif):
    frame = gif.index(b",\0\0\0\0" + struct.pack("<2H", 13, 11))
    place = b"," + struct.pack("<2H", 3, 2)
    return gif[:6] + struct.pack("<2H", 20, 17) + gif[10:frame] + place + gif[frame + 5 :]


def test_real_files_decode_as_convert_does(real_data):
    suffixes = {".jpg", ".mpo", ".png", ".apng", ".gif", ".bmp"}
    paths = [path for path in real_data("image-formats").rglob("*") if path.suffix in suffixes]
    assert len(paths) == 54
    distances = {path.name: distance_from_convert(path.read_bytes()).mean() for path in paths}
    assert {name: distance for name, distance in distances.items() if distance > 0.6} == {}


WORDS = PIXELS[..., :2].copy().view("<u2")[..., 0]
VARIANTS = {
    **{f"jpeg {mode}": saved(picture(mode), "JPEG") for mode in ("RGB", "L", "CMYK")},
    "jpeg progressive": saved(picture("RGB"), "JPEG", progressive=True),
    "jpeg with metadata": saved(
        picture("RGB"), "JPEG", exif=exif_with(6), icc_profile=bytes(100_000), comment="Exif\0\0"
    ),
    **{f"png {mode}": saved(picture(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGBA")},
    "png with a transparent colour": saved(
        picture("RGB"), "PNG", transparency=tuple(PIXELS[0, 0, :3].tolist())
    ),
    "png with a transparent grey": saved(
        picture("L"), "PNG", transparency=picture("L").getpixel((0, 0))
    ),
    "png with a transparent palette": saved(picture("P"), "PNG", transparency=bytes(range(200))),
    "png of 2 bits, transparent": saved(picture("RGB").quantize(4), "PNG", bits=2, transparency=1),
    "png rotated": saved(picture("RGB"), "PNG", exif=exif_with(8)),
    "png with exif last": exif_last(saved(picture("RGB"), "PNG", exif=exif_with(6))),
    "gif": saved(picture("P"), "GIF", interlace=False),
    "gif interlaced": saved(picture("P").resize((30, 40)), "GIF", interlace=True),
    "gif transparent": saved(picture("RGB").quantize(8), "GIF", transparency=3, comment=b"x" * 600),
    "gif animated": saved(picture("P"), "GIF", save_all=True, append_images=[picture("L")], loop=0),
    "gif on a canvas": on_larger_canvas(saved(picture("P"), "GIF")),
    "gif on a transparent canvas": on_larger_canvas(
        saved(picture("RGB").quantize(8), "GIF", transparency=3)
    ),
    **{f"bmp {mode}": saved(picture(mode), "BMP") for mode in ("1", "L", "P", "RGB", "RGBA")},
    "bmp of 4 bits": bmp(4, PIXELS[:, :7, 0], 13, palette=PIXELS.tobytes()[:64]),
    "bmp top down": bmp(24, PIXELS[..., :3], 13, top_down=True),
    "bmp 555": bmp(16, WORDS, 13),
    "bmp 565": bmp(16, WORDS, 13, masks=(0xF800, 0x7E0, 0x1F)),
    "bmp with alpha": bmp(32, PIXELS, 13, masks=(0xFF0000, 0xFF00, 0xFF, 0xFF000000)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_decodes_as_convert_does(name):
    assert distance_from_convert(VARIANTS[name]).max() <= 1


@pytest.mark.parametrize(
    ("content", "code", "detail"),
    [
        (saved(picture("RGB"), "WEBP"), UNSUPPORTED, "WebP"),
        (saved(picture("RGB"), "TIFF"), UNSUPPORTED, "TIFF"),
        (b"\0\0\0\x18ftypheic" + bytes(20), UNSUPPORTED, "HEIC"),
        (b"/9j/4AAQSkZJRgABAQ", UNSUPPORTED, "base64"),
        (b"", UNSUPPORTED, "empty"),
        (b"G", UNSUPPORTED, "no known format"),
        (bmp(8, PIXELS[..., 0], 13, palette=bytes(1024), compression=1), UNSUPPORTED, "compressed"),
        (VARIANTS["bmp RGB"][:-50], "damaged_image", "BMP"),
        (VARIANTS["gif"][:20], "damaged_image", "GIF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_says_what_the_file_is(content, code, detail):
    with raises_in_graph(code, detail):
        decode_in_graph(content)


def with_false_size(format, width, height):
    """A tiny file whose header states another size."""
    content = bytearray(saved(picture("RGB"), format))
    if format == "JPEG":
        struct.pack_into(">2H", content, content.index(b"\xff\xc0") + 5, height, width)
    elif format == "PNG":
        struct.pack_into(">2I", content, 16, width, height)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    elif format == "GIF":
        struct.pack_into("<2H", content, 6, width, height)
    else:
        struct.pack_into("<2i", content, 18, width, height)
    return bytes(content)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP"])
def test_too_many_pixels_are_refused_from_the_header(format):
    with raises_in_graph(TOO_LARGE, "60000 x 50000"):
        decode_in_graph(with_false_size(format, 60_000, 50_000))


def test_a_size_that_overflows_is_refused():
    with raises_in_graph(TOO_LARGE):
        decode_in_graph(with_false_size("PNG", 2**32 - 1, 2**32 - 1))


@pytest.mark.slow
def test_too_many_bytes_are_refused():
    with raises_in_graph(TOO_LARGE):
        decode_in_graph(VARIANTS["jpeg RGB"] + bytes(limits.MAX_FILE_BYTES))


@pytest.mark.slow
def test_a_108_megapixel_photo_passes():
    content = saved(Image.new("L", (12_000, 9_000), 77), "JPEG", exif=exif_with(6))
    decoded = decode_in_graph(content)
    assert decoded.shape == (12_000, 9_000, 3)
    assert list(decoded[-1, -1]) == [77] * 3


def test_it_runs_in_a_session_and_from_a_saved_model(tmp_path):
    contents = list(VARIANTS.values())
    expected = [decode_in_graph(content).numpy().sum() for content in contents]

    def totals(files):
        return tf.map_fn(lambda f: tf.reduce_sum(tf.cast(decode(f), tf.int32)), files, tf.int32)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        assert list(session.run(totals(tf.constant(contents)))) == expected
    module = tf.Module()
    module.totals = tf.function(totals, [tf.TensorSpec([None], tf.string)], autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert list(loaded.totals(contents)) == expected
    with raises_in_graph(TOO_LARGE):
        loaded.totals([with_false_size("JPEG", 60_000, 50_000)])
