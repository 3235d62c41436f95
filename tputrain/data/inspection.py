"""Goes through a data set and lists all that is wrong with it, for `inspect` and `preflight`."""

from __future__ import annotations

import collections
import hashlib
import itertools
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from hparams.config import Config
from hparams.errors import UserError, abbreviate
from input_pipeline import limits
from input_pipeline.decode import decode
from input_pipeline.source import RecordFormat
from input_pipeline.sources import findings as reading
from input_pipeline.sources import labels, layout
from input_pipeline.sources.catalog import Catalog, RecordFile, Selection
from input_pipeline.sources.findings import Finding
from input_pipeline.sources.locate import find_catalog
from input_pipeline.sources.scan import Visitor
from tpu_utils import buckets, storage
from tputrain.api.results import Inspection, Problem, SplitDetails

_SAMPLED_IMAGES_PER_FILE = 64
_MIN_EXPECTED_LABEL_CHANGES = 20  # With fewer, a shuffled split could look sorted by chance.
_decode_in_graph = tf.function(decode, [tf.TensorSpec([], tf.string)], autograph=False)


class _Size(NamedTuple):
    width: int
    height: int


class _FileDigests(NamedTuple):
    """Identifies the images in some of a file's records."""

    path: str
    indexes: Sequence[int]
    digests: np.ndarray  # uint64


class _Table(NamedTuple):
    """What is needed here of a converted folder's images.parquet."""

    pixel_digests: dict[str, np.ndarray]  # By the path of the shard.
    num_skipped: int

    def digests_of(self, file: RecordFile) -> _FileDigests:
        digests = self.pixel_digests[file.path]
        return _FileDigests(file.path, range(len(digests)), digests)


def inspect(config: Config, *, sample: bool = False) -> Inspection:
    """Reads every record and decodes every image.

    With `sample`, it takes only the splits that a run would use, decodes up to 1,024 images of
    each, and reads no more than about 64 MiB of a split that is large or in a bucket.

    Downloads nothing. What keeps the data from being opened at all is a problem like any other.
    """
    try:
        return inspect_or_raise(config, sample=sample)
    except UserError as error:  # Its message includes the fix.
        return _inspection((), {}, [_problem("error", "unusable", str(error), fix="")])


def inspect_or_raise(config: Config, *, sample: bool = False) -> Inspection:
    """Like `inspect`, but raises a `UserError` if the data cannot be opened at all."""
    catalog = find_catalog(config.data, download=False)
    selections, problems = choose_splits(catalog, config, sample)
    images = {name: _Images(catalog.format, sample) for name in selections}
    findings_by_split = {
        name: _read(catalog, selection, images[name]) for name, selection in selections.items()
    }
    all_findings = list(itertools.chain.from_iterable(findings_by_split.values()))
    format, class_names = labels.resolve_format_and_classes(catalog, all_findings)
    catalog.announce(format, class_names)

    details = {}
    for name, findings in findings_by_split.items():
        counts = selections[name].class_counts
        if all(finding.is_read for finding in findings):
            counts = labels.count_classes(findings, format.label_offset, len(class_names))
        details[name] = _split_details(findings, counts, images[name])
        problems += _file_problems(catalog, findings, format, len(class_names), sample)
        problems += images[name].undecodable_problems()
        problems += _empty_classes(name, counts, class_names)
        if name == (config.train.split or "train"):
            problems += _sorted_by_class(name, findings, counts)

    table, table_problems = _read_table(catalog)
    problems += table_problems
    digests_by_split = {}
    for name, selection in selections.items():
        if table:
            digests_by_split[name] = [table.digests_of(file) for file in selection.files]
        else:
            digests_by_split[name] = images[name].record_digests()
    problems += _identical_images(digests_by_split)
    return _inspection(class_names, details, problems, table.num_skipped if table else None)


def _inspection(
    class_names: Sequence[str],
    details: dict[str, SplitDetails],
    problems: list[Problem],
    num_skipped: int | None = None,
) -> Inspection:
    return Inspection(
        ok=all(problem.severity != "error" for problem in problems),
        classes=list(class_names),
        splits={name: split.count for name, split in details.items()},
        details=details,
        problems=sorted(problems, key=lambda problem: problem.severity),
        num_skipped=num_skipped,
    )


def _problem(severity: str, kind: str, message: str, fix: str) -> Problem:
    return Problem(severity=severity, kind=kind, message=message, fix=fix)


