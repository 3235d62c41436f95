"""Turns any image file into what records hold: a plain, upright JPEG or 8-bit PNG.

Colour profiles and gamma are ignored, as TensorFlow's decoders ignore them, so that a served
model sees the pixels that it was trained on.
"""

from __future__ import annotations

import contextlib
import io
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hparams.errors import UserError, abbreviate, printable
from input_pipeline import pixel_range
from input_pipeline.limits import MAX_FILE_BYTES, MAX_PIXELS
from input_pipeline.pixel_range import Levels, PixelRange
from tpu_utils import storage
from tputrain.data import decoders, deep_images, files, raster, tiff, turning
from tputrain.data.image_errors import NeedsBands as NeedsBands
from tputrain.data.image_errors import NeedsCodec as NeedsCodec
from tputrain.data.image_errors import TooLarge as TooLarge
from tputrain.data.image_errors import UnknownRange as UnknownRange
from tputrain.data.image_errors import Unreadable as Unreadable
from tputrain.data.raster import Bands, Raster

Thumbnailer = Callable[[Image.Image], bytes]

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below what phones take.
Image.init()
# Not all that Pillow knows: it would run Ghostscript on an EPS file.
_KNOWN = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "ICO", "JPEG2000", "AVIF", "HEIF")
_FORMATS = [name for name in _KNOWN if name in Image.OPEN]
_IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|gif|bmp|webp|tiff?|p[bgpn]m|ico|jp2|avif|hei[cf])$", re.IGNORECASE
)
# Lossy, Huffman-coded frames; tables; scans; metadata. The marker is followed by the length.
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xc2\xc4\xda\xdb\xdd\xe0-\xef\xfe])(..)", re.DOTALL)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PNG_DEPTH = 24  # Where the header holds the bits to a sample.
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_GREY_MODES = ("1", "L", "LA")
_SHRUNK_QUALITY = 95
_LARGE_PIXELS = 16_000_000
large_image_lock = threading.Lock()  # Workers that each held one could exhaust the memory.


class Options(NamedTuple):
    max_side: int | None = None  # An image with a longer side is shrunk to it.
    scale: PixelRange | None = None  # Black and white, in files of over 8 bits.
    bands: Bands | None = None  # With these, alpha is a band like any other.


_DEFAULTS = Options()


class Header(NamedTuple):
    format: str | None  # Pillow's name for it.
    size: tuple[int, int]  # Width and height, before any rotation.
    may_drift: bool  # Whether `prepare` may move its pixels by over a grey level.
    may_have_alpha: bool


class StoredImage(NamedTuple):
    content: bytes
    height: int
    width: int
    format: str  # JPEG or PNG.
    levels: Levels | None = None  # Of a file of over 8 bits.


class Checked(NamedTuple):
    """What `prepare` would return, without the work of making it, and what the image holds."""

    height: int
    width: int
    format: str
    unchanged: bool
    levels: Levels | None = None
    is_turned_jpeg: bool = False  # And not shrunk.
    pixel_digest: int = 0  # Of the upright pixels, 64 bits without a sign. No option changes it.
    thumbnail: bytes | None = None
    blanked_by: str | None = None  # "alpha" or "bands", if that loses the file's picture.
    num_bands: int = 3  # In the file, alpha included.

    @property
    def keeps_size(self) -> bool:
        return self.unchanged or self.is_turned_jpeg


def parse_bands(text: str) -> Bands:
    """Parses the value of --bands."""
    parts = [part.strip() for part in re.split("[,|]", text)]
    if len(parts) not in (1, 3) or not all(re.fullmatch(r"[1-9][0-9]{0,8}", x) for x in parts):
        raise UserError(
            f"--bands={text} must be one band for grey, or three for red, green and blue. They "
            "count from 1. For example: 2 or 4,3,2.",
            code="bad_flag_value",
        )
    return tuple(map(int, parts))


