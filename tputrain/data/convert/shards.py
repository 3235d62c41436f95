"""The second pass: deals each split into shards, writes them and hands them to the target."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from typing import NamedTuple

from PIL import Image

from hparams.errors import UserError, printable, warn
from input_pipeline import manifest
from tpu_utils import buckets, progress
from tputrain.data import images
from tputrain.data.convert import parallel, tfrecord
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.survey import Item
from tputrain.data.convert.target import ShardFolder
from tputrain.data.spool import Selection

SHARD_BYTES = 100_000_000
_LEAST_FOR_TRAINING = 8
_DELIVERIES_AT_ONCE = 8
_MOST_IN_BATCH, _BATCH_PIXELS = 128, 4_000_000
_SAMPLE = 16
LABEL_OFFSET = manifest.Manifest.label_offset


class Form(NamedTuple):
    """How records hold their images."""

    max_side: int | None = None
    raw_shape: list[int] | None = None


def raw_shape(items: Sequence[Item], earlier: list[int] | None = None) -> list[int]:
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
                ),
                code="mixed_image_sizes",
            )
    return shape


def counts(
    splits: Mapping[str, Selection[Item]], num_shards: int | None, form: Form
) -> dict[str, int]:
    """How many shards each split gets. A power of two divides evenly among a pod's hosts."""
    result = {}
    for name, items in splits.items():
        if num_shards:
            wanted = math.ceil(num_shards * len(items) / len(splits.get("train", items)))
            result[name] = min(wanted, len(items))
            if name == "train" and wanted > len(items):
                warn(
                    f"Writing {len(items)} shards: there are no more training images.",
                    code="fewer_shards",
                )
        else:
            least = _LEAST_FOR_TRAINING if name == "train" else 1
            wanted = max(least, math.ceil(_stored_bytes(items, form) / SHARD_BYTES))
            result[name] = min(1 << (wanted - 1).bit_length(), 1 << len(items).bit_length() - 1)
    return result


def _stored_bytes(items: Selection[Item], form: Form) -> float:
    """By their own sizes for files that are kept or only turned, and by a sample for the rest."""
    if form.raw_shape:
        return len(items) * math.prod(form.raw_shape)
    total, pixels = 0.0, 0
    for item in items.unordered():
        if item.image.keeps_size:
            total += item.num_bytes
        else:
            pixels += item.image.height * item.image.width
    if pixels:
        changed = itertools.islice((item for item in items if not item.image.keeps_size), _SAMPLE)
        sample = [item.prepared(form.max_side) for item in changed]
        sampled = sum(len(image.content) for image in sample)
        total += sampled * pixels / sum(image.height * image.width for image in sample)
    return total


def deal(split: str, items: Sequence[Item], count: int) -> dict[str, Sequence[Item]]:
    return {f"{split}-{index:05d}-of-{count:05d}": items[index::count] for index in range(count)}


def write(
    shards: dict[str, Sequence[Item]], classes: Classes, form: Form, target: ShardFolder
) -> tuple[dict[str, manifest.ShardEntry], dict[str, bytes]]:
    """Returns each shard's entry and its digests. All cores make the records of one shard after
    another, and only a few shards wait to be delivered, so scratch stays small."""
    total, digests = sum(map(len, shards.values())), dict.fromkeys(shards, b"")
    size = parallel.batch_size(total, _batch_limit(next(iter(shards.values()))))
    starts = {name: range(0, len(items), size) for name, items in shards.items()}

    def encode(job: tuple[str, int]) -> Iterator[tuple[bytes, bytes]]:
        for item in shards[job[0]][job[1] : job[1] + size]:
            yield tfrecord.framed(_record(item, classes, form)), item.stored_digest

    def deliver(name: str, path: str, scratch: contextlib.ExitStack) -> manifest.ShardEntry:
        with scratch:
            with open(path, "rb+") as file:
                os.fsync(file.fileno())  # Or a power cut could leave the manifest, but not this.
            size, crc32c = os.path.getsize(path), buckets.crc32c(path)
            target.deliver(path, name, crc32c)
        return manifest.ShardEntry(name, len(shards[name]), size, crc32c)

    def fill(name: str) -> futures.Future[manifest.ShardEntry]:
        with contextlib.ExitStack() as scratch:
            path, found = scratch.enter_context(target.scratch_file(name)), bytearray()
            with open(path, "wb") as file:
                for batch in itertools.islice(batches, len(starts[name])):
                    file.write(b"".join(record for record, _ in batch))
                    found += b"".join(digest for _, digest in batch)
                    bar.update(len(batch))
            digests[name] = bytes(found)
            return couriers.submit(deliver, name, path, scratch.pop_all())

    jobs = ((name, start) for name in shards for start in starts[name])
    with (
        futures.ThreadPoolExecutor(_DELIVERIES_AT_ONCE) as couriers,
        parallel.mapped(encode, jobs, total) as batches,
        progress.bar("Writing", total, " images") as bar,
    ):
        entries = parallel.in_order(map(fill, shards), _DELIVERIES_AT_ONCE)
        return {entry.name: entry for entry in entries}, digests


def _batch_limit(items: Sequence[Item]) -> int:
    """How many of such images make a batch of records that is cheap to hold."""
    sample = list(items[:_MOST_IN_BATCH])
    pixels = sum(item.image.height * item.image.width for item in sample)
    return min(_MOST_IN_BATCH, _BATCH_PIXELS * len(sample) // pixels)


def _raw(item: Item, max_side: int | None) -> images.StoredImage:
    if item.image.is_turned_jpeg:  # Encoding it again would be a loss for nothing.
        pixels = images.upright(item.content())
    else:
        pixels = Image.open(io.BytesIO(item.prepared(max_side).content))
    return images.StoredImage(pixels.convert("RGB").tobytes(), pixels.height, pixels.width, "RAW")


def _record(item: Item, classes: Classes, form: Form) -> bytes:
    image = _raw(item, form.max_side) if form.raw_shape else item.prepared(form.max_side)
    class_ids = classes.of(item.example.labels)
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
