"""`convert --extend`: adds a part to a converted folder, and changes nothing that is there."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hparams.errors import UserError, abbreviate, printable, warn
from input_pipeline import manifest, pixel_range
from input_pipeline.manifest import Manifest, Outgrown, Settings, SplitEntry
from input_pipeline.pixel_range import PixelRange
from input_pipeline.split_names import SPLITS
from tpu_utils import storage
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data.convert import advice, dry_run, earlier_labels, parts, shards, splits, survey
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.listing import Examples, Listing
from tputrain.data.convert.parts import Checked
from tputrain.data.convert.splits import Members
from tputrain.data.convert.survey import Item, Items

_log = logging.getLogger(__name__)
_OVERSHOOT = 0.1  # Of the pixel range. Resampling takes values a little past its ends.


class _Plan(NamedTuple):
    new: Sequence[Item]
    members: Members
    shares: dict[str, float] | None
    form: shards.Form


def extend(
    earlier: Earlier,
    listing: Listing,
    classes: Classes,
    stated: PixelRange | None,
    input_path: str,
    options: Convert,
) -> Conversion:
    """`classes` begin with the folder's. Images that the folder has are passed over."""
    earlier.warn_of_age()
    is_named = bool(options.class_names or listing.class_names)
    if options.class_names and options.first_id is None:
        earlier_labels.check_first_id(classes, earlier)
    classes = earlier_labels.as_before(classes, earlier, is_named)
    checked = check(earlier, listing, stated, input_path, options)
    earlier_labels.check_changes(earlier, checked.items, classes)
    if options.dry_run:
        return _preview(earlier, listing, checked, classes, options)
    done = add(earlier, checked, classes, options)
    if done.added:
        kept = storage.join(done.data_dir, manifest.name_before(earlier.manifest.parts + 1))
        _log.info("To take this extension back, copy %s over %s.", kept, manifest.FILE_NAME)
    return done


def check(
    earlier: Earlier, listing: Listing, stated: PixelRange | None, input_path: str, options: Convert
) -> Checked:
    """Checks the images, on the folder's pixel scale."""
    kept, path = earlier.settings, earlier.target.path
    ends = earlier.manifest.pixel_range if listing.examples[0].array is None else kept.scale
    scale = (ends[0], ends[1]) if ends else None
    if stated and scale and stated != scale:
        raise UserError(
            f"{path} has --pixel_range={scale[0]:.10g},{scale[1]:.10g}, and a data set takes one. "
            "Leave the flag out, or convert all the images into a new folder.",
            code="pixel_range_mismatch",
        )
    if options.record_format == "raw" and not earlier.manifest.raw_shape:
        raise UserError(
            f"{path} holds encoded images. Leave out --record_format=raw.",
            code="record_format_mismatch",
        )
    if parts.is_uint8(listing) and not kept.scales_uint8:
        scale = None
    checked = parts.check(listing, input_path, options.max_side or kept.max_side, stated or scale)
    return dataclasses.replace(checked, stated=bool(stated))


def add(earlier: Earlier, checked: Checked, classes: Classes, options: Convert) -> Conversion:
    target, before = earlier.target, earlier.manifest
    new, members, shares, form = _plan(earlier, checked, classes, options)
    after = before
    if new:
        counts = shards.counts(members, options.num_shards, form)
        with target.extending(before) as publish:
            part, digests = parts.write(members, counts, classes, form, target, before.parts + 1)
            settings = _settings(earlier, checked, classes, form)
            after = dataclasses.replace(
                _joined(before, part),
                settings=settings,
                pixel_range=before.pixel_range or checked.kept_range,
            )
            publish(_with_digests(after, earlier, digests, checked.kind))
        parts.warn_of_missing_classes(after)
        if after.outgrown != before.outgrown:
            has_new_classes = after.class_names != before.class_names
            change = "more classes" if has_new_classes else "multi-label data"
            warn(
                f"{target.path} now has {change}. Runs from before are still scored on the images "
                "from before; to train on all, start a new run, with --init_from if you like.",
                code="classes_changed",
            )
    return Conversion(
        data_dir=target.path,
        classes=after.class_names,
        splits={name: _size(split) for name, split in after.splits.items()},
        shards={name: len(split.shards) for name, split in after.splits.items()},
        skipped=parts.reported(checked.skipped),
        duplicates=survey.crossing_duplicates(new, keep_splits=not shares),
        already_done=not new,
        pixel_range=(after.settings or earlier.settings).scale,
        split_drawn=len(shares or ()) > 1 or None,
        added={name: len(items) for name, items in members.items()},
        added_classes=after.class_names[len(before.class_names) :],
    )


def _plan(earlier: Earlier, checked: Checked, classes: Classes, options: Convert) -> _Plan:
    new = Items(item for item in checked.items if not earlier.matches(item))
    form = shards.Form(options.max_side or earlier.settings.max_side, earlier.manifest.raw_shape)
    if not new:
        return _Plan(new, {}, None, form)
    _check_range(new, checked, earlier.target.path)
    if form.raw_shape:
        shards.raw_shape(new, form.raw_shape)
    shares = _shares(earlier, new, options)
    members = _assign(earlier, checked.items, new, classes, shares, options.seed)
    return _Plan(new, members, shares, form)