def prepare(content: bytes, options: Options = _DEFAULTS) -> StoredImage:
    """The file itself where it is plain, a JPEG of one that needs turning, else a lossless PNG. An
    image that is shrunk becomes a JPEG."""
    with _decoded(content, options, may_reduce=True) as (image, checked):
        height, width, file_format = checked[:3]
        if checked.is_turned_jpeg:
            assert isinstance(image, Image.Image)
            content = turning.upright_jpeg(image, _turn(image), len(content))
        elif not checked.unchanged:
            content = encode(_picture(image, options, checked.levels), height, width, file_format)
        return StoredImage(content, height, width, file_format, checked.levels)


def upright(content: bytes, options: Options = _DEFAULTS) -> Image.Image:
    """The pixels of what `prepare` would return, within a grey level, in RGB or grey."""
    if options.max_side or read_header(content).may_drift:
        content, options = prepare(content, options).content, _DEFAULTS
    with _decoded(content, options) as (image, checked):
        return _picture(image, options, checked.levels)


def check(
    content: bytes, options: Options = _DEFAULTS, *, thumbnail: Thumbnailer | None = None
) -> Checked:
    """Raises `Unreadable` where `prepare` would, and encodes nothing.

    `thumbnail` gets the picture at its full size. Over 8 bits, that is unscaled grey in mode F.
    """
    with _decoded(content, options) as (image, checked):
        blanked_by = None
        if isinstance(image, Raster):
            scale = None
            if checked.levels:
                scale = options.scale or pixel_range.standard_range(checked.levels)
            digest = image.digest()
            blanked_by = image.blanked_by(options.bands, scale)
            picture = image.preview(options.bands, scale) if thumbnail else None
        else:
            picture = _picture(image, options, None)
            pixels = np.frombuffer(picture.tobytes(), np.uint8)
            digest = raster.digest(pixels.reshape(picture.height, picture.width, -1))
    # Outside the block, so that a fault in the caller's function is not blamed on the file.
    small = thumbnail(picture) if thumbnail and picture else None
    return checked._replace(pixel_digest=digest, thumbnail=small, blanked_by=blanked_by)


def read_header(content: bytes, max_pixels: int = MAX_PIXELS) -> Header:
    """Decodes nothing. Raises `Unreadable`, also for an image that is over the limit."""
    image = _open(content, max_pixels)
    if isinstance(image, tiff.ScientificTiff):
        return Header("TIFF", image.size, may_drift=False, may_have_alpha=True)
    may_drift = turning.may_drift(image, _turn(image))
    return Header(image.format, image.size, may_drift, image.has_transparency_data)


def stored_shape(shape: tuple[int, ...], max_side: int | None) -> tuple[int, int, str]:
    """Returns the height, width and format in which pixels of this height and width are encoded."""
    height, width = shape
    if not max_side or max(shape) <= max_side:
        return height, width, "PNG"
    factor = max_side / max(shape)
    return max(1, round(height * factor)), max(1, round(width * factor)), "JPEG"


def encode(picture: Image.Image, height: int, width: int, file_format: str) -> bytes:
    resized = picture.resize((width, height), Image.Resampling.BICUBIC)
    resized.info = {}
    stream = io.BytesIO()
    resized.save(stream, file_format, quality=_SHRUNK_QUALITY, compress_level=3)
    return stream.getvalue()


def lone_range(levels: Levels) -> PixelRange:
    """For a file that comes without a data set's range. A graph reads 16-bit PNGs so too."""
    usual = pixel_range.standard_range(levels)
    assert usual
    return max(usual, (0, 65535)) if levels.is_integer else usual


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise Unreadable(f"{num_bytes:,} bytes is over the limit of {MAX_FILE_BYTES:,}")


def has_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.search(name))


def is_image(file: files.File) -> bool:
    """Whether a file is an image or claims to be one, and so must be used or accounted for."""
    if has_image_name(file.name):
        return True
    try:
        check_size(file.size)
        with file.open() as stream:
            start = stream.read(decoders.HEADER_BYTES)
            if not decoders.missing_for(start) and not start.startswith(tiff.SIGNATURES):
                Image.open(stream, formats=_FORMATS)
    except (Unreadable, OSError, ValueError, Image.DecompressionBombError) as error:
        return isinstance(error, Image.DecompressionBombError)
    return True


