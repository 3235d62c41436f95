"""The images of --unlabelled_dir, and which of them a run may train on."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hparams import Config, errors, overrides
from hparams.errors import UserError
from input_pipeline import manifest, sources
from input_pipeline.manifest import Manifest
from input_pipeline.source import RecordFormat, Shard, Source, Split
from input_pipeline.sources import digests, identity, locate
from input_pipeline.sources.catalog import EVAL_SPLITS
from input_pipeline.sources.digests import Digests
from tpu_utils import storage
from training.distillation.location import check_unlabelled_folder

# Takes the unlabelled images' thumbnails, as uint8 [images, bytes], their pixel digests, and data
# sets. Returns, for each image, whether it or a near-duplicate is in one of their `eval` splits.
FindOverlap = Callable[[np.ndarray, np.ndarray, Sequence[Source]], np.ndarray]


class Use(enum.IntEnum):
    """What becomes of an unlabelled image."""

    TRAINED_ON = 0
    HAS_LABEL = 1  # It is one of the labelled training images, and is trained on as that.
    HELD_OUT = 2  # It is an evaluation image, or a near-duplicate of one.


@dataclass(frozen=True)
class Selection:
    uses: np.ndarray  # A `Use` for each record, in the manifest's order.
    key: str  # A hash of all that it was computed from.

    def count(self, use: Use) -> int:
        return int(np.count_nonzero(self.uses == use))


@dataclass(frozen=True)
class Unlabelled:
    folder: str
    manifest: Manifest
    all_digests: Digests
    selection: Selection

    @property
    def num_used(self) -> int:
        return self.selection.count(Use.TRAINED_ON)

    @property
    def digests(self) -> Digests:
        """Those of the images that are trained on."""
        kind, values, pixels = self.all_digests
        assert pixels is not None
        is_used = self.selection.uses == Use.TRAINED_ON
        return Digests(kind, values[is_used], pixels[is_used])

    @property
    def images_id(self) -> str:
        """A hash of the images that are trained on. Their names and order are ignored."""
        assert self.digests.pixels is not None and self.manifest.settings is not None
        settings = self.manifest.settings
        conversion = repr((settings.max_side, settings.scale)).encode()
        return identity.short_hash([conversion, np.sort(self.digests.pixels).tobytes()])

    @property
    def records_id(self) -> str:
        """A hash of the records that are trained on, in their order."""
        is_used = self.selection.uses == Use.TRAINED_ON
        return identity.short_hash([self.manifest.shards_id.encode(), is_used.tobytes()])

    @property
    def split(self) -> Split:
        """The records that are trained on."""
        shards = []
        start = 0
        for entry in self.manifest.shards:
            uses = self.selection.uses[start : start + entry.count]
            start += entry.count
            left_out = tuple(np.flatnonzero(uses != Use.TRAINED_ON).tolist())
            num_used = entry.count - len(left_out)
            if num_used:
                shard = Shard(
                    path=storage.join(self.folder, entry.name),
                    records=range(num_used),
                    num_bytes=entry.num_bytes * num_used // entry.count,
                    is_unlabelled=True,
                    left_out=left_out,
                )
                shards.append(shard)
        return Split(manifest.UNLABELLED, tuple(shards), even_shares=True)


def source_without_labels(config: Config) -> Source:
    """Returns the labelled data of a run that has none: only its classes, and no records."""
    folder = str(config.data.unlabelled_dir)
    written = _read_manifest(folder)
    class_names = config.data.class_names or ()
    return Source(
        format=RecordFormat(manifest.IMAGE_KEY, manifest.LABEL_KEY),
        class_names=class_names,
        train=Split("train", shards=(), class_counts=(0,) * len(class_names)),
        eval=None,
        image_side=written.image_side,
        folder=folder,
        pixel_range=tuple(written.pixel_range) if written.pixel_range else None,
        bands=tuple(written.bands) if written.bands else None,
    )


def open_unlabelled(
    config: Config, source: Source, find_overlap: FindOverlap, earlier: Selection | None
) -> Unlabelled:
    """Opens `data.unlabelled_dir`, and selects its images, unless `earlier` is still right."""
    folder = str(config.data.unlabelled_dir)
    written = _read_manifest(folder)
    _check_shards(folder, written)
    _check_same_pixels(folder, written, config, source)
    all_digests, thumbnails = _read_table(folder, written)
    assert all_digests.pixels is not None and source.train is not None

    held_out = _evaluation_sources(config, source)
    versions = [written.shards_id, digests.fingerprint(source, source.train)]
    versions += [digests.fingerprint(other, other.eval) for other in held_out if other.eval]
    key = identity.short_hash([repr(versions).encode()])
    if earlier and earlier.key == key:
        return Unlabelled(folder, written, all_digests, earlier)

    uses = np.full(len(thumbnails), Use.TRAINED_ON, np.uint8)
    uses[_is_among(all_digests, digests.of_split(source, source.train))] = Use.HAS_LABEL
    is_held_out = find_overlap(thumbnails, all_digests.pixels, held_out)
    for other in held_out:
        assert other.eval is not None
        is_held_out |= _is_among(all_digests, digests.of_split(other, other.eval))
    uses[is_held_out & (uses == Use.TRAINED_ON)] = Use.HELD_OUT

    unlabelled = Unlabelled(folder, written, all_digests, Selection(uses, key))
    _report(unlabelled)
    return unlabelled


def _read_manifest(folder: str) -> Manifest:
    check_unlabelled_folder(folder)
    written = manifest.read(folder)
    if written and written.is_unlabelled:
        return written
    if written:
        cause = f"{folder} holds labelled shards"
    else:
        cause = f"{folder} holds no finished conversion"
    raise UserError(
        f"{cause}. --unlabelled_dir takes a folder of images, or the shards that `tputrain convert "
        "--labels=none` writes.",
        code="no_unlabelled_images",
    )


def _check_shards(folder: str, written: Manifest) -> None:
    for entry in written.shards:
        path = storage.join(folder, entry.name)
        if not storage.exists(path) or storage.size(path) != entry.num_bytes:
            raise _damaged(path, code="damaged_shard")


def _check_same_pixels(folder: str, written: Manifest, config: Config, source: Source) -> None:
    """Refuses images that were converted with other bands or another pixel range than the run's."""
    pixel_range = source.pixel_range or config.data.pixel_range
    if tuple(written.bands or ()) != (source.bands or ()):
        flag = "bands"
    elif written.pixel_range and tuple(written.pixel_range) != pixel_range:
        flag = "pixel_range"
    else:
        return
    raise UserError(
        f"The unlabelled images in {folder} have another --{flag} than the labelled ones, so the "
        f"model would see other pixels. Convert both with the same --{flag}.",
        code=f"{flag}_mismatch",
    )


