"""`convert` from start to end. Each stage takes the table of images, and gives it back.

    inputs -> listing (readers, labels, checks) -> classes -> plan (examine, identity, corrections,
    group, split) -> write

Nothing is written until every image has been checked. It is safe to kill and to repeat.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from hparams.errors import UserError, printable, warn
from input_pipeline import manifest, pixel_range, text
from tpu_utils import storage
from tputrain.api.base import StrPaths
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion
from tputrain.data import class_names, decoders, images
from tputrain.data.convert import (
    beam,
    classes,
    corrections,
    doubts,
    identity,
    inputs,
    listing,
    plan,
    shards,
    split,
    summary,
    table,
    tasks,
    unlabelled,
    write,
)
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.plan import Labelled, Plan
from tputrain.data.convert.readers.sources import text_of
from tputrain.data.convert.table import Listing
from tputrain.data.convert.target import ShardFolder

_log = logging.getLogger(__name__)
_DEFAULTS = Convert()
# The flags that are applied after the listing, which `stamp` covers.
_LATE_FLAGS = (
    "split",
    "resplit",
    "seed",
    "max_side",
    "pixel_range",
    "bands",
    "transpose",
    "record_format",
    "num_shards",
    "group_column",
)


def convert(input_path: StrPaths, data_dir: str, options: Convert = _DEFAULTS) -> Conversion:
    request = dataclasses.replace(options, input=input_path, data_dir=data_dir)
    _check_flags(request)
    path = data_dir and storage.absolute(data_dir)
    folder = ShardFolder(path) if request.extend or not request.dry_run else None
    earlier = Earlier.to_extend(folder) if folder and request.extend else None
    with doubts.offering_commands(request):
        run = _runner(request)
        opened = inputs.open_all(request)
        if isinstance(run, beam.Runner):
            beam.check_opened(opened)
        labelled = _labelled(opened, request, earlier)
        if isinstance(run, beam.Runner):
            beam.check_listed(labelled.listing, opened)
        table.release_memory()
        if folder is None:
            return _dry_run(labelled, request, path)
        for line in labelled.listing.taken:
            _log.info("%s", printable(line))
        if earlier:
            earlier.warn_of_age()
            result = extend(plan.make(labelled, request, earlier, run), earlier, request, run)
        else:
            result = convert_listed(labelled, request, folder, run)
    if request.pixel_range and not result.pixel_range:
        warn(
            "--pixel_range was ignored. It scales images of more than 8 bits a channel, and the "
            "input has none.",
            code="unused_flag",
        )
    return result


def stamp(labelled: Labelled, request: Convert) -> str:
    """Changes when the files, their labels or the options do. It reads no image."""
    columns = ("file", "size", "modified", "labels", "split", "group", "weight", "skipped")
    decisions = [decision._replace(path="") for decision in labelled.decisions]
    flags = [getattr(request, name) for name in _LATE_FLAGS]
    settings = (labelled.classes, decisions, flags, decoders.MISSING)
    listed = labelled.listing.table
    return write.fingerprint(listed, np.ones(len(listed), bool), columns, settings)


def write_whole(
    planned: Plan, request: Convert, folder: ShardFolder, run: tasks.Runner = tasks.run_here
) -> Conversion:
    """Writes a plan into a folder, unless the folder holds it already."""
    found = planned.table
    is_kept = table.is_kept(found)
    encoding = write.encoding_of(planned, np.flatnonzero(is_kept), request.record_format == "raw")
    settings = (
        planned.classes,
        planned.shares,
        planned.options,
        encoding.raw_shape,
        request.seed,
        request.num_shards,
    )
    columns = ("file", "pixel_digest", "labels", "split", "group", "weight", "decision", "was")
    fingerprint = write.fingerprint(found, is_kept, columns, settings)

    is_whole = folder.is_whole()
    is_same = folder.fingerprints() <= {fingerprint} and not folder.is_extended()
    is_same_as_older = not request.overwrite and _is_older_form_of(planned, request, encoding)
    if not (is_same or is_same_as_older or request.overwrite):
        state = "a conversion" if is_whole else "an unfinished conversion"
        content = f"{state} of other images, or with other options"
        raise _taken(folder, content, can_extend=is_whole and _may_be_extension(planned, request))

    table.release_memory()
    by_split = write.rows_by_split(found, is_kept, request.seed)
    # Sizes are partly estimated, so a conversion that goes on keeps the counts that it began with.
    counts = folder.claim.get("summary", {}).get("shards") if is_same or is_same_as_older else None
    counts = counts or shards.counts(found, by_split, request.num_shards, encoding)
    result = summary.of_plan(planned, folder.path, counts)
    if is_same and "summary" in folder.claim:  # They are looked for only among new images.
        found_before = folder.claim["summary"].get("num_near_duplicates")
        result = dataclasses.replace(result, num_near_duplicates=found_before)
    if is_whole and (is_same or is_same_as_older) and not folder.has_staged_files():
        return dataclasses.replace(result, already_done=True)

    stored = {
        key: x for key, x in result.to_json().items() if key not in ("data_dir", "already_done")
    }
    claim = {
        "fingerprint": fingerprint,
        "stamp": stamp(planned.labelled, request),
        "summary": stored,
    }
    with folder.writing(claim, replaces=not is_same) as publish:
        written = write.all_records(planned, by_split, counts, encoding, folder, run)
        publish(dataclasses.replace(written, fingerprint=fingerprint))
    write.warn_of_missing_classes(written)
    return result


def extend(
    planned: Plan, earlier: Earlier, request: Convert, run: tasks.Runner = tasks.run_here
) -> Conversion:
    """Writes what a plan adds to a folder, and what it corrects there."""
    before, path = earlier.manifest, earlier.folder.path
    changes = write.changes(planned, earlier)
    if request.dry_run:
        is_shown = changes.is_added | ~table.is_kept(planned.table)
        taken = planned.labelled.listing.taken
        result = summary.of_dry_run(
            planned.labelled, planned.table.filter(is_shown), None, taken, path
        )
        return summary.with_changes(result, planned, changes, len(before.class_names))

    after = before
    if not changes.is_empty:
        after = write.next_part(planned, earlier, request, run)
        write.warn_of_missing_classes(after)
        if request.extend:
            backup = storage.join(path, manifest.name_before(after.parts))
            _log.info("To take this extension back, copy %s over %s.", backup, manifest.FILE_NAME)
    if after.outgrown != before.outgrown:
        change = "more classes" if after.class_names != before.class_names else "multi-label data"
        warn(
            f"{path} now has {change}. Runs from before are still scored on the images from "
            "before; to train on all, start a new run, with --init_from if you like.",
            code="classes_changed",
        )
    result = summary.of_plan(
        planned, path, {x: len(each.shards) for x, each in after.splits.items()}
    )
    result = summary.with_changes(result, planned, changes, len(before.class_names))
    return dataclasses.replace(
        result,
        classes=after.class_names,
        added_classes=after.class_names[len(before.class_names) :],
        pixel_range=(after.settings or earlier.settings).scale,
    )


def _check_flags(request: Convert) -> None:
    """Finds a mistyped value before the input is listed."""
    if request.split:
        split.parse(request.split)
    if request.encoding:
        text.codec(request.encoding)
    if request.pixel_range:
        pixel_range.parse(request.pixel_range)
    if request.bands:
        images.parse_bands(request.bands)
    if unlabelled.is_requested(request):
        with doubts.offering_commands(request):
            unlabelled.check_flags(request)
    if request.extend and request.overwrite:
        raise UserError(
            "--extend keeps a conversion, and --overwrite replaces it. Give one.",
            code="conflicting_flags",
        )


def _runner(request: Convert) -> tasks.Runner:
    return tasks.run_here if request.beam_options is None else beam.runner(request)


def _labelled(opened: Inputs, request: Convert, earlier: Earlier | None) -> Labelled:
    if unlabelled.is_requested(request):
        return unlabelled.read(opened, request)
    given = None
    names: set[str] = set()
    if request.class_names and request.class_names != "none":
        path = str(request.class_names)
        content = text_of(opened.file(path), path, request.encoding)
        given = class_names.parse(content, path, request.class_names_column)
        names = {*given.names, *(given.table.names if given.table else ())}
    known: Sequence[str] = earlier.manifest.class_names if earlier else ()

    decisions = corrections.read(opened, request)
    if earlier and not opened.all:  # There are only corrections.
        nothing = Listing(table.labelled(opened.images, None), {}, [])
        return Labelled(
            nothing, Classes(list(known), earlier.settings.labels), decisions, opened.stores
        )
    listed = listing.read(opened, request, decisions, names, known)
    numbered = classes.number(listed, given, request, known)
    if earlier:
        numbered = identity.classes_as_before(
            numbered, earlier, bool(given or listed.class_names), request
        )
    listed = dataclasses.replace(listed, table=numbered.applied_to(listed.table))
    if decoders.MISSING:  # Decoding finds the rest, such as a HEIC file that is named as a JPEG.
        rows = table.rows(listed.table.filter(table.is_kept(listed.table)))
        images.check_decoders(
            opened.stores.file(x) for x in rows if decoders.may_be_missing_for(x["file"])
        )
    return Labelled(listed, numbered, decisions, opened.stores)


def _dry_run(labelled: Labelled, request: Convert, path: str) -> Conversion:
    listed = labelled.listing.table
    not_read = {"pixel_digest": np.zeros(len(listed), np.uint64), "width": None}
    found = identity.as_new(table.with_columns(listed, **not_read))
    found, taken = corrections.apply(found, labelled.decisions, labelled.classes)
    shares = plan.shares_to_draw(found, request, None)
    if not shares:
        found = table.with_columns(found, split=split.stated(found).fill_null("train"))
        if plan.has_too_few_answers_to_score(found, request):
            found = split.without_validation(found)
    return summary.of_dry_run(labelled, found, shares, labelled.listing.taken + taken, path)


def convert_listed(
    labelled: Labelled, request: Convert, folder: ShardFolder, run: tasks.Runner
) -> Conversion:
    """Checks and writes the listed images, unless the folder holds them already."""
    if folder.is_extended() and not request.overwrite:
        raise _taken(folder, "a conversion that has been extended", can_extend=True)
    # The stamp spares a repeated command from reading the images. The fingerprint, which goes by
    # their pixels, recognises a copy of the input too.
    is_repeat = "stamp" in folder.claim and folder.claim["stamp"] == stamp(labelled, request)
    if is_repeat and folder.is_whole() and not (folder.is_extended() or folder.has_staged_files()):
        stored = folder.claim["summary"]
        return Conversion.from_json(stored | {"data_dir": folder.path, "already_done": True})
    if unlabelled.is_requested(request):
        planned = plan.without_labels(labelled, request, run)
    else:
        planned = plan.make(labelled, request, Earlier.if_any(folder), run)
    return write_whole(planned, request, folder, run)


def _is_older_form_of(planned: Plan, request: Convert, encoding: shards.Encoding) -> bool:
    """Whether the folder holds this plan in a format without a table, and so with another
    fingerprint. It may be damaged."""
    earlier = planned.earlier
    if earlier is None or earlier.has_table or earlier.folder.is_extended():
        return False
    changes = write.changes(planned, earlier)
    widths = table.kept(planned.table, "width")
    old_widths = earlier.column("width", planned.table).filter(table.is_kept(planned.table))
    stored = earlier.folder.claim.get("summary", {})
    return (
        not (changes.is_added.any() or changes.touches_records or changes.has_other_names)
        and stored.get("classes") == planned.classes.names
        and stored.get("pixel_range") == (planned.scaling.scale and list(planned.scaling.scale))
        and request.num_shards in (None, stored.get("shards", {}).get("train"))
        and encoding.raw_shape == earlier.manifest.raw_shape
        and bool((table.equals(widths, old_widths) | ~table.is_set(old_widths)).all())
        and not request.bands
        and _has_order_of(planned, earlier, request.seed)
    )


def _has_order_of(planned: Plan, earlier: Earlier, seed: int) -> bool:
    """An older folder does not store its seed, but the order of its records follows from it."""
    found = planned.table
    records = table.to_numpy(earlier.column("record", found))
    is_lost = table.equals(earlier.column("file", found), "")
    for name, rows in write.rows_by_split(found, table.is_kept(found), seed).items():
        expected = np.arange(len(rows)) // len(earlier.manifest.splits[name].shards)
        if not ((records[rows] == expected) | is_lost[rows]).all():
            return False
    return True


def _may_be_extension(planned: Plan, request: Convert) -> bool:
    """False if --extend would do nothing, or would ignore a --resplit that moves images."""
    if planned.earlier is None:
        return not unlabelled.is_requested(request)
    changes = write.changes(planned, planned.earlier)
    return not changes.is_empty and not (request.resplit and changes.is_removed.any())


def _taken(folder: ShardFolder, content: str, can_extend: bool) -> UserError:
    readings = []
    if can_extend:
        readings.append(Reading("To add the new images and corrections to it", extend=True))
    cause = f"{folder.taken(content)} --overwrite replaces it."
    return AmbiguousInput(cause, *readings, code="data_dir_not_empty")
