"""`open_source`: from a config to checked splits."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from hparams.config import Config
from hparams.errors import UserError
from input_pipeline.source import RecordFormat, Shard, Source, Split, count
from input_pipeline.sources import findings as reading
from input_pipeline.sources import labels
from input_pipeline.sources.catalog import Catalog, RecordFile, Selection, warn_once
from input_pipeline.sources.findings import Finding
from input_pipeline.sources.locate import find_catalog
from input_pipeline.sources.scan import scan
from tpu_utils import progress, storage


def open_source(
    config: Config, *, train: bool = True, eval: bool = True, download: bool = True
) -> Source:
    """Opens the training split, the evaluation split, or both, and checks them.

    Reads only `config.data`, `config.train.split` and `config.eval.split`.
    """
    catalog = find_catalog(config.data, download=download)
    names = {"train": config.train.split or "train", "eval": config.eval.split or "eval"}
    chosen = {}
    if catalog.outgrown:
        if train and not catalog.split_config(names["train"]).files:
            raise UserError(
                f"{catalog.outgrown} Train on it in a new --model_dir (--init_from starts from "
                "this run's weights). To go on with the images from before instead, add "
                "--hparam_str='data.splits.train.files=train*'.",
                code="data_extended",
            )
        warn_once(f"{catalog.outgrown} Only the images from before are used.", code="data_extended")
    if train:
        chosen["train"] = _required(catalog, names["train"])
    if eval and (config.eval.split or not train):
        chosen["eval"] = _required(catalog, names["eval"])
    elif eval and (selection := catalog.select("eval")):
        chosen["eval"] = selection
    elif eval and config.data.splits.eval.files:
        warn_once(catalog.no_such_split("eval"), code="no_eval_split")

    for name, key in itertools.product([names[role] for role in chosen], catalog.idle_split_keys):
        if getattr(catalog.split_config(name), key):
            warn_once(
                f"data.splits.{name}.{key} has no effect on this kind of data.", code="unused_key"
            )

    totals = {"train": catalog.split_config(names["train"]).num_images, "eval": None}
    if config.data.splits.eval.num_images:
        warn_once(
            "data.splits.eval.num_images has no effect: the split is counted.", code="unused_key"
        )
    found = {role: _examine(catalog, chosen[role], totals[role]) for role in chosen}
    findings = list(itertools.chain(*found.values()))
    format, class_names = labels.settle(catalog, findings)
    for finding in findings:
        if fault := labels.fault(finding, format, len(class_names)):
            raise UserError(f"{fault} {labels.fix(catalog)}", code="bad_label")
    catalog.announce(format, class_names)

    splits = {
        role: _split(catalog, chosen[role], found[role], totals[role], format, len(class_names))
        for role in chosen
    }
    if train:
        splits["train"] = dataclasses.replace(splits["train"], even_shares=config.data.even_shares)
    if len(splits) == 2 and (shared := overlap(splits["train"], splits["eval"])):
        warn_once(
            f"The splits {splits['train'].name} and {splits['eval'].name} share {shared} records, "
            "so the scores will flatter the model.",
            code="overlapping_splits",
        )
    return Source(
        format,
        class_names,
        splits.get("train"),
        splits.get("eval"),
        catalog.image_side,
        catalog.folder,
        catalog.pixel_range,
    )


def class_counts(source: Source, split: Split) -> tuple[int, ...]:
    """How many of a split's records have each class. Reads the split, if that is not known."""
    if split.class_counts is not None:
        return split.class_counts
    findings = []
    for shard in progress.bar("Counting", None, "shard", iterable=split.shards, delay=2):
        file = RecordFile(shard.path, part=shard.records if split.counted else None)
        finding = Finding(file, storage.size(shard.path), scan(shard.path, source.format))
        # Damage beyond the shard's records has been skipped already, or is another split's.
        damaged = not split.counted or len(finding.scanned) < len(shard.records)
        fault = labels.fault(finding, source.format, source.num_classes)
        advice = "Run `tputrain inspect` on the data."
        if damaged and finding.damage:
            raise UserError(f"{finding.damage} {advice}", code="damaged_shard")
        if fault:
            raise UserError(f"{fault} {advice}", code="bad_label")
        findings.append(finding)
    return labels.count_classes(findings, source.format.label_offset, source.num_classes)


