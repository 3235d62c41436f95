"""`open_source`, which turns a config into checked splits, and queries on their labels."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from hparams.config import Config
from hparams.errors import UserError
from input_pipeline.manifest import Manifest
from input_pipeline.source import RecordFormat, Shard, Source, Split, count
from input_pipeline.sources import findings as reading
from input_pipeline.sources import labels
from input_pipeline.sources.catalog import Catalog, RecordFile, Selection
from input_pipeline.sources.findings import Finding
from input_pipeline.sources.locate import find_catalog
from input_pipeline.sources.messages import warn_once
from input_pipeline.sources.scan import scan
from tpu_utils import progress, storage


def open_source(
    config: Config,
    *,
    train: bool = True,
    eval: bool = True,
    download: bool = True,
    earlier_manifest: Manifest | None = None,
) -> Source:
    """Opens the training split, the evaluation split, or both, and checks them.

    Reads only `config.data`, `config.train.split` and `config.eval.split`. With
    `earlier_manifest`, a converted folder is read as it was before later extensions.
    """
    catalog = find_catalog(config.data, download=download, earlier_manifest=earlier_manifest)
    # The dictionaries here are keyed by role: "train" or "eval".
    names = {"train": config.train.split or "train", "eval": config.eval.split or "eval"}
    _check_extension(catalog, train_split=names["train"] if train else None)

    selections = {}
    if train:
        selections["train"] = _require_split(catalog, names["train"])
    if eval:
        is_required = bool(config.eval.split) or not train
        selection = _select_eval_split(catalog, names["eval"], is_required)
        if selection:
            selections["eval"] = selection
    _warn_of_unused_keys(catalog, [names[role] for role in selections])

    # The user may state the training split's size, to save the time of counting its records.
    stated_sizes = {"train": catalog.split_config(names["train"]).num_images, "eval": None}
    findings = {
        role: _check_files(catalog, selection, stated_sizes[role])
        for role, selection in selections.items()
    }
    format, class_names = _check_labels(catalog, list(itertools.chain(*findings.values())))
    catalog.announce(format, class_names)

    splits = {
        role: _build_split(
            catalog, selection, findings[role], stated_sizes[role], format, len(class_names)
        )
        for role, selection in selections.items()
    }
    if "train" in splits:
        splits["train"] = dataclasses.replace(splits["train"], even_shares=config.data.even_shares)
    if "train" in splits and "eval" in splits:
        _warn_of_overlap(splits["train"], splits["eval"])
    return Source(
        format=format,
        class_names=class_names,
        train=splits.get("train"),
        eval=splits.get("eval"),
        image_side=catalog.image_side,
        folder=catalog.folder,
        pixel_range=catalog.pixel_range,
        bands=catalog.bands,
        manifest=catalog.manifest,
    )


def class_counts(source: Source, split: Split) -> tuple[int, ...]:
    """Returns the number of records of each class. Reads the split, if that is not known yet."""
    if split.class_counts is not None:
        return split.class_counts
    advice = "Run `tputrain inspect` on the data."
    findings = []
    for shard in progress.bar("Counting", None, "shard", iterable=split.shards, delay=2):
        file = RecordFile(shard.path, part=shard.records if split.counted else None)
        finding = Finding(file, storage.size(shard.path), scan(shard.path, source.format))
        # A file may be damaged after the records that this split uses. That does no harm, so
        # damage is an error only if one of the split's own records is missing.
        is_complete = split.counted and len(finding.scanned_records) >= len(shard.records)
        if finding.damage and not is_complete:
            raise UserError(f"{finding.damage} {advice}", code="damaged_shard")
        label_problem = labels.first_bad_label(finding, source.format, source.num_classes)
        if label_problem:
            raise UserError(f"{label_problem} {advice}", code="bad_label")
        findings.append(finding)
    return labels.count_classes(findings, source.format.label_offset, source.num_classes)


def shard_labels(source: Source, split: Split, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Returns a shard's class ids, and for each the index in the file of the record that has it.

    Reads the file, if the labels are not known yet.
    """
    if split.labels is not None:
        stored_labels, record_indexes = split.labels[shard.path]
    else:
        result = scan(shard.path, source.format)
        stored_labels = result.labels
        record_indexes = result.record_indexes
    is_in_shard = np.isin(record_indexes, shard.records)
    return stored_labels[is_in_shard] - source.format.label_offset, record_indexes[is_in_shard]


def overlap(one: Split, other: Split) -> int:
    """Returns the number of records that are in both splits."""
    other_ranges: dict[str, list[range]] = {}
    for shard in other.shards:
        other_ranges.setdefault(shard.path, []).append(shard.records)
    num_shared = 0
    for shard in one.shards:
        for other_range in other_ranges.get(shard.path, []):
            start = max(shard.records.start, other_range.start)
            stop = min(shard.records.stop, other_range.stop)
            num_shared += max(stop - start, 0)
    return num_shared


def _check_extension(catalog: Catalog, train_split: str | None) -> None:
    """Handles a folder that was extended with images which do not fit the run's classes.

    Evaluation uses the old images, with a warning. Training does so only if the user names them.
    """
    if not catalog.extension_note:
        return
    if train_split and not catalog.split_config(train_split).files:
        raise UserError(
            f"{catalog.extension_note} Train on it in a new --model_dir (--init_from starts from "
            "this run's weights). To continue with only the earlier images, add "
            "--hparam_str='data.splits.train.files=train*'.",
            code="data_extended",
        )
    warn_once(
        f"{catalog.extension_note} Only the earlier images are used, with the labels that they had "
        "then.",
        code="data_extended",
    )


def _require_split(catalog: Catalog, name: str) -> Selection:
    selection = catalog.select(name)
    if selection is None:
        raise UserError(catalog.no_such_split(name).message, code="no_such_split")
    return selection


