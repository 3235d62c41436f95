"""Works out which class each stored label means, and checks that every label is valid.

A stored label is the integer in a record. Its class id is that minus the label offset, 0 or 1.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from hparams.config import DataConfig
from hparams.errors import OtherClasses, UserError
from input_pipeline.limits import MAX_CLASSES
from input_pipeline.manifest import LABEL_KEY
from input_pipeline.source import RecordFormat
from input_pipeline.sources import findings as reading
from input_pipeline.sources.catalog import Catalog
from input_pipeline.sources.findings import Finding
from input_pipeline.sources.layout import SYNSET_KEY
from input_pipeline.text import decode_text

# A record may have at least this many labels, if only a sample of a multi-label set was read.
_MAX_LABELS_IF_SAMPLED = 32


def resolve_format_and_classes(
    catalog: Catalog, findings: Sequence[Finding]
) -> tuple[RecordFormat, tuple[str, ...]]:
    """Returns the record format, with its label offset and `max_labels`, and the class names."""
    format = catalog.format
    if catalog.needs_scan:
        format = dataclasses.replace(format, max_labels=_max_labels(catalog.data, findings))
    if catalog.class_names is not None:
        return format, _class_names_from_catalog(catalog, catalog.class_names)
    offset = catalog.data.label_offset
    if offset is None:
        offset = _detect_label_offset(catalog, findings)
    class_names = _class_names_from_records(catalog, findings, offset)
    return dataclasses.replace(format, label_offset=offset), class_names


def first_bad_label(finding: Finding, format: RecordFormat, num_classes: int) -> str | None:
    """Describes a file's first label that is out of range or missing. None if there is none."""
    labels, record_indexes = finding.labels()
    min_label = format.label_offset
    max_label = format.label_offset + num_classes - 1
    path = finding.file.path
    out_of_range = np.flatnonzero((labels < min_label) | (labels > max_label))
    if out_of_range.size:
        first = out_of_range[0]
        return (
            f"Record {record_indexes[first]} of {path} has the label {labels[first]}, but the "
            f"labels of {num_classes} classes must be {min_label} to {max_label}."
        )
    if format.max_labels == 1:  # In multi-label data, a record may have no label.
        unlabelled = np.setdiff1d(finding.scanned_records, record_indexes)
        if unlabelled.size:
            return f"Record {int(unlabelled[0])} of {path} has no {format.label_key}."
    return None


def bad_label_advice(catalog: Catalog) -> str:
    """Returns the advice that goes with a bad label."""
    if catalog.class_names is None:
        return (
            "Correct the records, or set data.num_classes and data.label_offset in --hparam_str "
            "to fit the labels."
        )
    return "Make the data again, or choose a split that is labelled."


def count_classes(findings: Sequence[Finding], offset: int, num_classes: int) -> tuple[int, ...]:
    """Returns the number of labels of each class. Labels that are out of range are ignored."""
    class_ids = _all_labels(findings) - offset
    class_ids = class_ids[(class_ids >= 0) & (class_ids < num_classes)]
    return tuple(np.bincount(class_ids, minlength=num_classes).tolist())


def _all_labels(findings: Sequence[Finding]) -> np.ndarray:
    return np.concatenate([finding.labels()[0] for finding in findings])


def _max_labels(data: DataConfig, findings: Sequence[Finding]) -> int:
    """Returns the length to which each record's labels are padded. It is 1 for single labels."""
    max_seen = 0
    for finding in findings:
        _, record_indexes = finding.labels()
        max_seen = max(max_seen, int(np.bincount(record_indexes, minlength=1).max()))
    if max_seen <= 1 and not data.multiclass:
        return 1
    if all(finding.is_read for finding in findings):
        return max(max_seen, 2)
    return max(2 * max_seen, _MAX_LABELS_IF_SAMPLED)


# Class names.


