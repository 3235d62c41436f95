"""An image's bands as the file holds them, and how they become an 8-bit grey or RGB picture."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from input_pipeline import pixel_range
from input_pipeline.pixel_range import Levels, PixelRange
from tputrain.data.image_errors import NeedsBands, Unreadable

Bands = tuple[int, ...]  # One or three, counted from 1.

# A picture whose values span no more than this many of the 255 grey levels is blank.
_BLANK_CONTRAST = 16
# Alpha is to blame for a blank picture if it leaves less than this share of the contrast.
_ALPHA_CONTRAST_SHARE = 1 / 4
# The same for a choice of bands. It is stricter, since sound bands differ much in contrast.
_BANDS_CONTRAST_SHARE = 1 / 16
# Real transparency is fully opaque in at least this share of the pixels that show at all.
_MIN_OPAQUE_SHARE = 0.05


class Raster(NamedTuple):
    values: np.ndarray  # Upright, [height, width, bands].
    opaque: float | None = None  # If the last band is alpha, its value where nothing shows through.
    needs_bands: bool = False  # Whether only the user can say which bands are the picture.
    band_noun: str = "band"  # What messages call a band.
    is_premultiplied: bool = False
    white_is_zero: bool = False

    @property
    def num_bands(self) -> int:
        return self.values.shape[2]

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def check_bands(self, bands: Bands | None) -> None:
        """Raises `NeedsBands` unless this choice, or the lack of one, gives a picture."""
        if not bands and self.needs_bands:
            raise self._needs_bands("choose one or three with convert's --bands")
        available = 3 if self.num_bands == 1 else self.num_bands  # Grey counts as RGB.
        if bands and max(bands) > available:
            raise self._needs_bands(f"--bands={format_bands(bands)} needs {max(bands)}")

    def colour(self, bands: Bands | None) -> np.ndarray:
        """Returns the one or three bands that make the picture."""
        self.check_bands(bands)
        if bands and self.num_bands > 1:
            return self.values[..., [band - 1 for band in bands]]
        return self.values[..., : 1 if self.num_bands < 3 else 3]

    def levels(self, bands: Bands | None) -> Levels:
        try:
            return pixel_range.measure(self.colour(bands))
        except ValueError as error:
            raise Unreadable(f"it has {error}") from None

    def picture(self, bands: Bands | None, scale: PixelRange | None) -> Image.Image:
        """Returns 8-bit grey or RGB, on white. Only 8-bit values may come without a `scale`."""
        colour = self._eight_bit(bands, scale)
        if bands or self.opaque is None:
            return _to_pillow(colour)
        opacity = self._opacity()
        if self.is_premultiplied:
            return _to_pillow(np.minimum(colour, opacity) + (255 - opacity))
        layer = _to_pillow(colour)
        white = Image.new(layer.mode, layer.size, "white")
        white.paste(layer, mask=_to_pillow(opacity))
        return white

    def preview(self, bands: Bands | None, scale: PixelRange | None) -> Image.Image:
        """Returns `picture`. Over 8 bits, where the range may not be final, it is unscaled grey."""
        if not self.is_deep:
            return self.picture(bands, scale)
        grey = self.colour(bands).mean(axis=2, dtype=np.float32)
        if self.white_is_zero:
            grey = _full_scale(self.values.dtype) - grey
        if not bands and self.opaque is not None:
            opacity = self._opacity()[..., 0] / np.float32(255)
            grey = grey * opacity + grey.max() * (1 - opacity)
        return Image.fromarray(grey.astype(np.float32, copy=False))

    def blanked_by(self, bands: Bands | None, scale: PixelRange | None) -> str | None:
        """Returns "alpha" or "bands" if that is why `picture` lacks what the file holds."""
        if bands:
            return "bands" if self._bands_miss_the_picture(bands, scale) else None
        if self.opaque is not None and self._alpha_hides_the_picture(scale):
            return "alpha"
        return None

    def digest(self) -> int:
        """Returns the image's identity, which is the same in any lossless format."""
        values, alpha = self.values, None
        if self.opaque is not None:
            values, alpha = values[..., :-1], values[..., -1:]
        if self.white_is_zero:
            values = _full_scale(values.dtype) - values
        if alpha is None or alpha.min() == self.opaque:
            return digest(values)
        # Encoders change the colour of invisible pixels. But if none shows, it is all there is.
        if alpha.any():
            values = values * (alpha != 0)
        return digest(np.concatenate([_grey_if_possible(values), alpha], axis=2))

    def _needs_bands(self, advice: str) -> NeedsBands:
        noun = self.band_noun if self.num_bands == 1 else f"{self.band_noun}s"
        contents = f"it has {self.num_bands} {noun} of {self.values.dtype.name}"
        return NeedsBands(contents, advice, self.num_bands)

    def _eight_bit(self, bands: Bands | None, scale: PixelRange | None) -> np.ndarray:
        colour = self.colour(bands)
        if scale:
            colour = pixel_range.to_eight_bit(colour, scale)
        # After scaling, since 12-bit values that were inverted in 16 bits would all be white.
        return 255 - colour if self.white_is_zero else colour

    def _opacity(self) -> np.ndarray:
        """Returns the alpha band as uint8 [height, width, 1]."""
        assert self.opaque
        alpha = self.values[..., -1:]
        if not self.is_deep:
            return alpha
        if self.opaque == 65535:
            return (alpha // 256).astype(np.uint8)  # As an export's graph does.
        return pixel_range.to_eight_bit(alpha, (0, self.opaque))

    def _alpha_hides_the_picture(self, scale: PixelRange | None) -> bool:
        opacity = self._opacity()
        if opacity.min() == 255:
            return False
        colour = self._eight_bit(None, scale)
        shown = np.atleast_3d(np.asarray(self.picture(None, scale)))
        shown_contrast = _contrast(shown)
        if shown_contrast <= _BLANK_CONTRAST:
            held = max(_contrast(colour), _contrast(opacity))
            if held > _BLANK_CONTRAST and shown_contrast < held * _ALPHA_CONTRAST_SHARE:
                return True

        # A few specks may remain of a picture that lies under a faint alpha. A cut-out differs,
        # since what it hides is fully transparent.
        is_visible = opacity[..., 0] > 0
        if is_visible.mean() < 0.5 or opacity.mean() > 255 / 2:
            return False
        held = _spread(colour, is_visible)
        shown_spread = _spread(shown, is_visible)
        return held > _BLANK_CONTRAST / 2 and shown_spread < held * _ALPHA_CONTRAST_SHARE

    def _bands_miss_the_picture(self, bands: Bands, scale: PixelRange | None) -> bool:
        low, high = scale or (0, 255)
        blank = _BLANK_CONTRAST * (high - low) / 255
        chosen = _contrast(self.colour(bands))
        if chosen > blank:
            return False
        held = _contrast(self.values)
        return held > blank and chosen < held * _BANDS_CONTRAST_SHARE


def format_bands(bands: Bands) -> str:
    return ",".join(map(str, bands))


def with_alpha(values: np.ndarray) -> Raster:
    """For a format such as PNG, in which a second or fourth band is always alpha."""
    has_alpha = values.shape[2] in (2, 4)
    return Raster(values, opaque=_full_scale(values.dtype) if has_alpha else None)


def with_possible_alpha(values: np.ndarray) -> Raster:
    """For an image whose last band is either alpha or a measurement, such as near infrared.

    Real transparency is clear or opaque in most places. A measurement lies between the two.
    """
    alpha = values[..., -1]
    most = float(alpha.max())
    extremes = Levels(float(alpha.min()), 0, 0, most, is_integer=alpha.dtype.kind in "iu")
    alpha_range = pixel_range.standard_range(extremes)
    if alpha_range:
        opaque = alpha_range[1]
        num_visible = np.count_nonzero(alpha)
        num_opaque = np.count_nonzero(alpha >= 0.99 * opaque)
        is_mostly_partial = num_visible - num_opaque > alpha.size / 2
        if num_opaque >= _MIN_OPAQUE_SHARE * num_visible and not is_mostly_partial:
            return Raster(values, opaque)
    return Raster(values, needs_bands=True)


def digest(values: np.ndarray) -> int:
    """Returns 64 bits of the SHA-256 of [height, width, bands], whatever type holds the values.

    Data sets store it, so what is hashed must never change.
    """
    values = _grey_if_possible(values)
    if values.dtype.kind == "f":
        values = values.astype("<f8")
    elif values.dtype != np.uint8:
        types = [np.min_scalar_type(int(end)) for end in (values.min(), values.max())]
        values = values.astype(np.result_type(*types).newbyteorder("<"))
    height, width, num_bands = values.shape
    hashed = hashlib.sha256(f"{height} {width} {num_bands} {values.dtype.str}\n".encode())
    hashed.update(np.ascontiguousarray(values).data)
    return int.from_bytes(hashed.digest()[:8], "big")


def _grey_if_possible(values: np.ndarray) -> np.ndarray:
    if values.shape[2] != 3:
        return values
    for part in (values[len(values) // 2], values):  # One row settles it for most photos.
        red = part[..., 0].tobytes()
        if red != part[..., 1].tobytes() or red != part[..., 2].tobytes():
            return values
    return values[..., :1]


def _full_scale(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _contrast(values: np.ndarray) -> float:
    """Returns the widest span of values in any one band. Bands that hold NaN do not count."""
    spans = [float(band.max()) - float(band.min()) for band in np.moveaxis(values, 2, 0)]
    return float(np.fmax.reduce(spans))


def _spread(values: np.ndarray, where: np.ndarray) -> float:
    """Returns the largest standard deviation of any one band."""
    return max(float(band[where].std(dtype=np.float32)) for band in np.moveaxis(values, 2, 0))


def _to_pillow(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
