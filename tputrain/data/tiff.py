"""Reads scientific TIFF files, which Pillow misreads or cannot open, through tifffile."""

from __future__ import annotations

import importlib.util
import io
import logging
import math
from typing import Any

import numpy as np
from PIL import Image

from tputrain.data import deep_images, raster, turning
from tputrain.data.image_errors import NeedsCodec, TooLarge, Unreadable
from tputrain.data.raster import Raster

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # The last two are BigTIFF's.

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # Values of the tag PhotometricInterpretation.
_UNSPECIFIED, _PREMULTIPLIED_ALPHA, _ALPHA = 0, 1, 2  # Values of the tag ExtraSamples.
_PLANAR = 2  # The value of PlanarConfiguration for one band after another.
_ORIENTATION_TAG = 274

# It logs every odd tag, without the file's name. What matters is raised.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def open_scientific(content: bytes, max_pixels: int) -> ScientificTiff | None:
    """Reads the headers alone. Returns None for any file that is left to Pillow."""
    if not content.startswith(SIGNATURES):
        return None
    import tifffile  # It is slow to import, and most data sets have no TIFF file.

    try:
        file = tifffile.TiffFile(io.BytesIO(content))
        first = file.pages.first
    except Exception:  # Pillow may forgive the damage, and otherwise reports it.
        return None
    if first.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        if _is_planar(first) and first.bitspersample != 8:
            raise Unreadable("planes of over 8 bits are read only as grey or RGB; save it as RGB")
        return None
    if not isinstance(first.bitspersample, int) or first.bitspersample < 8:
        return None
    tiff = ScientificTiff(file, content)
    if tiff.is_ordinary:
        return None
    if tiff.num_pixels > max_pixels:
        raise TooLarge(max_pixels)
    return tiff


