"""Which class each stored label means, and whether every label means one."""

from __future__ import annotations

import collections
import dataclasses
import functools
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
from input_pipeline.text import decode_names

_ROOM_FOR_LABELS = 32  # To a record, where most of a multi-label set has not been read.
_decode_once = functools.cache(decode_names)  # A run opens its data often, and should warn once.


def settle(catalog: Catalog, findings: Sequence[Finding]) -> tuple[RecordFormat, tuple[str, ...]]:
    """The records' complete format, and the class names."""
    format = catalog.format
    if catalog.needs_scan:
        format = dataclasses.replace(format, max_labels=_max_labels(catalog.data, findings))
    if catalog.class_names is not None:
        return format, _stated_names(catalog, catalog.class_names)
    offset = catalog.data.label_offset
    if offset is None:
        offset = _offset(catalog, findings)
    names = _found_names(catalog, findings, offset)
    return dataclasses.replace(format, label_offset=offset), names


def fault(finding: Finding, format: RecordFormat, num_classes: int) -> str | None:
    """What is wrong with a file's labels."""
    labels, owners = finding.labels()
    first, last = format.label_offset, format.label_offset + num_classes - 1
    path = finding.file.path
    if (wrong := np.flatnonzero((labels < first) | (labels > last))).size:
        return (
            f"Record {owners[wrong[0]]} of {path} has the label {labels[wrong[0]]}, but the "
            f"labels of {num_classes} classes must be {first} to {last}."
        )
    if format.max_labels == 1 and (bare := np.setdiff1d(finding.scanned, owners)).size:
        return f"Record {int(bare[0])} of {path} has no {format.label_key}."
    return None


def fix(catalog: Catalog) -> str:
    """What to do about a `fault`."""
    if catalog.class_names is None:
        return "Correct the records, or set data.num_classes and data.label_offset to fit them."
    return "Make the data again, or choose a split that is labelled."


def count_classes(findings: Sequence[Finding], offset: int, num_classes: int) -> tuple[int, ...]:
    labels = _all_labels(findings) - offset
    labels = labels[(labels >= 0) & (labels < num_classes)]
    return tuple(np.bincount(labels, minlength=num_classes).tolist())


def _all_labels(findings: Sequence[Finding]) -> np.ndarray:
    return np.concatenate([finding.labels()[0] for finding in findings])


def _max_labels(data: DataConfig, findings: Sequence[Finding]) -> int:
    most = max(int(np.bincount(finding.labels()[1], minlength=1).max()) for finding in findings)
    if most <= 1 and not data.multiclass:
        return 1
    if all(finding.is_read for finding in findings):
        return max(most, 2)
    return max(2 * most, _ROOM_FOR_LABELS)


def _asked_count(data: DataConfig) -> int | None:
    if data.class_names and data.num_classes not in (None, len(data.class_names)):
        raise UserError(
            f"There are {len(data.class_names)} class names, but data.num_classes is "
            f"{data.num_classes}. Set data.num_classes={len(data.class_names)}, or leave it out.",
            code="num_classes_mismatch",
        )
    return len(data.class_names) if data.class_names else data.num_classes


def _stated_names(catalog: Catalog, stated: tuple[str, ...]) -> tuple[str, ...]:
    asked, count = catalog.data.class_names, _asked_count(catalog.data)
    if count not in (None, len(stated)):
        if asked:
            raise OtherClasses(f"There are {len(stated)} classes in {catalog.folder}, but {count}")
        raise UserError(
            f"{catalog.folder} has {len(stated)} classes, not {count}. Set "
            f"data.num_classes={len(stated)}, or use --dataset_cfg=auto.",
            code="num_classes_mismatch",
        )
    if not asked:
        return stated
    is_numbered = stated == tuple(map(str, range(len(stated))))
    names = set(asked)
    for index, (name, expected) in enumerate(zip(stated, asked, strict=True)):
        # A mere number may be given a name, unless that number is the name of another class.
        may_rename = is_numbered and (name not in names or catalog.data.guess_labels)
        if name != expected and not may_rename:
            raise _other_class(catalog, index, name, expected)
    return asked


def _other_class(catalog: Catalog, index: int, name: str, expected: str) -> UserError:
    return OtherClasses(f"Class {index} is {name!r} in {catalog.folder}, but {expected!r}")


