"""The conversion from start to end: list, check, split, write."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import statistics
from collections.abc import Iterable

from hparams.errors import UserError, abbreviate, printable
from input_pipeline import manifest, pixel_range, text
from input_pipeline.pixel_range import PixelRange
from tpu_utils import storage
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data import class_names
from tputrain.data.convert import arrays, inputs, shards, splits, survey
from tputrain.data.convert import classes as class_map
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.listing import Example, Listing, Skipped
from tputrain.data.convert.survey import Item
from tputrain.data.convert.target import ShardFolder

_log = logging.getLogger(__name__)
_LEAST_WEIGHT = 2.0**-126  # Less is 0 as a float32.


def convert(input_path: str, data_dir: str, options: Convert = Convert()) -> Conversion:  # noqa: B008
    """Writes nothing until the whole input has been checked. Safe to kill and to repeat."""
    if options.split:
        splits.parse(options.split)
    stated = pixel_range.parse(options.pixel_range) if options.pixel_range else None
    encoding = text.codec(options.encoding) if options.encoding else None
    given = class_names.read(str(options.class_names), encoding) if options.class_names else None
    names = given.names if given else None
    labels = str(options.labels) if options.labels else None
    target = ShardFolder(storage.absolute(data_dir))
    with inputs.opened(input_path, labels, names, options.coarse_labels, encoding) as listing:
        classes = class_map.number(listing, given)
        shares = splits.shares_to_draw(listing.examples, options.split, options.resplit)
        result = write_listing(listing, classes, shares, stated, input_path, target, options)
    if stated and not result.pixel_range:
        _log.warning("--pixel_range has no effect: no image file has over 8 bits.")
    return result


def write_listing(
    listing: Listing,
    classes: Classes,
    shares: dict[str, float] | None,
    stated: PixelRange | None,
    input_path: str,
    target: ShardFolder,
    options: Convert = Convert(),  # noqa: B008
) -> Conversion:
    settings = (
        classes.names,
        shares,
        options.num_shards,
        options.max_side,
        options.seed,
        *(stated or ()),
    )
    # The stamp spares a repeated command from reading the images; the fingerprint, which
    # goes by their content, recognises a copy of the input too.
    stamp = stamp_of(listing, settings)
    whole = target.is_whole()
    if whole and target.claim.get("stamp") == stamp:
        return Conversion.from_json(
            {**target.claim["summary"], "data_dir": target.path, "already_done": True}
        )

    items, skipped, scale = _check(listing, input_path, options.max_side, stated)
    fingerprint = _hash(settings, ((_facts(item.example), item.digest) for item in items))
    if target.claim.get("fingerprint", fingerprint) != fingerprint:
        state = "a conversion" if whole else "an unfinished conversion"
        raise target.taken(f"{state} of other images, or with other options")
    members = splits.assign(items, classes, shares, options.seed, listing.placed)
    _check_weights(members.get("train", []), classes)
    # Sizes are partly estimated, so a resumed run keeps the counts that it began with.
    counts = target.claim.get("summary", {}).get("shards")
    summary: dict = {
        "classes": classes.names,
        "splits": {name: len(split) for name, split in members.items()},
        "shards": counts or shards.counts(members, options.num_shards, options.max_side),
        "skipped": [{"path": printable(path), "reason": reason} for path, reason in skipped],
        "duplicates": survey.crossing_duplicates(items, keep_splits=not shares),
        "pixel_range": list(scale) if scale else None,
    }
    result = Conversion(data_dir=target.path, **summary, already_done=whole)
    if not whole:
        with target.writing({"fingerprint": fingerprint, "stamp": stamp, "summary": summary}):
            written = _write(members, result.shards, classes, options.max_side, target)
            # Floats from 0 to 1 or 255 are just another way to hold 8 bits. Kept as the run's
            # range, they would make its export see every 16-bit file as white.
            is_plain = listing.examples[0].array is not None and scale in ((0, 1), (0, 255))
            kept = None if is_plain and not stated else result.pixel_range
            written = dataclasses.replace(written, fingerprint=fingerprint, pixel_range=kept)
            target.write_json(manifest.FILE_NAME, written.to_json())
    return result


def stamp_of(listing: Listing, settings: tuple) -> str:
    """Changes when the settings or the files do. It reads no file."""
    rows = ((_facts(e), e.file.size, e.file.modified) for e in listing.examples)
    return _hash((settings, listing.skipped), rows)


def _facts(example: Example) -> tuple:
    return example.file.name, example.labels, example.split, example.weight, example.group


def _hash(settings: tuple, rows: Iterable[tuple]) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for row in rows:
        digest.update(ascii(row).encode())
    return digest.hexdigest()


def _check(
    listing: Listing, input_path: str, max_side: int | None, stated: PixelRange | None
) -> tuple[list[Item], list[Skipped], PixelRange | None]:
    examples, scale = listing.examples, None
    if examples[0].array is not None:
        examples, scale = arrays.scaled(examples, stated)
    items, unreadable = survey.survey(examples, max_side, stated)
    if not items:
        path, reason = unreadable[0]
        raise UserError(f"No image in {input_path} can be read. {printable(path)}: {reason}.")
    if deep := {item.example.file.name: item.image.levels for item in items if item.image.levels}:
        scale = pixel_range.settle(deep, stated)
        items = [dataclasses.replace(i, scale=scale) if i.image.levels else i for i in items]
    return items, sorted(listing.skipped + unreadable), scale


def _check_weights(train: list[Item], classes: Classes) -> None:
    present: set[int] = set()
    weighted: set[int] = set()
    for item in train:
        present.update(class_ids := classes.of(item.example.labels))
        weighted.update(class_ids if item.example.weight >= _LEAST_WEIGHT else ())
    if present and not weighted:
        raise UserError(
            "Every training image has the weight 0, so nothing would be learnt. Give weights "
            "above 0, or leave the weights out."
        )
    if idle := [classes.names[class_id] for class_id in sorted(present - weighted)]:
        _log.warning(
            "Every training image has the weight 0 in these classes: %s.", abbreviate(idle)
        )


def _write(
    members: dict[str, list[Item]],
    counts: dict[str, int],
    classes: Classes,
    max_side: int | None,
    target: ShardFolder,
) -> manifest.Manifest:
    dealt = {name: shards.deal(name, items, counts[name]) for name, items in members.items()}
    every_shard = {name: items for split in dealt.values() for name, items in split.items()}
    entries = shards.write(every_shard, classes, max_side, target)
    everything = [item for items in every_shard.values() for item in items]
    return manifest.Manifest(
        class_names=classes.names,
        splits={
            name: manifest.SplitEntry(
                [entries[shard] for shard in dealt[name]], _class_counts(name, items, classes)
            )
            for name, items in members.items()
        },
        image_side=statistics.median_low(min(i.image.height, i.image.width) for i in everything),
        max_labels=max(len(classes.of(item.example.labels)) for item in everything),
        digests=_write_digests(everything, target),
    )


def _write_digests(items: list[Item], target: ShardFolder) -> manifest.DigestsEntry:
    content = b"".join(item.source_digest[: manifest.DIGEST_BYTES] for item in items)
    crc32c = target.write_bytes(manifest.DIGESTS_NAME, content)
    kind = "file" if items[0].example.array is None else "array"
    return manifest.DigestsEntry(manifest.DIGESTS_NAME, crc32c, kind)


def _class_counts(split: str, items: list[Item], classes: Classes) -> list[int]:
    counts = [0] * len(classes.names)
    for item in items:
        for class_id in classes.of(item.example.labels):
            counts[class_id] += 1
    if missing := [name for name, count in zip(classes.names, counts, strict=True) if not count]:
        _log.warning("The %s split has no image of: %s.", split, abbreviate(missing))
    return counts
