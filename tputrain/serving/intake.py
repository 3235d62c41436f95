"""From any image file to an export's outputs, with as little work on the way as will do.

What an export decodes by itself, sideways or transparent as it may be, is passed on as it is.
The rest, and a photo that `convert` changes by over a grey level as it turns it, is first made what
`convert` would store, so that it gets evaluation's answer too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from input_pipeline.limits import MAX_PIXELS
from input_pipeline.pixel_range import Levels, PixelRange
from tputrain.data import images
from tputrain.data.images import Unreadable
from tputrain.serving.runtimes import Runtime

Row = dict[str, np.ndarray]  # One image's outputs, by name.

# A batch's images are decoded side by side, each at its full size. Two 12-megapixel photos fit.
BATCH_PIXELS = 26_000_000
_JPEGS, _OTHERS_DECODED = ("JPEG", "MPO"), ("PNG", "GIF", "BMP")


class Admitted(NamedTuple):
    content: bytes | np.ndarray  # A file, or pixels that are already at the model's size.
    pixels: int
    levels: Levels | None = None  # Of a file of over 8 bits.

    @classmethod
    def of_view(cls, view: np.ndarray) -> Admitted:
        return cls(view, view.size // 3)


class Intake:
    """Makes files ready for one export. Many threads may use it at once."""

    def __init__(self, runtime: Runtime, max_pixels: int = MAX_PIXELS) -> None:
        description, self._max_pixels = runtime.description, max_pixels
        ends = description.get("pixel_range")  # Not in version 1.
        self.scale: PixelRange | None = (ends[0], ends[1]) if ends else None
        self._size = description["image_size"]
        self._is_whole = description["preprocessing"] == "small" or description.get("whole_image")
        # A SavedModel holds the resizing of the release that wrote it.
        self._enlarges_strips = (
            description["preprocessing"] in ("timm", "transformers", "small")
            and runtime.file_format == "saved_model"
            and description["format_version"] < 4
        )

    def admit(self, content: bytes) -> Admitted:
        """Raises `Unreadable`."""
        header = images.opened(content, self._max_pixels)
        pixels = self._pixels(*header.size)
        is_kept = header.format in _JPEGS and not images.may_drift(header)
        if is_kept and images.is_ordinary_jpeg(content):
            return Admitted(content, pixels)
        if header.format in _OTHERS_DECODED and not images.check(content, scale=self.scale).levels:
            return Admitted(content, pixels)
        stored = images.prepare(content, scale=self.scale)
        return Admitted(stored.content, pixels, stored.levels)

    def _pixels(self, width: int, height: int) -> int:
        """What the image will take in memory. An older SavedModel enlarges a thin strip, as floats,
        along all its length, and a file of a hundred bytes could then take all that there is."""
        if not self._enlarges_strips:
            return width * height
        if self._is_whole:
            enlarged = 4 * self._size * width
        else:
            enlarged = 4 * self._size**2 * max(width, height) // min(width, height)
        if enlarged > self._max_pixels:
            raise Unreadable(
                f"{width:,} x {height:,} pixels is too thin a strip for this export; "
                "a new export of its run takes it"
            )
        return width * height if self._is_whole else max(width * height, enlarged)


def has_room(batch: Sequence[Admitted], image: Admitted, max_images: int) -> bool:
    """An empty batch has room for any image."""
    pixels = image.pixels + sum(each.pixels for each in batch)
    return not batch or (len(batch) < max_images and pixels <= BATCH_PIXELS)


def run(runtime: Runtime, batch: Sequence[Admitted], signature: str) -> list[Row | Unreadable]:
    """Each image's outputs, or why it has none. A batch that fails is halved until the fault
    stands alone."""
    contents = [image.content for image in batch]
    try:
        return _rows(runtime, contents, signature)
    except Unreadable:
        half = len(batch) // 2
    if half:
        return run(runtime, batch[:half], signature) + run(runtime, batch[half:], signature)
    try:  # Pillow forgives more, such as a wrong checksum, and knows more kinds of BMP.
        return _rows(runtime, [images.prepare(bytes(contents[0])).content], signature)
    except Unreadable as error:
        return [Unreadable(str(error))]  # Without the traceback, which holds the pixels.


def _rows(runtime: Runtime, contents: list, signature: str) -> list[Row | Unreadable]:
    are_files = isinstance(contents[0], bytes)
    columns = runtime.run(contents if are_files else np.stack(contents), signature)
    return [{name: column[i] for name, column in columns.items()} for i in range(len(contents))]
