"""What a first conversion and an extension share: checking images, and writing them as a part."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from hparams import urls
from hparams.errors import UserError, abbreviate, printable, warn
from input_pipeline import manifest
from input_pipeline.manifest import Manifest, SplitEntry
from input_pipeline.pixel_range import PixelRange
from tputrain.data.convert import arrays, scaling, shards, survey
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.listing import Listing, Skipped
from tputrain.data.convert.splits import Members
from tputrain.data.convert.survey import Item, Items
from tputrain.data.convert.target import ShardFolder

_PLAIN_SCALES = ((0, 1), (0, 255))


@dataclasses.dataclass(frozen=True)
class Checked:
    items: Sequence[Item]
    skipped: list[Skipped]
    scale: PixelRange | None
    stated: bool  # Whether the user chose the scale.
    scales_uint8: bool

    @property
    def kind(self) -> str:
        return "file" if self.items[0].example.array is None else "array"

    @property
    def kept_range(self) -> list[float] | None:
        """Floats from 0 to 1 or 255 are just another way to hold 8 bits. Kept as the run's range,
        they would make its export see every 16-bit file as white."""
        is_plain = self.kind == "array" and self.scale in _PLAIN_SCALES and not self.stated
        return list(self.scale) if self.scale and not is_plain else None


def check(
    listing: Listing,
    input_path: str,
    max_side: int | None,
    stated: PixelRange | None,
    infers_range: bool = True,
) -> Checked:
    """With no range stated or inferred, each file is scaled alone, as `predict` does."""
    examples, scale = listing.examples, None
    if examples[0].array is not None:
        examples, scale = arrays.scaled(examples, stated)
    items, unreadable = survey.survey(examples, max_side, stated)
    if not items:
        path, reason = unreadable[0]
        raise UserError(
            f"No image in {input_path} can be read. {printable(path)}: {reason}.",
            code="no_readable_image",
        )
    deep = {item.example.file.name: item.image.levels for item in items if item.image.levels}
    if deep and not (stated or infers_range):
        scaling.warn_of_lone_ranges(deep)
    elif deep:
        scale = scaling.settle(deep, stated)
        items = Items(item._replace(scale=scale) if item.image.levels else item for item in items)
    skipped = sorted(listing.skipped + unreadable)
    return Checked(items, skipped, scale, bool(stated), bool(scale) and is_uint8(listing))


def is_uint8(listing: Listing) -> bool:
    return all(e.array is not None and e.array.dtype == "uint8" for e in listing.examples)


def spellings(classes: Classes) -> dict[str, int]:
    """Each class's id, by its name and by its labels."""
    return {name: class_id for class_id, name in enumerate(classes.names)} | classes.ids


def reported(skipped: list[Skipped]) -> list[dict[str, str]]:
    """A path may be a label file's cell, and so a signed URL."""
    return [{"path": urls.redact(printable(path)), "reason": reason} for path, reason in skipped]


def write(
    members: Members,
    counts: dict[str, int],
    classes: Classes,
    form: shards.Form,
    target: ShardFolder,
    part: int = 1,
) -> tuple[Manifest, dict[str, bytes]]:
    """Writes the shards. Returns a manifest of these alone, and each one's digests."""
    dealt = {
        name: shards.deal(manifest.in_part(name, part), items, counts[name])
        for name, items in members.items()
    }
    every_shard = {name: items for split in dealt.values() for name, items in split.items()}
    entries, digests = shards.write(every_shard, classes, form, target)
    sides: collections.Counter[int] = collections.Counter()
    splits, lengths = {}, set()
    for name, items in members.items():
        uses: collections.Counter[tuple[str, ...]] = collections.Counter()
        for item in items.unordered():
            uses[item.example.labels] += 1
            sides[min(item.image.height, item.image.width)] += 1
        class_counts = [0] * len(classes.names)
        for labels, count in uses.items():
            lengths.add(len(class_ids := classes.of(labels)))
            for class_id in class_ids:
                class_counts[class_id] += count
        splits[name] = SplitEntry([entries[shard] for shard in dealt[name]], class_counts)
    written = Manifest(
        class_names=classes.names,
        splits=splits,
        image_side=statistics.median_low(sides.elements()),
        # Above 1 means multi-label, which a set with an image of no class is too.
        max_labels=1 if lengths == {1} else max(*lengths, 2),
        raw_shape=form.raw_shape,
    )
    return written, digests


def with_digests(
    written: Manifest, by_shard: Mapping[str, bytes], kind: str, target: ShardFolder
) -> Manifest:
    name = f"{manifest.in_part('digests', written.parts)}.bin"
    content = b"".join(by_shard[s.name] for split in written.splits.values() for s in split.shards)
    entry = manifest.DigestsEntry(name, target.write_bytes(name, content), kind)
    return dataclasses.replace(written, digests=entry)


def warn_of_missing_classes(written: Manifest) -> None:
    for split, entry in written.splits.items():
        pairs = zip(written.class_names, entry.class_counts, strict=True)
        if missing := [name for name, count in pairs if not count]:
            warn(
                f"The {split} split has no image of: {abbreviate(missing)}.",
                code="split_lacks_classes",
            )
