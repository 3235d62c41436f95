"""The reasons why one image cannot be used."""

from __future__ import annotations


class Unreadable(Exception):
    """A file that cannot be used. The message is the reason."""


class TooLarge(Unreadable):
    def __init__(self, max_pixels: int) -> None:
        super().__init__(f"the image is over the limit of {max_pixels:,} pixels")


class NeedsBands(Unreadable):
    """A sound image whose bands must be chosen, or that lacks a band that was chosen."""

    def __init__(self, reason: str, num_bands: int) -> None:
        super().__init__(reason)
        self.num_bands = num_bands

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        """Lets a worker process return it."""
        return NeedsBands, (str(self), self.num_bands)


class NeedsCodec(Unreadable):
    """A TIFF file that may be sound, but that this installation cannot decompress."""