def _texts(catalog: Catalog, findings: Sequence[Finding]) -> dict[int, str]:
    """The class name that the records give to each stored label."""
    named = [(*pair, f.file.path) for f in findings if f.scan for pair in f.scan.texts if pair[0]]
    names = frozenset(name for name, _, _ in named)
    decoded = _decode_once(names, catalog.folder, catalog.data.encoding)
    texts: dict[int, tuple[str, str]] = {}
    for name, label, path in named:
        known, first_path = texts.setdefault(label, (decoded[name], path))
        if known != decoded[name]:
            raise UserError(
                f"The label {label} means {known!r} in {first_path}, but {decoded[name]!r} in "
                f"{path}. Write all the records with one list of classes.",
                code="conflicting_class_names",
            )
    return {label: text for label, (text, _) in texts.items()}


def _offset(catalog: Catalog, findings: Sequence[Finding]) -> int:
    data, count = catalog.data, _asked_count(catalog.data)
    texts = _texts(catalog, findings)
    if data.class_names:
        places = {name: index for index, name in enumerate(data.class_names)}
        offsets = {label - places[text] for label, text in texts.items() if text in places}
        if offsets in ({0}, {1}):
            return offsets.pop()
    labels = _all_labels(findings)
    if 0 not in labels and count not in labels:
        # The answer must not depend on which splits were asked for.
        elsewhere = _labels_elsewhere(catalog, findings, reading.read_sample)
        labels = np.concatenate([labels, *elsewhere])
    offset = _offset_of(labels, catalog, has_texts=bool(texts))
    if offset is None:  # The sample may have missed the first class or the last.
        labels = np.concatenate([labels, *_labels_elsewhere(catalog, findings, reading.read)])
        offset = _offset_of(labels, catalog, has_texts=bool(texts))
    if offset is None:
        raise UserError(
            f"The labels in {catalog.folder} run from {labels[labels >= 0].min()} to "
            f"{labels.max()}. Set data.label_offset=1 if they count from 1, or "
            "data.label_offset=0 if they count from 0 and class 0 has no image.",
            code="ambiguous_label_offset",
        )
    return offset


def _offset_of(labels: np.ndarray, catalog: Catalog, has_texts: bool) -> int | None:
    """None if the labels may count from 0 or from 1."""
    data, count = catalog.data, _asked_count(catalog.data)
    labels = labels[labels >= 0]
    if not labels.size or labels.min() == 0:
        return 0
    # ImageNet's key counts from 1 by custom, but some add a class 0 for the background.
    has_imagenet_key = catalog.format.label_key == LABEL_KEY
    if count is None:
        return 1 if has_imagenet_key or has_texts else None
    if labels.max() >= count:
        return 1
    may_guess = data.guess_labels and labels.max() + 1 != count
    if has_imagenet_key and (data.ds_name == "imagenet" or may_guess):
        return 1
    return None


def _labels_elsewhere(
    catalog: Catalog,
    findings: Sequence[Finding],
    read: Callable[[Sequence[Finding], Catalog], list[Finding]],
) -> list[np.ndarray]:
    seen, labels = {finding.file for finding in findings}, []
    for name in catalog.stored_splits():
        if others := [file for file in catalog.stored_files(name) if file not in seen]:
            labels.append(_all_labels(read(reading.look_for(others), catalog)))
    return labels


def _found_names(catalog: Catalog, findings: Sequence[Finding], offset: int) -> tuple[str, ...]:
    asked, count = catalog.data.class_names, _asked_count(catalog.data)
    if count is None:
        indexes = _all_labels(findings) - offset
        count = int(indexes[indexes < MAX_CLASSES].max(initial=0)) + 1
    texts = {label - offset: text for label, text in _texts(catalog, findings).items()}
    texts = {index: text for index, text in texts.items() if 0 <= index < count}
    if not asked:
        uses = collections.Counter(texts.values())  # ImageNet has two classes named crane.
        unique = {i: text if uses[text] == 1 else f"{text} ({i})" for i, text in texts.items()}
        return tuple(unique.get(index, str(index)) for index in range(count))
    if catalog.text_key == SYNSET_KEY and set(asked).isdisjoint(texts.values()):
        return asked  # Words in place of WordNet's ids.
    for index, text in texts.items():
        # Older runs saved U+FFFD for whatever was not UTF-8.
        if asked[index] not in (text, f"{text} ({index})") and "\ufffd" not in asked[index]:
            raise _other_class(catalog, index, text, asked[index])
    return asked
