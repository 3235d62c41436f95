"""The first pass: decodes every image, so that all is known before anything is written."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hparams.errors import UserError, printable
from input_pipeline.manifest import DIGEST_BYTES
from input_pipeline.pixel_range import PixelRange
from tpu_utils import progress
from tputrain.data import images
from tputrain.data.convert import lookup, parallel
from tputrain.data.convert.listing import Example, Examples, Skipped
from tputrain.data.files import Files
from tputrain.data.spool import Selection, Spool

DIGEST = np.dtype("S16")
_MOST_IN_BATCH = 64


class Item(NamedTuple):
    """An example whose image is sound."""

    example: Example
    digest: bytes
    num_bytes: int
    image: images.Checked
    scale: PixelRange | None = None  # The data set's, if this is a file of over 8 bits.

    @property
    def stored_digest(self) -> bytes:
        """No option changes it. `digest` is of an array's PNG, which a pixel range does change."""
        array = self.example.array
        return (self.digest if array is None else digest(array.tobytes()))[:DIGEST_BYTES]

    def content(self) -> bytes:
        try:
            content = self.example.file.read()
        except FileNotFoundError:
            content = b""
        if digest(content) != self.digest:
            raise UserError(
                f"{printable(self.example.file.name)} changed during the conversion. When the "
                "input is at rest, convert it into a new --data_dir.",
                code="input_changed",
            )
        return content

    def prepared(self, max_side: int | None) -> images.StoredImage:
        content = self.content()
        if self.image.unchanged:
            return images.StoredImage(
                content, self.image.height, self.image.width, self.image.format
            )
        return images.prepare(content, max_side, self.scale)


class Items(Spool[Item]):
    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._examples = Examples()  # It stays empty, and only packs.
        super().__init__(items, chunk=4)  # They are read in the shards' order.

    def pack(self, value: Item) -> tuple:
        example, digest, num_bytes, image, scale = value
        return self._examples.pack(example), digest, num_bytes, tuple(image), scale

    def unpack(self, packed: Any) -> Item:
        example, digest, num_bytes, image, scale = packed
        checked = tuple.__new__(images.Checked, image)
        fields = self._examples.unpack(example), digest, num_bytes, checked, scale
        return tuple.__new__(Item, fields)


def survey(
    examples: Sequence[Example], max_side: int | None, stated: PixelRange | None
) -> tuple[Items, list[Skipped]]:
    size = parallel.batch_size(len(examples), _MOST_IN_BATCH)

    def work(start: int) -> Iterator[tuple | str]:
        return (_examine(example, max_side, stated) for example in examples[start : start + size])

    items, skipped, unreadable = Items(), [], Files()
    with (
        parallel.mapped(work, range(0, len(examples), size), len(examples)) as batches,
        progress.bar("Checking", len(examples), " images") as bar,
    ):
        for example, found in zip(examples, itertools.chain.from_iterable(batches), strict=True):
            if isinstance(found, str):
                skipped.append(Skipped(example.file.name, found))
                unreadable.append(example.file)
            else:
                items.append(Item(example, *found))
            bar.update()
    images.check_decoders(unreadable)
    return items, skipped


def _examine(example: Example, max_side: int | None, stated: PixelRange | None) -> tuple | str:
    """The rest of its `Item`, or why it has none."""
    try:
        images.check_size(example.file.size)
        content = example.file.read()
        return digest(content), len(content), images.check(content, max_side, stated)
    except images.Unreadable as error:
        return str(error)
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[: DIGEST.itemsize]


def crossing_duplicates(items: Sequence[Item], keep_splits: bool) -> list[dict]:
    """Sets of identical files whose classes or given splits differ."""
    order, ends = lookup.runs(
        lookup.firsts(np.fromiter((item.digest for item in items), DIGEST, len(items)))
    )
    found = []
    for at in np.flatnonzero(np.diff(ends) > 1):
        copies = Selection(items, order[ends[at] : ends[at + 1]])
        kinds = {(frozenset(item.example.labels), item.example.split) for item in copies}
        across = []
        if len({labels for labels, _ in kinds}) > 1:
            across.append("classes")
        if keep_splits and len({split for _, split in kinds}) > 1:
            across.append("splits")
        if across:
            paths = [printable(item.example.file.name) for item in copies]
            found.append({"paths": paths, "across": across})
    return found