def choose_splits(
    catalog: Catalog, config: Config, sample: bool
) -> tuple[dict[str, Selection], list[Problem]]:
    """The splits that a run would use, and without `sample` the others too."""
    asked = [config.train.split or "train", config.eval.split or "eval"]
    others = [] if sample else [name for name in catalog.split_names() if name != "trainval"]
    selections: dict[str, Selection] = {}
    problems = []
    for name in dict.fromkeys(asked + others):
        selection = catalog.select(name)
        if selection is None:
            is_named = name in (config.train.split, config.eval.split)
            severity = "error" if is_named else "warning"
            missing = catalog.no_such_split(name)
            problems.append(_problem(severity, "split", missing.cause, missing.fix))
        elif all(selection.files != known.files for known in selections.values()):
            unique_name = name if selection.name in selections else selection.name
            selections[unique_name] = selection
    if not selections:
        raise UserError(catalog.no_such_split(asked[0]).message, code="no_such_split")
    return selections, problems


def _read_table(catalog: Catalog) -> tuple[_Table | None, list[Problem]]:
    """Returns the folder's table of images, if it should have one, or the problem with it."""
    written = catalog.manifest
    if written is None or written.digests is None or not written.digests.is_table:
        return None, []
    from input_pipeline import image_table  # It imports pyarrow, which other data does not need.

    stored = image_table.read(catalog.folder, written, ["pixel_digest"])
    if stored is None:
        path = storage.join(catalog.folder, written.digests.name)
        fault = "does not have the checksum that the manifest records"
        if not storage.exists(path):
            fault = "is missing"
        problem = _problem(
            "warning",
            "table",
            f"{path} {fault}. Training does not need it, but `num_seen` and `convert --extend` do.",
            "Restore the file, or repeat the commands that made the folder.",
        )
        return None, [problem]

    digests = image_table.from_hex(stored["pixel_digest"])
    by_path = {}
    num_records = 0
    for shard in written.shards:
        path = storage.join(catalog.folder, shard.name)
        by_path[path] = digests[num_records : num_records + shard.count]
        num_records += shard.count
    return _Table(by_path, num_skipped=len(stored) - num_records), []


def _read(catalog: Catalog, selection: Selection, images: _Images) -> list[Finding]:
    findings = reading.stat_files(selection.files)
    if not images.sample:
        return reading.read(findings, catalog, visitor=images.visitor)
    findings = reading.read_sample(findings, catalog, images.visitor)
    return reading.read(findings, catalog) if reading.is_quick(findings) else findings


class _Images:
    """Decodes one split's images as a scan passes them."""

    def __init__(self, format: RecordFormat, sample: bool) -> None:
        self.format = format
        self.sample = sample
        self.sizes: list[_Size] = []
        # Both are keyed by the file's path, and hold the indexes of records.
        self._undecodable: dict[str, list[int]] = collections.defaultdict(list)
        self._digests: dict[str, dict[int, bytes]] = collections.defaultdict(dict)

    def visitor(self, file: RecordFile) -> Visitor:
        wanted = range(sys.maxsize) if file.part is None else file.part
        if self.sample:
            wanted = wanted[:_SAMPLED_IMAGES_PER_FILE]

        def visit(first_index: int, contents: list[bytes]) -> None:
            for index, content in enumerate(contents, first_index):
                if index not in wanted:
                    continue
                self._digests[file.path][index] = hashlib.sha256(content).digest()[:8]
                size = self._decoded_size(content)
                if size:
                    self.sizes.append(size)
                else:
                    self._undecodable[file.path].append(index)

        return visit

    def record_digests(self) -> list[_FileDigests]:
        """Returns the digests of the visited images' bytes."""
        return [
            _FileDigests(path, list(by_index), np.frombuffer(b"".join(by_index.values()), "u8"))
            for path, by_index in sorted(self._digests.items())
        ]

    def _decoded_size(self, content: bytes) -> _Size | None:
        if self.format.raw_shape:
            height, width, _ = self.format.raw_shape
            return _Size(width, height)
        image = layout.open_image(content)
        if image is None or image.width * image.height > limits.MAX_PIXELS:
            return None
        size = _Size(image.width, image.height)
        try:
            image.draft(None, (1, 1))  # Reads all of a JPEG, with an eighth of the arithmetic.
            image.load()
            if image.format not in ("JPEG", "MPO", "PNG"):  # Pillow takes more BMPs than the graph.
                _decode_in_graph(content)
        except Exception:  # Pillow's decoders raise errors of every kind.
            return None
        return size

    def undecodable_problems(self) -> Iterator[Problem]:
        for path, indexes in sorted(self._undecodable.items()):
            yield _problem(
                "error",
                "undecodable",
                f"{path} has images that do not decode as JPEG, PNG, GIF or BMP of at most "
                f"{limits.MAX_PIXELS:,} pixels, in these records: "
                f"{abbreviate([str(index) for index in indexes])}.",
                "Write the records again; `tputrain convert` mends or skips such images.",
            )