def _select_eval_split(catalog: Catalog, name: str, is_required: bool) -> Selection | None:
    if is_required:
        return _require_split(catalog, name)
    selection = catalog.select(name)
    if selection is None and catalog.split_config(name).files:
        warn_once(catalog.no_such_split(name).message, code="no_eval_split")
    return selection


def _warn_of_unused_keys(catalog: Catalog, split_names: Iterable[str]) -> None:
    for name in split_names:
        for key in catalog.unused_split_keys:
            if getattr(catalog.split_config(name), key):
                warn_once(
                    f"data.splits.{name}.{key} has no effect on this kind of data.",
                    code="unused_key",
                )
    if catalog.data.splits.eval.num_images:
        warn_once(
            "data.splits.eval.num_images has no effect: evaluation always counts its records.",
            code="unused_key",
        )


def _warn_of_overlap(train: Split, eval: Split) -> None:
    num_shared = overlap(train, eval)
    if num_shared:
        warn_once(
            f"The splits {train.name} and {eval.name} share {num_shared} records, so the scores "
            "will be higher than on new images.",
            code="overlapping_splits",
        )


def _check_files(catalog: Catalog, selection: Selection, stated_size: int | None) -> list[Finding]:
    """Checks a split's files, and reads them if that is necessary or cheap.

    A damaged file is an error, unless `data.skip_damaged` is set.
    """
    findings = reading.stat_files(selection.files)
    if catalog.data.skip_damaged:
        findings = reading.read(findings, catalog)
        _warn_of_skipped_records(catalog, selection, findings)
        return findings

    # A wrong file size already shows damage. Read only that file, to say where the damage is.
    visibly_damaged = [finding for finding in findings if finding.damage]
    _raise_if_damaged(reading.read(visibly_damaged[:1], catalog))

    if not stated_size and (reading.is_quick(findings) or catalog.needs_scan):
        findings = reading.read(findings, catalog)
    elif catalog.needs_scan:
        findings = reading.read_sample(findings, catalog)
    _raise_if_damaged(findings)
    return findings


def _raise_if_damaged(findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.damage:
            raise UserError(
                f"{finding.damage} {reading.RESTORE} `tputrain inspect` lists all damaged shards.",
                code="damaged_shard",
            )


def _warn_of_skipped_records(
    catalog: Catalog, selection: Selection, findings: Sequence[Finding]
) -> None:
    """Warns about each damaged file, and raises an error if no record is left."""
    for finding in findings:
        if finding.damage:
            warn_once(
                f"{finding.damage} {finding.cost(catalog.format)}", code="skipped_damaged_records"
            )
    if not any(finding.shard.records for finding in findings):
        raise UserError(
            f"No record of the {selection.name} split is readable. Restore its files.",
            code="no_readable_records",
        )


def _check_labels(
    catalog: Catalog, findings: Sequence[Finding]
) -> tuple[RecordFormat, tuple[str, ...]]:
    """Returns the record format and the class names, after checking every label that was read."""
    format, class_names = labels.resolve_format_and_classes(catalog, findings)
    for finding in findings:
        label_problem = labels.first_bad_label(finding, format, len(class_names))
        if label_problem:
            raise UserError(f"{label_problem} {labels.bad_label_advice(catalog)}", code="bad_label")
    return format, class_names


def _build_split(
    catalog: Catalog,
    selection: Selection,
    findings: Sequence[Finding],
    stated_size: int | None,
    format: RecordFormat,
    num_classes: int,
) -> Split:
    """Makes a `Split` of the readable records. `stated_size` is the user's `num_images`."""
    catalog_has_counts = all(file.count is not None for file in selection.files)
    if stated_size and not catalog_has_counts and not catalog.data.skip_damaged:
        return Split(selection.name, _estimate_shards(findings, stated_size), counted=False)

    shards = tuple(finding.shard for finding in findings if finding.shard.records)
    if not shards:
        raise UserError(
            f"The {selection.name} split of {catalog.folder} has no records. Check "
            "--data_dir, or use another split.",
            code="empty_split",
        )
    if stated_size and stated_size != count(shards):
        warn_once(
            f"The {selection.name} split has {count(shards)} records, so its "
            f"num_images={stated_size} is not used.",
            code="unused_key",
        )

    counts = selection.class_counts
    labels_by_path = None
    if all(finding.is_read for finding in findings):
        counts = labels.count_classes(findings, format.label_offset, num_classes)
        labels_by_path = {finding.file.path: finding.labels() for finding in findings}
    split = Split(selection.name, shards, counts, labels=labels_by_path)
    if any(finding.damage for finding in findings):
        return split  # The catalog's own sharding would include the skipped records.
    return catalog.with_host_sharding(split, selection)


def _estimate_shards(findings: Sequence[Finding], num_records: int) -> tuple[Shard, ...]:
    """Divides `num_records` among the files in proportion to their sizes, with at least 1 each."""
    num_extra = num_records - len(findings)
    if num_extra < 0:
        raise UserError(
            f"num_images={num_records} is fewer than the split's {len(findings)} files. Correct "
            "it, or leave it out to have the records counted.",
            code="bad_config_value",
        )
    sizes = [finding.size or 0 for finding in findings]
    total_bytes = sum(sizes)
    shards = []
    bytes_before = 0
    for finding, size in zip(findings, sizes, strict=True):
        # Rounding the running total makes the counts add up exactly.
        start = num_extra * bytes_before // total_bytes
        stop = num_extra * (bytes_before + size) // total_bytes
        shards.append(Shard(finding.file.path, range(1 + stop - start), size))
        bytes_before += size
    return tuple(shards)
