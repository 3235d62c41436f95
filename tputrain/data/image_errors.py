"""The reasons why one image cannot be used."""

from __future__ import annotations

from input_pipeline.pixel_range import Levels


class Unreadable(Exception):
    """A file that cannot be used. The message is the reason."""


class TooLarge(Unreadable):
    def __init__(self, max_pixels: int) -> None:
        super().__init__(f"the image is over the limit of {max_pixels:,} pixels")


class NeedsBands(Unreadable):
    """A sound image whose bands must be chosen, or that lacks a band that was chosen."""

    def __init__(self, contents: str, advice: str, num_bands: int) -> None:
        super().__init__(contents, advice, num_bands)  # All of them, so that it can be pickled.
        self.contents = contents  # Such as "it has 13 bands of uint16".
        self.advice = advice
        self.num_bands = num_bands

    def __str__(self) -> str:
        return f"{self.contents}; {self.advice}"


class UnknownRange(Unreadable):
    """A sound image whose values do not say what is black and white, as negative ones do not."""

    def __init__(self, levels: Levels) -> None:
        super().__init__(levels)
        self.levels = levels

    def __str__(self) -> str:
        return f"it has {self.levels}; state black and white with convert's --pixel_range"


class BlankedByAlpha(Unreadable):
    def __init__(self) -> None:
        super().__init__("its transparency leaves it blank on white; save it on a background")


class NeedsCodec(Unreadable):
    """A TIFF file that may be sound, but that this installation cannot decompress."""