def _configured_num_classes(data: DataConfig) -> int | None:
    """Returns the number of classes from `data.class_names` or `data.num_classes`, if set."""
    if not data.class_names:
        return data.num_classes
    num_names = len(data.class_names)
    if data.num_classes not in (None, num_names):
        raise UserError(
            f"There are {num_names} class names, but data.num_classes is {data.num_classes}. "
            f"Set data.num_classes={num_names} in --hparam_str, or leave that key out.",
            code="num_classes_mismatch",
        )
    return num_names


def _class_names_from_catalog(catalog: Catalog, stored_names: tuple[str, ...]) -> tuple[str, ...]:
    """Checks the names in a manifest or in TFDS against the config, and returns those to use."""
    configured_names = catalog.data.class_names
    num_classes = _configured_num_classes(catalog.data)
    num_stored = len(stored_names)
    if num_classes not in (None, num_stored):
        if configured_names:
            raise OtherClasses(
                f"There are {num_stored} classes in {catalog.folder}, but {num_classes}"
            )
        raise UserError(
            f"{catalog.folder} has {num_stored} classes, not {num_classes}. Set "
            f"data.num_classes={num_stored}, or use --dataset_cfg=auto.",
            code="num_classes_mismatch",
        )
    if not configured_names:
        return stored_names

    # The config may give names to classes that are only numbered, "0", "1" and so on. But if it
    # has one of those numbers at another position, it may have meant to reorder them.
    is_numbered = stored_names == tuple(str(index) for index in range(num_stored))
    configured_set = set(configured_names)
    for index, (stored, configured) in enumerate(zip(stored_names, configured_names, strict=True)):
        may_rename = is_numbered and (stored not in configured_set or catalog.data.guess_labels)
        if stored != configured and not may_rename:
            raise _class_mismatch_error(catalog, index, stored, configured)
    return configured_names


def _class_names_from_records(
    catalog: Catalog, findings: Sequence[Finding], offset: int
) -> tuple[str, ...]:
    """Returns the config's names if it has any, else the names in the records, else numbers."""
    num_classes = _configured_num_classes(catalog.data)
    if num_classes is None:
        class_ids = _all_labels(findings) - offset
        num_classes = int(class_ids[class_ids < MAX_CLASSES].max(initial=0)) + 1
    name_by_id = {
        label - offset: name
        for label, name in _names_by_label(catalog, findings).items()
        if 0 <= label - offset < num_classes
    }

    configured_names = catalog.data.class_names
    if configured_names:
        _check_names_match(catalog, configured_names, name_by_id)
        return configured_names

    names = [str(class_id) for class_id in range(num_classes)]
    name_counts = collections.Counter(name_by_id.values())
    for class_id, name in name_by_id.items():
        # Names must be unique, and ImageNet has two classes named crane.
        names[class_id] = name if name_counts[name] == 1 else _with_class_id(name, class_id)
    return tuple(names)


def _with_class_id(name: str, class_id: int) -> str:
    return f"{name} ({class_id})"


def _check_names_match(
    catalog: Catalog, configured_names: tuple[str, ...], name_by_id: dict[int, str]
) -> None:
    """Raises an error if the records give a class another name than the config does."""
    has_synsets = catalog.class_name_key == SYNSET_KEY
    if has_synsets and set(configured_names).isdisjoint(name_by_id.values()):
        return  # The config has words where the records have WordNet ids.
    for class_id, stored in name_by_id.items():
        configured = configured_names[class_id]
        if "\ufffd" in configured:
            continue  # Older runs stored this character in place of bytes that were not UTF-8.
        if configured not in (stored, _with_class_id(stored, class_id)):
            raise _class_mismatch_error(catalog, class_id, stored, configured)


def _class_mismatch_error(catalog: Catalog, index: int, stored: str, configured: str) -> UserError:
    return OtherClasses(f"Class {index} is {stored!r} in {catalog.folder}, but {configured!r}")