def find_images(path: str) -> list[str]:
    """The paths of the images below a folder, in name order; of a file, just that."""
    if not storage.is_folder(path):
        return [path]
    return [storage.join(path, file.name) for file in files.walk(path) if is_image(file)]


def check_decoders(candidates: Iterable[files.File]) -> None:
    """Refuses images that only this installation cannot read. Skipping them would lose sound
    photos, and the same folder would be another data set on another machine."""
    if not decoders.MISSING:
        return
    waiting: dict[decoders.Decoder, list[str]] = {}
    for file in candidates:
        decoder = decoders.missing_for(_header(file))
        # Pillow reads an uncompressed TIFF file without the library.
        if decoder and (decoder in waiting or not _is_readable(file)):
            waiting.setdefault(decoder, []).append(printable(file.name))
    if waiting:
        lines = [
            f"{len(names):,} {decoder.format} file(s) cannot be read without a decoder: "
            f"{abbreviate(names, 3)}. Install it, and run the command again:\n{decoder.install}"
            for decoder, names in waiting.items()
        ]
        raise UserError("\n".join(lines), code="missing_decoder")


def _header(file: files.File) -> bytes:
    if not file.size:  # It may be a pipe, which can be read only once.
        return b""
    try:
        with file.open() as stream:
            return stream.read(decoders.HEADER_BYTES)
    except OSError:  # Reading the image reports it.
        return b""


def _is_readable(file: files.File) -> bool:
    try:
        check_size(file.size)
        check(file.read())
    except Unreadable as error:
        return isinstance(error, NeedsBands)
    return True


def _open(content: bytes, max_pixels: int) -> Image.Image | tiff.ScientificTiff:
    """Reads the header alone."""
    check_size(len(content))
    try:
        if scientific := tiff.open_scientific(content, max_pixels):
            return scientific
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise TooLarge(max_pixels) from None
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(_reason(error, content)) from error
    if image.width * image.height > max_pixels:
        raise TooLarge(max_pixels)
    return image


@contextlib.contextmanager
def _decoded(
    content: bytes, options: Options, may_reduce: bool = False
) -> Iterator[tuple[Image.Image | Raster, Checked]]:
    """Decodes the first frame. Whatever goes wrong, here or in the block, is `Unreadable`.

    An opaque 8-bit image whose bands stay as they are, as most are, is left in Pillow, which is
    quicker. Any other becomes a `Raster`.
    """
    file = _open(content, MAX_PIXELS)
    num_pixels = file.num_pixels if isinstance(file, tiff.ScientificTiff) else math.prod(file.size)
    try:
        with large_image_lock if num_pixels > _LARGE_PIXELS else contextlib.nullcontext():
            if isinstance(file, tiff.ScientificTiff):
                image = file.read()
                yield image, _describe(image, image.values.shape[:2], options)
            else:
                yield _decode_with_pillow(file, content, options, may_reduce)
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Decoders raise errors of every kind.
        raise Unreadable(_reason(error, content)) from error


def _decode_with_pillow(
    image: Image.Image, content: bytes, options: Options, may_reduce: bool
) -> tuple[Image.Image | Raster, Checked]:
    shape = (image.height, image.width)
    height, width, file_format = stored_shape(shape, options.max_side)
    is_shrunk = file_format == "JPEG"
    if is_shrunk and may_reduce:
        image.draft(None, (2 * width, 2 * height))  # A JPEG decodes faster at a reduced size.
    image.load()
    if image.format == "PNG":
        _scale_clear_colour(image, depth=content[_PNG_DEPTH])
    turn = _turn(image)
    if turn in turning.SWAPS_SIDES:
        shape = shape[::-1]
        height, width = width, height

    values = _values_unless_simple(image, content, options.bands)
    if values is not None:
        upright_raster = raster.with_alpha(turning.turn_array(values, turn))
        return upright_raster, _describe(upright_raster, shape, options)

    plain_format = None if is_shrunk or turn is not None else _plain_format(image, content)
    is_turned_jpeg = not is_shrunk and turn is not None and turning.has_tables(image)
    return image, Checked(
        height,
        width,
        "JPEG" if is_turned_jpeg else plain_format or file_format,
        unchanged=bool(plain_format),
        is_turned_jpeg=is_turned_jpeg,
        num_bands=1 if image.mode in _GREY_MODES else 3,
    )