def shard_labels(source: Source, split: Split, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The classes of some of a split's records, and the index in the file of the record that has
    each. Reads the file, if they are not known."""
    if split.labels is not None:
        stored, owners = split.labels[shard.path]
    else:
        found = scan(shard.path, source.format)
        stored, owners = found.labels, found.owners
    is_inside = np.isin(owners, shard.records)
    return stored[is_inside] - source.format.label_offset, owners[is_inside]


def overlap(one: Split, other: Split) -> int:
    """The number of records that are in both splits."""
    by_path: dict[str, list[range]] = {}
    for shard in other.shards:
        by_path.setdefault(shard.path, []).append(shard.records)
    return sum(
        len(range(max(shard.records.start, theirs.start), min(shard.records.stop, theirs.stop)))
        for shard in one.shards
        for theirs in by_path.get(shard.path, [])
    )


def _required(catalog: Catalog, name: str) -> Selection:
    if selection := catalog.select(name):
        return selection
    raise UserError(catalog.no_such_split(name), code="no_such_split")


def _examine(catalog: Catalog, selection: Selection, total: int | None) -> list[Finding]:
    """Reads as much of a split as is needed or cheap. Refuses damage, unless told to skip it."""
    findings = reading.look_for(selection.files)
    if catalog.data.skip_damaged:
        findings = reading.read(findings, catalog)
        _report_cost(catalog, selection, findings)
        return findings
    # What the sizes alone give away need not wait for a scan of the rest.
    _refuse_damage(reading.read([finding for finding in findings if finding.damage][:1], catalog))
    if not total and (reading.is_quick(findings) or catalog.needs_scan):
        findings = reading.read(findings, catalog)
    elif catalog.needs_scan:
        findings = reading.read_sample(findings, catalog)
    _refuse_damage(findings)
    return findings


def _refuse_damage(findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.damage:
            raise UserError(
                f"{finding.damage} {reading.RESTORE} `tputrain inspect` lists all damaged shards.",
                code="damaged_shard",
            )


def _report_cost(catalog: Catalog, selection: Selection, findings: Sequence[Finding]) -> None:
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


def _split(
    catalog: Catalog,
    selection: Selection,
    findings: Sequence[Finding],
    total: int | None,
    format: RecordFormat,
    num_classes: int,
) -> Split:
    is_stated = all(file.count is not None for file in selection.files)
    if total and not is_stated and not catalog.data.skip_damaged:
        return Split(selection.name, _estimated(findings, total), counted=False)
    shards = tuple(finding.shard for finding in findings if finding.shard.records)
    if not shards:
        raise UserError(
            f"The {selection.name} split of {catalog.folder} has no records.", code="empty_split"
        )
    if total and total != count(shards):
        warn_once(
            f"The {selection.name} split has {count(shards)} records, so its num_images={total} "
            "is not used.",
            code="unused_key",
        )
    counts, stored = selection.class_counts, None
    if all(finding.is_read for finding in findings):
        counts = labels.count_classes(findings, format.label_offset, num_classes)
        stored = {finding.file.path: finding.labels() for finding in findings}
    split = Split(selection.name, shards, counts, labels=stored)
    if any(finding.damage for finding in findings):
        return split
    return catalog.make_split(split, selection)


def _estimated(findings: Sequence[Finding], total: int) -> tuple[Shard, ...]:
    """Shares `total` records out by the files' sizes, at least one to each."""
    spare = total - len(findings)
    if spare < 0:
        raise UserError(
            f"num_images={total} is fewer than the split's {len(findings)} files.",
            code="bad_config_value",
        )
    sizes = [finding.size or 0 for finding in findings]
    ends = [spare * size // sum(sizes) for size in itertools.accumulate(sizes, initial=0)]
    return tuple(
        Shard(finding.file.path, range(1 + stop - start), size)
        for finding, size, (start, stop) in zip(
            findings, sizes, itertools.pairwise(ends), strict=True
        )
    )
