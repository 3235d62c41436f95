"""The first pass: decodes every image, so that all is known before anything is written."""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from hparams.errors import UserError, printable
from input_pipeline.pixel_range import PixelRange
from tputrain.data import images
from tputrain.data.convert import parallel
from tputrain.data.convert.listing import Example, Skipped

_BATCH = 64


@dataclass(frozen=True, slots=True)
class Item:
    """An example whose image is sound."""

    example: Example
    digest: bytes
    num_bytes: int
    image: images.Checked
    scale: PixelRange | None = None  # The data set's, if this is a file of over 8 bits.

    @property
    def source_digest(self) -> bytes:
        """No option changes it. `digest` is of an array's PNG, which a pixel range does change."""
        array = self.example.array
        return self.digest if array is None else _digest(array.tobytes())

    def prepared(self, max_side: int | None) -> images.StoredImage:
        try:
            content = self.example.file.read()
        except FileNotFoundError:
            content = b""
        if _digest(content) != self.digest:
            raise UserError(
                f"{printable(self.example.file.name)} changed during the conversion. When the "
                "input is at rest, delete --data_dir and convert again."
            )
        if self.image.unchanged:
            return images.StoredImage(
                content, self.image.height, self.image.width, self.image.format
            )
        return images.prepare(content, max_side, self.scale)


def survey(
    examples: list[Example], max_side: int | None, stated: PixelRange | None
) -> tuple[list[Item], list[Skipped]]:
    def work(_: int, batch: Iterable[Example]) -> list[Item | Skipped]:
        return [_examine(example, max_side, stated) for example in batch]

    batches = [examples[start : start + _BATCH] for start in range(0, len(examples), _BATCH)]
    found = [one for batch in parallel.each_batch("Checking", work, batches) for one in batch]
    items = [one for one in found if isinstance(one, Item)]
    return items, [one for one in found if isinstance(one, Skipped)]


def _examine(example: Example, max_side: int | None, stated: PixelRange | None) -> Item | Skipped:
    try:
        images.check_size(example.file.size)
        content = example.file.read()
        return Item(
            example, _digest(content), len(content), images.check(content, max_side, stated)
        )
    except images.Unreadable as error:
        return Skipped(example.file.name, str(error))
    except OSError as error:
        return Skipped(example.file.name, f"cannot be read ({error.strerror})")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def crossing_duplicates(items: list[Item], keep_splits: bool) -> list[dict]:
    """Sets of identical files whose classes or given splits differ."""
    times = collections.Counter(item.digest for item in items)
    copies = collections.defaultdict(list)
    for item in items:
        if times[item.digest] > 1:
            copies[item.digest].append(item.example)
    found = []
    for examples in copies.values():
        across = []
        if len({frozenset(example.labels) for example in examples}) > 1:
            across.append("classes")
        if keep_splits and len({example.split for example in examples}) > 1:
            across.append("splits")
        if across:
            found.append({"paths": [printable(e.file.name) for e in examples], "across": across})
    return found