def _values_unless_simple(
    image: Image.Image, content: bytes, bands: Bands | None
) -> np.ndarray | None:
    """Returns [height, width, bands] of an image with over 8 bits, alpha, or bands to pick."""
    if image.format != "PNG" or content[_PNG_DEPTH] == 16:
        deep = deep_images.read(image, content)
        if deep is not None:
            return deep
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        return np.asarray(image.convert(mode + "A"))
    if not bands or bands == (1, 2, 3) or (mode == "L" and max(bands) <= 3):
        return None
    return np.atleast_3d(np.asarray(image.convert(mode)))


def _describe(image: Raster, shape: tuple[int, ...], options: Options) -> Checked:
    """`shape` is the file's upright height and width, which a reduced JPEG no longer has."""
    image.check_bands(options.bands)
    levels = image.levels(options.bands) if image.is_deep else None
    if levels and not options.scale and not pixel_range.standard_range(levels):
        raise UnknownRange(levels)
    height, width, file_format = stored_shape(shape, options.max_side)
    return Checked(height, width, file_format, False, levels, num_bands=image.num_bands)


def _picture(image: Image.Image | Raster, options: Options, levels: Levels | None) -> Image.Image:
    """Opaque, of 8 bits, and upright."""
    if isinstance(image, Raster):
        scale = (options.scale or lone_range(levels)) if levels else None
        return image.picture(options.bands, scale)
    turn = _turn(image)
    if image.mode not in ("RGB", "L"):
        image = image.convert("L" if image.mode in _GREY_MODES else "RGB")
    return image if turn is None else image.transpose(turn)


def _reason(error: Exception, content: bytes) -> str:
    if not content:
        return "the file is empty"
    if isinstance(error, Image.DecompressionBombError):
        return str(TooLarge(MAX_PIXELS))
    if decoder := decoders.missing_for(content):
        return decoder.advice
    if isinstance(error, UnidentifiedImageError):
        return "not an image in a known format, or its header is damaged"
    return f"truncated or damaged ({error})"


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What EXIF asks for. `getexif` would also heed XMP, which browsers and exports do not."""
    if not image.info.get("exif"):
        return None
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        return turning.TO_UPRIGHT.get(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Damaged metadata is no reason to lose the picture.
        return None


def _plain_format(image: Image.Image, content: bytes) -> str | None:
    """The file's format, if TensorFlow, which forgives less, decodes it to these very pixels."""
    if image.mode not in ("RGB", "L") or "transparency" in image.info:
        return None
    if image.format in ("JPEG", "MPO") and is_ordinary_jpeg(content):
        return "JPEG"
    if image.format == "PNG" and content[_PNG_DEPTH] == 8 and content.endswith(_PNG_END):
        with contextlib.suppress(OSError, SyntaxError):
            Image.open(io.BytesIO(content)).verify()  # The checksums, which decoding skips.
            return "PNG"
    return None


def is_ordinary_jpeg(content: bytes) -> bool:
    """Whether well-known segments and scans lead, with nothing stray, to the end marker."""
    at = 2
    while segment := _JPEG_SEGMENT.match(content, at):
        at = segment.start(2) + int.from_bytes(segment[2], "big")
        if segment[1] == b"\xda":  # Its scan runs up to the next marker.
            end = _JPEG_MARKER.search(content, at)
            at = end.start() if end else len(content)
    return content.startswith(b"\xff\xd9", at)


def _scale_clear_colour(image: Image.Image, depth: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the colour that is marked transparent."""
    clear = image.info.get("transparency")
    if clear and image.mode == "L":
        image.info["transparency"] = clear * 255 // (2**depth - 1)
    elif clear and image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in clear)