def _split_details(
    findings: Sequence[Finding], counts: tuple[int, ...] | None, images: _Images
) -> SplitDetails:
    count = None
    if all(finding.is_read or finding.file.count is not None for finding in findings):
        count = sum(len(finding.shard.records) for finding in findings)
    return SplitDetails(
        count=count,
        shards=len(findings),
        class_counts=list(counts) if counts else None,
        images_decoded=len(images.sizes),
        widths=_min_median_max([size.width for size in images.sizes]),
        heights=_min_median_max([size.height for size in images.sizes]),
    )


def _min_median_max(values: Sequence[int]) -> list[int] | None:
    if not values:
        return None
    return [min(values), statistics.median_low(values), max(values)]


def _file_problems(
    catalog: Catalog,
    findings: Sequence[Finding],
    format: RecordFormat,
    num_classes: int,
    sample: bool,
) -> Iterator[Problem]:
    for finding in findings:
        file = finding.file
        if finding.damage and catalog.data.skip_damaged:
            yield _problem("warning", "damage", finding.damage, finding.cost(format))
        elif finding.damage:
            yield _problem("error", "damage", finding.damage, reading.RESTORE)
        elif file.crc32c and not sample and buckets.crc32c(file.path) != file.crc32c:
            message = f"{file.path} does not have the checksum that the manifest records."
            yield _problem("error", "checksum", message, "Restore the file, or make it again.")
        bad_label = labels.first_bad_label(finding, format, num_classes)
        if bad_label:
            yield _problem("error", "label", bad_label, labels.bad_label_advice(catalog))


def _empty_classes(
    split: str, counts: tuple[int, ...] | None, class_names: Sequence[str]
) -> Iterator[Problem]:
    if not counts or not any(counts):
        return
    empty = [class_names[class_id] for class_id, count in enumerate(counts) if count == 0]
    if empty:
        yield _problem(
            "warning",
            "empty_class",
            f"The {split} split has no image of {len(empty)} of the classes: {abbreviate(empty)}.",
            "Add images of those classes, or check data.num_classes and data.label_offset.",
        )


def _sorted_by_class(
    split: str, findings: Sequence[Finding], counts: tuple[int, ...] | None
) -> Iterator[Problem]:
    """Compares how often neighbours' labels differ with how often they would after a shuffle."""
    labels_by_file = [_first_labels(finding) for finding in findings]
    num_pairs = sum(max(len(file_labels) - 1, 0) for file_labels in labels_by_file)
    num_changes = sum(np.count_nonzero(np.diff(file_labels)) for file_labels in labels_by_file)
    if counts:
        class_sizes = np.array(counts)
    else:
        _, class_sizes = np.unique(np.concatenate(labels_by_file), return_counts=True)
    class_shares = class_sizes / max(class_sizes.sum(), 1)
    expected = num_pairs * (1 - np.sum(class_shares**2))
    if expected >= _MIN_EXPECTED_LABEL_CHANGES and num_changes < expected / 4:
        yield _problem(
            "warning",
            "sorted",
            f"The {split} split is sorted by class: the label changes {num_changes} times in "
            f"{num_pairs + 1} records, and would about {expected:.0f} times if they were shuffled.",
            "Write the records in random order, or raise data.shuffle_mb to hold the whole split.",
        )


def _first_labels(finding: Finding) -> np.ndarray:
    """Returns the first label of each record that has one."""
    stored_labels, record_indexes = finding.labels()
    _, first_positions = np.unique(record_indexes, return_index=True)
    return stored_labels[first_positions]


def _identical_images(digests_by_split: Mapping[str, list[_FileDigests]]) -> Iterator[Problem]:
    for one, other in itertools.combinations(digests_by_split, 2):
        one_files = digests_by_split[one]
        other_files = digests_by_split[other]
        shared = np.intersect1d(_all_digests(one_files), _all_digests(other_files))
        if len(shared):
            yield _problem(
                "warning",
                "duplicate",
                f"The {one} and {other} splits have {len(shared)} of their images in common, such "
                f"as {_describe_record(one_files, shared[0])} and "
                f"{_describe_record(other_files, shared[0])}.",
                "Keep each image in one split, or the scores will flatter the model.",
            )


def _all_digests(files: Sequence[_FileDigests]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint64), *(file.digests for file in files)])


def _describe_record(files: Sequence[_FileDigests], digest: np.uint64) -> str:
    """Names the first record whose image has this digest."""
    file = next(file for file in files if digest in file.digests)
    position = int(np.argmax(file.digests == digest))
    return f"record {file.indexes[position]} of {file.path}"
