"""What a converted folder holds, read back from its shards so that it can be extended."""

from __future__ import annotations

import collections
import hashlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hparams.errors import UserError, abbreviate, printable, warn
from input_pipeline import manifest
from input_pipeline.manifest import DIGEST_BYTES, Manifest, Settings
from input_pipeline.split_names import SPLITS
from tpu_utils import progress
from tputrain.data.convert import tfrecord
from tputrain.data.convert.lookup import Lookup
from tputrain.data.convert.survey import Item
from tputrain.data.convert.target import ShardFolder
from tputrain.data.spool import Spool


class Stored(NamedTuple):
    """A record, without its image."""

    split: str
    name: str
    digest: bytes  # Of the source; where the folder has no digests, of the stored image.
    class_ids: list[int]
    group: str
    size: tuple[int, int]


class Records(Spool[Stored]):
    def pack(self, value: Stored) -> tuple:
        return tuple(value)

    def unpack(self, packed: Any) -> Stored:
        return Stored(*packed)


class Earlier:
    def __init__(self, target: ShardFolder) -> None:
        if not (written := target.manifest()):
            raise UserError(
                f"{target.path} holds no finished conversion to extend. Check --data_dir, or run "
                "`tputrain convert` without --extend.",
                code="nothing_to_extend",
            )
        if not target.is_whole():
            raise UserError(
                f"A file in {target.path} is missing or damaged; `tputrain inspect` names it. "
                "Restore it, or repeat the commands that made the folder.",
                code="damaged_data",
            )
        self.target, self.manifest = target, written
        self.settings = written.settings or _recovered(target.claim.get("summary", {}))
        self.records = Records(_read(target, written))
        self._by_digest = Lookup(self.records, lambda record: (record.digest,))
        self._by_name = Lookup(self.records, lambda record: (record.name,))

    def matches(self, item: Item) -> list[Stored]:
        """The records that hold this very image, whatever their names."""
        if self.manifest.digests:
            return self._by_digest.values(item.stored_digest)
        # An image that had to be encoded again can only be known by its name.
        plain_size = item.image.unchanged and (item.image.height, item.image.width)
        return self._by_digest.values(item.digest[:DIGEST_BYTES]) or [
            record for record in self.namesakes(item) if record.size != plain_size
        ]

    def namesakes(self, item: Item) -> list[Stored]:
        if item.example.array is not None and self.manifest.digests:
            return []  # Its name is only its place in its array.
        return self._by_name.values(printable(item.example.file.name))

    def group_splits(self, items: Iterable[Item]) -> dict[str, set[str]]:
        """Where each group is. Earlier images among `items` tell it too, stored or not."""
        found: dict[str, set[str]] = {}
        pairs = itertools.chain(
            ((record.group, record) for record in self.records if record.group),
            (
                (printable(item.example.group), record)
                for item in items
                if item.example.group
                for record in self.matches(item)
            ),
        )
        for group, record in pairs:
            found.setdefault(group, set()).add(record.split)
        return found

    def digests(self) -> dict[str, bytes]:
        """By shard."""
        every = (record.digest for record in self.records)
        return {
            shard.name: b"".join(itertools.islice(every, shard.count))
            for split in self.manifest.splits.values()
            for shard in split.shards
        }

    @property
    def shares(self) -> dict[str, float]:
        """Those of the draw, or else of the splits as they are."""
        sizes = collections.Counter(record.split for record in self.records)
        return self.settings.shares or {s: sizes[s] / sizes.total() for s in SPLITS if sizes[s]}

    def warn_of_age(self) -> None:
        if self.settings.stores_groups:
            return
        lacks = ["groups"]
        if not self.manifest.settings:
            lacks += ["pixel scale"] * ("pixel_range" not in self.target.claim.get("summary", {}))
            lacks += ["--max_side"]
        warn(
            f"An older tputrain began {self.target.path}, and did not store its "
            f"{abbreviate(lacks)}. A new image may then be put apart from its group, or be treated "
            "unlike the others. To prevent that, give the earlier images and their groups too, "
            "with the --pixel_range and --max_side they had.",
            code="old_conversion",
        )


def _recovered(summary: dict[str, Any]) -> Settings:
    """As much as an older folder's convert.json tells."""
    labels = {name: class_id for class_id, name in enumerate(summary.get("classes", ()))}
    return Settings(scale=summary.get("pixel_range"), labels=labels)


def _read(target: ShardFolder, written: Manifest) -> Iterator[Stored]:
    digests = io.BytesIO(target.read(written.digests.name) if written.digests else b"")

    def stored(split: str, features: dict[str, Any]) -> Stored:
        return Stored(
            split,
            features[manifest.NAME_KEY].decode(),
            digests.read(DIGEST_BYTES)
            or hashlib.sha256(features[manifest.IMAGE_KEY]).digest()[:DIGEST_BYTES],
            [label - written.label_offset for label in features[manifest.LABEL_KEY]],
            features.get(manifest.GROUP_KEY, b"").decode(),
            (features["image/height"][0], features["image/width"][0]),
        )

    names = [(name, shard.name) for name, split in written.splits.items() for shard in split.shards]
    for split, shard in progress.bar("Reading", None, "shard", iterable=names, delay=2):
        yield from (stored(split, features) for features in tfrecord.read(target.read(shard)))