def _names_by_label(catalog: Catalog, findings: Sequence[Finding]) -> dict[int, str]:
    """Returns the class name that the records give to each stored label. They must all agree."""
    occurrences = []
    for finding in findings:
        if finding.scan:
            for raw_name, label in finding.scan.named_labels:
                if raw_name:
                    occurrences.append((raw_name, label, finding.file.path))
    raw_names = {raw_name for raw_name, _, _ in occurrences}
    decoded = {raw_name: decode_text(raw_name, catalog.data.encoding) for raw_name in raw_names}

    names: dict[int, str] = {}
    first_paths: dict[int, str] = {}
    for raw_name, label, path in occurrences:
        name = decoded[raw_name]
        if label not in names:
            names[label] = name
            first_paths[label] = path
        elif names[label] != name:
            raise UserError(
                f"The label {label} means {names[label]!r} in {first_paths[label]}, but {name!r} "
                f"in {path}. Write all the records with one list of classes.",
                code="conflicting_class_names",
            )
    return names


# The label offset.


def _detect_label_offset(catalog: Catalog, findings: Sequence[Finding]) -> int:
    """Returns 0 or 1, whichever the labels count from. Raises an error if both are possible."""
    num_classes = _configured_num_classes(catalog.data)
    names_by_label = _names_by_label(catalog, findings)
    if catalog.data.class_names:
        # If the records name their classes, the config's order of names gives the answer.
        class_ids = {name: index for index, name in enumerate(catalog.data.class_names)}
        offsets = {
            label - class_ids[name] for label, name in names_by_label.items() if name in class_ids
        }
        if offsets in ({0}, {1}):
            return offsets.pop()

    labels = _all_labels(findings)
    if 0 not in labels and num_classes not in labels:
        # Either label would decide it. The answer must not depend on which splits were opened.
        other_labels = _labels_of_other_splits(catalog, findings, reading.read_sample)
        labels = np.concatenate([labels, *other_labels])
    offset = _offset_from_labels(labels, catalog, has_names=bool(names_by_label))
    if offset is None:
        # The sample may have missed the first class or the last, so read everything.
        other_labels = _labels_of_other_splits(catalog, findings, reading.read)
        labels = np.concatenate([labels, *other_labels])
        offset = _offset_from_labels(labels, catalog, has_names=bool(names_by_label))
    if offset is None:
        raise UserError(
            f"The labels in {catalog.folder} run from {labels[labels >= 0].min()} to "
            f"{labels.max()}. In --hparam_str, set data.label_offset=1 if the labels count from "
            "1, or "
            "data.label_offset=0 if they count from 0 and class 0 has no image.",
            code="ambiguous_label_offset",
        )
    return offset


def _offset_from_labels(labels: np.ndarray, catalog: Catalog, has_names: bool) -> int | None:
    """Returns the offset that these stored labels imply, or None if it may be 0 or 1."""
    data = catalog.data
    num_classes = _configured_num_classes(data)
    labels = labels[labels >= 0]
    if not labels.size or labels.min() == 0:
        return 0
    # By convention ImageNet's label key counts from 1, but some add a background class 0.
    has_imagenet_key = catalog.format.label_key == LABEL_KEY
    if num_classes is None:
        return 1 if has_imagenet_key or has_names else None
    if labels.max() >= num_classes:
        return 1
    may_guess = data.guess_labels and labels.max() + 1 != num_classes
    if has_imagenet_key and (data.ds_name == "imagenet" or may_guess):
        return 1
    return None


def _labels_of_other_splits(
    catalog: Catalog,
    findings: Sequence[Finding],
    read: Callable[[Sequence[Finding], Catalog], list[Finding]],
) -> list[np.ndarray]:
    """Uses `read` on the catalog's files that are not in `findings`, and returns their labels."""
    known_files = {finding.file for finding in findings}
    labels = []
    for name in catalog.stored_splits():
        other_files = [file for file in catalog.stored_files(name) if file not in known_files]
        if other_files:
            labels.append(_all_labels(read(reading.stat_files(other_files), catalog)))
    return labels