def _preview(
    earlier: Earlier, listing: Listing, checked: Checked, classes: Classes, options: Convert
) -> Conversion:
    """The dry run is of the new images alone, each in the split that it would get."""
    examples = Examples(
        item.example._replace(split=split)
        for split, items in _plan(earlier, checked, classes, options).members.items()
        for item in items
    )
    new = dataclasses.replace(listing, examples=examples, skipped=checked.skipped)
    found = dry_run.result(new, classes, None, earlier.target.path)
    gained = classes.names[len(earlier.manifest.class_names) :]
    return dataclasses.replace(found, added=found.splits, added_classes=gained)


def _check_range(new: Sequence[Item], checked: Checked, path: str) -> None:
    """Not a warning, since clipped images would spoil a folder that is in use."""
    if checked.stated or not checked.scale:
        return
    low, high = checked.scale
    slack = (high - low) * _OVERSHOOT
    for item in new:
        array = item.example.array
        is_scaled = array is not None and (array.dtype != "uint8" or checked.scales_uint8)
        levels = (
            pixel_range.measure(array) if array is not None and is_scaled else item.image.levels
        )
        if levels and (levels.bright > high + slack or levels.dark < low - slack):
            raise advice.Mendable(
                f"{printable(item.example.file.name)} has {levels}, and {path} takes {low:.10g} "
                f"for black and {high:.10g} for white. Convert all the images into a new folder, "
                "or state that range to have the new ones clipped to it:",
                code="pixel_range_mismatch",
                pixel_range=f"{low!r},{high!r}",
            )


def _shares(earlier: Earlier, new: Sequence[Item], options: Convert) -> dict[str, float] | None:
    """None where the input's own splits are kept. A lone `train` is drawn from if it was before."""
    given = {item.example.split for item in new} - {None}
    is_drawn = given == {"train"} and (earlier.settings.shares or options.split)
    if given and not is_drawn and not options.resplit:
        if options.split:
            raise splits.ignored(options.split, [name for name in SPLITS if name in given])
        return None
    return splits.parse(options.split) if options.split else earlier.shares


def _assign(
    earlier: Earlier,
    items: Sequence[Item],
    new: Sequence[Item],
    classes: Classes,
    shares: dict[str, float] | None,
    seed: int,
) -> Members:
    groups = earlier.group_splits(items)
    is_grouped = 2 * sum(bool(record.group) for record in earlier.records) > len(earlier.records)
    if shares and is_grouped and not any(item.example.group for item in new):
        warn(
            f"The images in {earlier.target.path} have groups, and the new ones have none, so a "
            "group may now cross splits. If they have groups, take this extension back, and give "
            "--group_column or --group_from.",
            code="missing_groups",
        )

    def placing(unit: list[Item]) -> str | None:
        """With its group, or else with its namesake, which it may be a new version of."""
        homes = {split for i in unit for split in groups.get(printable(i.example.group), ())}
        homes = homes or {record.split for item in unit for record in earlier.namesakes(item)}
        return next((split for split in SPLITS if split in homes), None)

    # Going on from the earlier draw, even images that come one at a time reach every split.
    dealt = ((x.split, x.class_ids) for x in earlier.records) if shares == earlier.shares else ()
    members = splits.assign(new, classes, shares, seed, placing, dealt)
    crossing = {
        group
        for split, added in members.items()
        for item in added.unordered()
        if groups.get(group := printable(item.example.group), {split}) != {split}
    }
    if crossing:
        warn(
            "These groups have images in more than one split, so scores may flatter a model: "
            f"{abbreviate(sorted(crossing))}.",
            code="groups_cross_splits",
        )
    return members


def _settings(earlier: Earlier, checked: Checked, classes: Classes, form: shards.Form) -> Settings:
    kept = earlier.settings
    return dataclasses.replace(
        kept,
        max_side=form.max_side,
        scale=kept.scale or list(checked.scale or ()) or None,
        scales_uint8=kept.scales_uint8 or checked.scales_uint8,
        labels=kept.labels | parts.spellings(classes),
    )


def _joined(before: Manifest, part: Manifest) -> Manifest:
    nothing = SplitEntry([], [0] * len(part.class_names))
    joined = {}
    for name in dict.fromkeys([*before.splits, *part.splits]):
        old, new = (each.splits.get(name, nothing) for each in (before, part))
        pairs = itertools.zip_longest(old.class_counts, new.class_counts, fillvalue=0)
        joined[name] = SplitEntry(old.shards + new.shards, [a + b for a, b in pairs])
    outgrown = list(before.outgrown)
    if part.class_names != before.class_names or part.max_labels > 1 == before.max_labels:
        counts = {name: split.class_counts for name, split in before.splits.items()}
        outgrown.append(Outgrown(before.parts, before.max_labels, counts))
    sides = ([x.image_side] * sum(map(_size, x.splits.values())) for x in (before, part))
    # The fingerprint stays: without digests, runs know the earlier records by it.
    return dataclasses.replace(
        before,
        class_names=part.class_names,
        splits=joined,
        image_side=statistics.median_low(itertools.chain(*sides)),
        max_labels=max(before.max_labels, part.max_labels),
        parts=before.parts + 1,
        outgrown=outgrown,
    )


def _with_digests(
    after: Manifest, earlier: Earlier, added: Mapping[str, bytes], kind: str
) -> Manifest:
    if not (entry := earlier.manifest.digests):
        return after
    if kind != entry.kind:  # Only this folder knows which image is of which kind.
        kind = f"mixed {after.fingerprint[:16]}"
    return parts.with_digests(after, {**earlier.digests(), **added}, kind, earlier.target)


def _size(split: SplitEntry) -> int:
    return sum(shard.count for shard in split.shards)
