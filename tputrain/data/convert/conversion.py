"""From a listing to a new folder of shards: check, split, write."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterable

from hparams.errors import UserError, abbreviate, warn
from input_pipeline import manifest
from input_pipeline.pixel_range import PixelRange
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data import decoders
from tputrain.data.convert import advice, parts, shards, splits, survey
from tputrain.data.convert.classes import Classes, as_number
from tputrain.data.convert.listing import Example, Listing
from tputrain.data.convert.survey import Item
from tputrain.data.convert.target import ShardFolder

_LEAST_WEIGHT = 2.0**-126  # Less is 0 as a float32.


def write_listing(
    listing: Listing,
    classes: Classes,
    shares: dict[str, float] | None,
    stated: PixelRange | None,
    input_path: str,
    target: ShardFolder,
    options: Convert = Convert(),  # noqa: B008
    placing: splits.Placing | None = None,
    infers_range: bool = True,
) -> Conversion:
    if (is_extended := target.is_extended()) and not options.overwrite:
        raise _taken(target, "a conversion that has been extended", whole=True)
    is_raw = options.record_format == "raw"
    settings = (
        *(classes.names, shares, options.num_shards, options.max_side, options.seed),
        *(stated or ()),
        *["raw"] * is_raw,
        *_unusual_ids(classes),
    )
    # The stamp spares a repeated command from reading the images; the fingerprint, which
    # goes by their content, recognises a copy of the input too.
    stamp = stamp_of(listing, settings)
    whole = target.is_whole() and not is_extended
    is_done = whole and not target.has_staged_files()
    if is_done and target.claim.get("stamp") == stamp and not _lacked_a_decoder(target):
        return Conversion.from_json(
            {**target.claim["summary"], "data_dir": target.path, "already_done": True}
        )

    checked = parts.check(listing, input_path, options.max_side, stated, infers_range)
    items = checked.items
    fingerprint = _hash(settings, ((_facts(item.example), item.digest) for item in items))
    replaces = is_extended or not target.fingerprints() <= {fingerprint}
    if replaces and not options.overwrite:
        state = "a conversion" if whole else "an unfinished conversion"
        raise _taken(target, f"{state} of other images, or with other options", whole)
    is_done &= not replaces
    form = shards.Form(options.max_side, shards.raw_shape(items) if is_raw else None)
    members = splits.assign(items, classes, shares, options.seed, placing)
    splits.check_filled(members, shares or {}, classes)
    _check_weights(members["train"].unordered() if "train" in members else (), classes)
    # Sizes are partly estimated, so a resumed run keeps the counts that it began with.
    counts = not replaces and target.claim.get("summary", {}).get("shards")
    summary: dict = {
        "classes": classes.names,
        "splits": {name: len(split) for name, split in members.items()},
        "shards": counts or shards.counts(members, options.num_shards, form),
        "skipped": parts.reported(checked.skipped),
        "duplicates": survey.crossing_duplicates(items, keep_splits=not shares),
        "pixel_range": list(checked.scale) if checked.scale else None,
        "split_drawn": len(shares or ()) > 1 or None,
    }
    result = Conversion(data_dir=target.path, **summary, already_done=is_done)
    if is_done:
        return result
    kept = manifest.Settings(
        shares,
        options.max_side,
        result.pixel_range,
        checked.scales_uint8,
        stores_groups=True,
        labels=parts.spellings(classes),
    )
    claim = {"fingerprint": fingerprint, "stamp": stamp, "summary": summary}
    with target.writing(claim, replaces) as publish:
        written, digests = parts.write(members, result.shards, classes, form, target)
        written = dataclasses.replace(
            parts.with_digests(written, digests, checked.kind, target),
            fingerprint=fingerprint,
            pixel_range=checked.kept_range,
            settings=kept,
        )
        publish(written)
    parts.warn_of_missing_classes(written)
    return result


def _unusual_ids(classes: Classes) -> list[tuple[str, int]]:
    """What --first_id or a table's keys made of the labels. The others' ids follow from the names,
    and are left out so that earlier versions' conversions are still recognised."""
    places = {name: class_id for class_id, name in enumerate(classes.names)}
    usual = places.get if classes.ids.keys() <= places.keys() else as_number
    return sorted(pair for pair in classes.ids.items() if usual(pair[0]) != pair[1])


def _lacked_a_decoder(target: ShardFolder) -> bool:
    """Earlier versions skipped such files, which may be readable by now."""
    advice_given = {decoder.advice for decoder in decoders.OPTIONAL}
    return any(entry["reason"] in advice_given for entry in target.claim["summary"]["skipped"])


def _taken(target: ShardFolder, content: str, whole: bool) -> UserError:
    cause = f"{target.taken(content)} --overwrite replaces it."
    if whole:
        return advice.Mendable(
            f"{cause} --extend adds the new images to it:", code="data_dir_not_empty", extend=True
        )
    return UserError(cause, code="data_dir_not_empty")


def stamp_of(listing: Listing, settings: tuple) -> str:
    """Changes when the settings or the files do. It reads no file."""
    rows = ((_facts(e), e.file.size, e.file.modified) for e in listing.examples)
    # Earlier versions skipped these where the decoder was missing, so their stamps must differ.
    if any(e.file.name.lower().endswith((".heic", ".heif", ".avif")) for e in listing.examples):
        settings = (*settings, "decoded")
    return _hash((settings, listing.skipped), rows)


def _facts(example: Example) -> tuple:
    return example.file.name, example.labels, example.split, example.weight, example.group


def _hash(settings: tuple, rows: Iterable[tuple]) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for row in rows:
        digest.update(ascii(row).encode())
    return digest.hexdigest()


def _check_weights(train: Iterable[Item], classes: Classes) -> None:
    present: set[int] = set()
    weighted: set[int] = set()
    for labels, counts in {(i.example.labels, i.example.weight >= _LEAST_WEIGHT) for i in train}:
        present.update(class_ids := classes.of(labels))
        weighted.update(class_ids if counts else ())
    if present and not weighted:
        raise UserError(
            "Every training image has the weight 0, so nothing would be learnt. Give weights "
            "above 0, or leave the weights out.",
            code="zero_weights",
        )
    if idle := [classes.names[class_id] for class_id in sorted(present - weighted)]:
        warn(
            f"Every training image has the weight 0 in these classes: {abbreviate(idle)}.",
            code="zero_weights",
        )
