"""Turns any image file into what records hold: a plain, upright JPEG or 8-bit PNG.

Colour profiles and gamma are ignored, as TensorFlow's decoders ignore them, so that a served
model sees the pixels that it was trained on.
"""

from __future__ import annotations

import contextlib
import io
import re
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from PIL import ExifTags, Image, UnidentifiedImageError

from hparams.errors import UserError, abbreviate, printable
from input_pipeline import pixel_range
from input_pipeline.limits import MAX_FILE_BYTES, MAX_PIXELS
from input_pipeline.pixel_range import Levels, PixelRange
from tpu_utils import storage
from tputrain.data import decoders, deep_images, files, turning

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below what phones take.
Image.init()
# Not all that Pillow knows: it would run Ghostscript on an EPS file.
_KNOWN = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "ICO", "JPEG2000", "AVIF", "HEIF")
_FORMATS = [name for name in _KNOWN if name in Image.OPEN]
_IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|gif|bmp|webp|tiff?|p[bgpn]m|ico|jp2|avif|hei[cf])$", re.IGNORECASE
)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Lossy, Huffman-coded frames; tables; scans; metadata. The marker is followed by the length.
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xc2\xc4\xda\xdb\xdd\xe0-\xef\xfe])(..)", re.DOTALL)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PNG_DEPTH = 24  # Where the header holds the bits to a sample.
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_SHRUNK_QUALITY = 95
_LARGE_PIXELS = 16_000_000
large_image_lock = threading.Lock()  # Workers that each held one could exhaust the memory.


class Unreadable(Exception):
    """A file that cannot be used. The message is the reason."""


class TooLarge(Unreadable):
    def __init__(self, max_pixels: int) -> None:
        super().__init__(f"the image is over the limit of {max_pixels:,} pixels")


class StoredImage(NamedTuple):
    content: bytes
    height: int
    width: int
    format: str  # JPEG or PNG.
    levels: Levels | None = None  # Of a file of over 8 bits.


class Checked(NamedTuple):
    """What `prepare` would return, without the work of making it."""

    height: int
    width: int
    format: str
    unchanged: bool
    levels: Levels | None = None
    is_turned_jpeg: bool = False  # And not shrunk.

    @property
    def keeps_size(self) -> bool:
        return self.unchanged or self.is_turned_jpeg


def prepare(
    content: bytes, max_side: int | None = None, scale: PixelRange | None = None
) -> StoredImage:
    """The file itself where it is plain, a JPEG of one that needs turning, else a lossless PNG. An
    image whose longer side is over `max_side` is shrunk to that, and becomes a JPEG. `scale` is for
    files of over 8 bits."""
    with _decoded(content, max_side, pixels_wanted=True) as (image, checked):
        height, width, file_format, unchanged, levels, _ = checked
        if checked.is_turned_jpeg:
            content = turning.upright_jpeg(image, _turn(image), len(content))
        elif not unchanged:
            plain, levels = _upright(image, content, scale)
            plain = plain.resize((width, height), Image.Resampling.BICUBIC)
            plain.info, stream = {}, io.BytesIO()
            plain.save(stream, file_format, quality=_SHRUNK_QUALITY, compress_level=3)
            content = stream.getvalue()
        return StoredImage(content, height, width, file_format, levels)


def upright(content: bytes, scale: PixelRange | None = None) -> Image.Image:
    """The pixels of what `prepare` would return, within a grey level, in RGB or grey."""
    if may_drift(opened(content)):
        content = prepare(content).content
    with _decoded(content, None, pixels_wanted=True) as (image, checked):
        return image if checked.unchanged else _upright(image, content, scale)[0]


def check(content: bytes, max_side: int | None = None, scale: PixelRange | None = None) -> Checked:
    """Raises `Unreadable` where `prepare` would, at a fraction of its cost."""
    with _decoded(content, max_side, pixels_wanted=False) as (image, checked):
        if not checked.unchanged:
            if deep := deep_images.read(image, content):
                return checked._replace(levels=_levels(deep, scale))
            _opaque(image)
        return checked


def opened(content: bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Reads the header alone."""
    check_size(len(content))
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise TooLarge(max_pixels) from None
    except Exception as error:
        raise Unreadable(_reason(error, content)) from error
    if image.width * image.height > max_pixels:
        raise TooLarge(max_pixels)
    return image


def may_drift(header: Image.Image) -> bool:
    """Whether what `prepare` returns may be over a grey level from the file's own pixels."""
    return turning.may_drift(header, _turn(header))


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
            if not decoders.missing_for(stream.read(decoders.HEADER_BYTES)):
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
    except Unreadable:
        return False
    return True


@contextlib.contextmanager
def _decoded(
    content: bytes, max_side: int | None, pixels_wanted: bool
) -> Iterator[tuple[Image.Image, Checked]]:
    """Decodes the first frame. Whatever goes wrong, here or in the block, is `Unreadable`."""
    image = opened(content)
    try:
        width, height = image.size
        scale = min(1, max_side / max(width, height)) if max_side else 1
        with large_image_lock if width * height > _LARGE_PIXELS else contextlib.nullcontext():
            width, height = (max(1, round(side * scale)) for side in (width, height))
            # A JPEG decodes faster at a reduced size, and its faults show just the same.
            image.draft(None, (2 * width, 2 * height) if pixels_wanted else (1, 1))
            image.load()
            if image.format == "PNG":
                _scale_clear_colour(image, depth=content[_PNG_DEPTH])
            turn = _turn(image)
            if turn in turning.SWAPS_SIDES:
                width, height = height, width
            plain_format = _plain_format(image, content) if scale == 1 and turn is None else None
            is_turned = scale == 1 and turn is not None and turning.has_tables(image)
            file_format = plain_format or ("PNG" if scale == 1 and not is_turned else "JPEG")
            yield image, Checked(height, width, file_format, bool(plain_format), None, is_turned)
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of every kind.
        raise Unreadable(_reason(error, content)) from error


def _upright(
    image: Image.Image, content: bytes, scale: PixelRange | None
) -> tuple[Image.Image, Levels | None]:
    """Opaque, of 8 bits, and turned as its EXIF asks."""
    plain, levels = image, None
    if deep := deep_images.read(image, content):
        levels = _levels(deep, scale)
        # Pillow's 8 bits of a colour image are right for the full range.
        if scale or image.mode not in ("RGB", "RGBA"):
            plain = deep.scaled(scale or lone_range(levels))
    plain, turn = _opaque(plain), _turn(image)
    return plain if turn is None else plain.transpose(turn), levels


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
        return _TO_UPRIGHT.get(exif.get(ExifTags.Base.Orientation, 1))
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


def _levels(deep: deep_images.DeepImage, scale: PixelRange | None) -> Levels:
    try:
        levels = pixel_range.measure(deep.values)
    except ValueError as error:
        raise Unreadable(f"it has {error}") from None
    if not scale and not pixel_range.standard_range(levels):
        raise Unreadable(f"it has {levels}; state black and white with convert's --pixel_range")
    return levels


def _opaque(image: Image.Image) -> Image.Image:
    """RGB or grey, on white."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white.convert(mode)