class ScientificTiff:
    """A file's first image, together with the pages that hold its other channels."""

    def __init__(self, file: Any, content: bytes) -> None:
        self._file = file
        self._content = content
        self._first = first = file.pages.first
        self._pages = _channel_pages(file)
        self._num_pages = len(self._pages)
        if file.is_imagej and first.samplesperpixel == 1 and len(file.pages) == 1:
            # ImageJ may write the header of a stack's first page only.
            self._num_pages = int(file.imagej_metadata.get("images", 1))
        self._num_bands = self._num_pages * first.samplesperpixel * first.imagedepth
        self._is_stack = self._num_bands > first.samplesperpixel
        self.size: tuple[int, int] = (first.imagewidth, first.imagelength)  # Before any rotation.

    @property
    def is_ordinary(self) -> bool:
        """Whether it is plain 8-bit grey or RGB, which Pillow reads in any compression."""
        first = self._first
        has_plain_bands = self._num_bands == (3 if first.photometric == _RGB else 1)
        is_plainly_stored = not _is_planar(first) and not self._file.is_bigtiff
        return has_plain_bands and is_plainly_stored and first.dtype == np.uint8

    @property
    def num_pixels(self) -> int:
        """What counts against the limit. With more than colour and alpha, every band counts."""
        area = max(math.prod(self.size), self._first.tilewidth * self._first.tilelength)
        return area * self._num_bands if self._is_stack or self._num_bands > 4 else area

    def read(self) -> Raster:
        first = self._first
        if first.dtype is None or first.dtype.kind not in "iuf":
            raise Unreadable(f"its {first.bitspersample}-bit samples are not real numbers")
        # tifffile would make up the missing ones, in black.
        if any(len(page.dataoffsets) < math.prod(page.chunked) for page in self._pages):
            raise Unreadable("truncated or damaged (it has too few strips or tiles for its size)")
        try:
            values = self._decode() if _has_codecs(first) else self._decode_with_pillow()
        except ImportError:  # tifffile finds out only now that it lacks some codecs.
            values = self._decode_with_pillow()
        return self._interpret(values)._replace(white_is_zero=first.photometric == _WHITE_IS_ZERO)

    def _interpret(self, values: np.ndarray) -> Raster:
        if self._is_stack:
            return Raster(values, needs_bands=True, band_noun="page")
        if self._num_bands in (1, 3):
            return Raster(values)
        num_colours = 3 if self._first.photometric == _RGB else 1
        if self._num_bands != num_colours + 1:
            return Raster(values, needs_bands=True)
        extra = self._first.extrasamples[:1]
        if extra == (_UNSPECIFIED,):
            is_padding = values[..., -1].min() == values[..., -1].max()
            if is_padding and values.flat[num_colours] == 255:
                return Raster(values, opaque=255)  # The same image as without it.
            return Raster(values, needs_bands=not is_padding)
        image = raster.with_possible_alpha(values)
        return image._replace(is_premultiplied=extra == (_PREMULTIPLIED_ALPHA,))

    def _decode(self) -> np.ndarray:
        width, height = self.size
        if self._num_pages > len(self._pages):
            planes = self._file.asarray(maxworkers=1).reshape(self._num_pages, height, width)
            values = np.moveaxis(planes, 0, 2)
        else:
            # Each page has the axes (planes, depth, height, width, interleaved samples).
            pages = np.stack([page.asarray(squeeze=False, maxworkers=1) for page in self._pages])
            values = pages.transpose(3, 4, 0, 1, 2, 5).reshape(height, width, self._num_bands)
        orientation = self._first.tags.valueof(_ORIENTATION_TAG)
        return turning.turn_array(values, turning.TO_UPRIGHT.get(orientation))

    def _decode_with_pillow(self) -> np.ndarray:
        """Returns what `_decode` would, for the compressions that tifffile cannot read alone."""
        first = self._first
        if self._pillow_reads_exactly():
            try:
                pages = [self._pillow_page(page) for page in self._pages]
            except (Image.UnidentifiedImageError, SyntaxError):  # It does not know the layout.
                pages = []
            if sum(page.shape[2] for page in pages) == self._num_bands:
                return np.concatenate(pages, axis=2)
        compression = getattr(first.compression, "name", first.compression)
        raise NeedsCodec(
            f"a TIFF file with {self._num_bands} band(s) of {first.dtype.name} and the compression "
            f"{compression} needs a decoder: pip install imagecodecs"
        )

    def _pillow_reads_exactly(self) -> bool:
        first = self._first
        if _is_planar(first):
            has_plain_bands = first.extrasamples in ((), (_ALPHA,))
            return first.dtype == np.uint8 and first.photometric == _RGB and has_plain_bands
        if first.dtype in (np.uint8, np.uint16):
            return True
        # It swaps the bytes of other big-endian types twice.
        return first.samplesperpixel == 1 and self._file.byteorder == "<"

    def _pillow_page(self, page: Any) -> np.ndarray:
        """Returns the samples as they are stored, but upright."""
        image = Image.open(io.BytesIO(self._content), formats=["TIFF"])
        image.seek(page.index)
        # Pillow would invert white-is-zero, divide by alpha, and drop an unspecified band.
        layout = deep_images.raw_mode(image).replace("RGBa", "RGBA")
        if layout == "L;I":
            layout = "L"
        elif layout == "RGBX":
            layout = image._mode = "RGBA"
        deep_images.set_raw_mode(image, layout)
        image.load()
        values = deep_images.read(image, self._content)
        if values is None:
            values = np.atleast_3d(np.asarray(image))
        return values.astype(page.dtype, copy=False)


def _channel_pages(file: Any) -> list[Any]:
    """Returns the pages that are one image's channels, or else only the first page."""
    first = file.pages.first
    if first.samplesperpixel > 1 or first.is_reduced:
        return [first]
    pages = [first]
    for index in range(1, len(file.pages)):
        page = file.pages[index].aspage()
        # Not every writer marks its thumbnails and pyramid levels as reduced.
        is_small = page.imagewidth * page.imagelength <= first.imagewidth * first.imagelength / 3
        if page.is_reduced or page.is_mask or is_small:
            continue
        if (page.shape, page.dtype) != (first.shape, first.dtype):
            return [first]  # A document.
        pages.append(page)
    return pages


def _is_planar(page: Any) -> bool:
    return page.planarconfig == _PLANAR and page.samplesperpixel > 1


def _has_codecs(page: Any) -> bool:
    import tifffile

    if page.bitspersample != 8 * page.dtype.itemsize:
        return importlib.util.find_spec("imagecodecs") is not None  # It unpacks 12-bit samples.
    return (
        page.compression in tifffile.TIFF.DECOMPRESSORS
        and page.predictor in tifffile.TIFF.UNPREDICTORS
    )
