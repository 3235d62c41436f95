"""The second pass: deals each split into shards, writes them and hands them to the target."""

from __future__ import annotations

import io
import logging
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image

from hparams.errors import UserError, printable
from input_pipeline import manifest
from tpu_utils import buckets
from tputrain.data.convert import parallel, tfrecord
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.survey import Item
from tputrain.data.convert.target import ShardFolder

_log = logging.getLogger(__name__)
SHARD_BYTES = 100_000_000
_LEAST_FOR_TRAINING = 8
_UPLOADS_AT_ONCE = 8
_SAMPLE = 16
LABEL_OFFSET = manifest.Manifest.label_offset


class Form(NamedTuple):
    """How records hold their images."""

    max_side: int | None = None
    raw_shape: list[int] | None = None


def raw_shape(items: list[Item], earlier: list[int] | None = None) -> list[int]:
    """The one shape that raw records must have."""
    first = items[0]
    shape = earlier or [first.image.height, first.image.width, 3]
    for item in items:
        if [item.image.height, item.image.width] != shape[:2]:
            other = "the earlier images are" if earlier else f"{first.example.file.name} is"
            raise UserError(
                printable(
                    f"Raw records have one size, but {item.example.file.name} is "
                    f"{item.image.width}x{item.image.height} and {other} {shape[1]}x{shape[0]}. "
                    "Resize the images, or convert into a new folder without --record_format=raw."
                )
            )
    return shape


def counts(splits: dict[str, list[Item]], num_shards: int | None, form: Form) -> dict[str, int]:
    """How many shards each split gets. A power of two divides evenly among a pod's hosts."""
    result = {}
    for name, items in splits.items():
        if num_shards:
            wanted = math.ceil(num_shards * len(items) / len(splits.get("train", items)))
            result[name] = min(wanted, len(items))
            if name == "train" and wanted > len(items):
                _log.warning("Writing %d shards: there are no more training images.", len(items))
        else:
            least = _LEAST_FOR_TRAINING if name == "train" else 1
            wanted = max(least, math.ceil(_stored_bytes(items, form) / SHARD_BYTES))
            result[name] = min(1 << (wanted - 1).bit_length(), 1 << len(items).bit_length() - 1)
    return result


def _stored_bytes(items: list[Item], form: Form) -> float:
    """By their own sizes for files that are kept or only turned, and by a sample for the rest."""
    if form.raw_shape:
        return len(items) * math.prod(form.raw_shape)
    total: float = sum(item.num_bytes for item in items if item.image.keeps_size)
    if changed := [item for item in items if not item.image.keeps_size]:
        pixels = [item.image.height * item.image.width for item in changed]
        sampled = sum(len(item.prepared(form.max_side).content) for item in changed[:_SAMPLE])
        total += sampled * sum(pixels) / sum(pixels[:_SAMPLE])
    return total


def deal(split: str, items: list[Item], count: int) -> dict[str, list[Item]]:
    return {f"{split}-{index:05d}-of-{count:05d}": items[index::count] for index in range(count)}


def write(
    shards: dict[str, list[Item]], classes: Classes, form: Form, target: ShardFolder
) -> dict[str, manifest.ShardEntry]:
    """A thread writes a shard and delivers it before starting another, so scratch stays small."""
    names = list(shards)

    def work(index: int, items: Iterable[Item]) -> manifest.ShardEntry:
        name = names[index]
        with target.scratch_file(name) as path:
            tfrecord.write(path, (_record(item, classes, form) for item in items))
            size, crc32c = os.path.getsize(path), buckets.crc32c(path)
            target.deliver(path, name, crc32c)
        return manifest.ShardEntry(name, len(shards[name]), size, crc32c)

    least_threads = _UPLOADS_AT_ONCE if target.is_remote else 1
    entries = parallel.each_batch("Writing", work, list(shards.values()), least_threads)
    return dict(zip(names, entries, strict=True))


def _record(item: Item, classes: Classes, form: Form) -> bytes:
    image, class_ids = item.prepared(form.max_side), classes.of(item.example.labels)
    if form.raw_shape:
        pixels = Image.open(io.BytesIO(image.content)).convert("RGB").tobytes()
        image = image._replace(content=pixels, format="RAW")
    group = printable(item.example.group).encode()
    return tfrecord.example(
        {
            manifest.IMAGE_KEY: image.content,
            manifest.LABEL_KEY: [class_id + LABEL_OFFSET for class_id in class_ids],
            manifest.WEIGHT_KEY: item.example.weight,
            manifest.NAME_KEY: printable(item.example.file.name).encode(),
            "image/class/synset": classes.names[class_ids[0]].encode() if class_ids else b"",
            "image/height": [image.height],
            "image/width": [image.width],
            "image/channels": [3],
            "image/colorspace": b"RGB",
            "image/format": image.format.encode(),
            **({manifest.GROUP_KEY: group} if group else {}),
        }
    )