def _read_table(folder: str, written: Manifest) -> tuple[Digests, np.ndarray]:
    """Returns the digests and the thumbnails of the records."""
    from input_pipeline import image_table  # It imports pyarrow, which other runs may not need.

    table = image_table.read(folder, written, ["file_digest", "pixel_digest", "thumbnail"])
    if table is None or written.digests is None:
        raise _damaged(storage.join(folder, manifest.TABLE_NAME), code="damaged_digests")
    table = table.slice(0, sum(entry.count for entry in written.shards))
    files = image_table.from_hex(table["file_digest"]).astype(digests.DTYPE)
    pixels = image_table.from_hex(table["pixel_digest"]).astype(digests.DTYPE)
    content = b"".join(b"".join(chunk.to_pylist()) for chunk in table["thumbnail"].chunks)
    thumbnails = np.frombuffer(content, np.uint8).reshape(len(table), -1)
    return Digests(written.digests.kind, files, pixels), thumbnails


def _damaged(path: str, code: str) -> UserError:
    return UserError(
        f"{path} is missing or damaged. Restore it, or run the same `tputrain convert` again.",
        code=code,
    )


def _evaluation_sources(config: Config, source: Source) -> list[Source]:
    """Opens the run's evaluation split, and the validation and test splits that are not that."""
    if config.data.is_unlabelled:
        return []
    catalog = locate.find_catalog(config.data, download=False, earlier_manifest=source.manifest)
    opened = [source] if source.eval else []
    for name in EVAL_SPLITS:
        if name in catalog.stored_splits():
            other = sources.open_source(
                overrides.apply(config, {"eval.split": name}),
                train=False,
                download=False,
                earlier_manifest=source.manifest,
            )
            assert other.eval is not None
            if source.eval is None or other.eval.shards != source.eval.shards:
                opened.append(dataclasses.replace(source, eval=other.eval, format=other.format))
    return opened


def _is_among(images: Digests, others: Digests | None) -> np.ndarray:
    if others is None:
        return np.zeros(len(images.values), bool)
    is_match = np.isin(images.values, others.values)
    if images.pixels is not None and others.pixels is not None:
        is_match |= np.isin(images.pixels, others.pixels)
    return is_match


def _report(unlabelled: Unlabelled) -> None:
    num_held_out = unlabelled.selection.count(Use.HELD_OUT)
    num_labelled = unlabelled.selection.count(Use.HAS_LABEL)
    if not unlabelled.num_used:
        raise UserError(
            f"--unlabelled_dir adds no image: {num_labelled:,} are in the "
            f"training split, and {num_held_out:,} are evaluation images or their near-duplicates. "
            "Give other images, or leave the flag out.",
            code="no_unlabelled_images",
        )
    if num_held_out:
        errors.warn(
            f"Leaving out {num_held_out:,} of the unlabelled images. They are validation or test "
            "images, or near-duplicates of those.",
            code="unlabelled_evaluation_images",
        )
