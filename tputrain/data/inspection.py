"""Goes through a data set and lists all that is wrong with it, for `inspect` and `preflight`."""

from __future__ import annotations

import collections
import hashlib
import itertools
import statistics
from collections.abc import Iterator, Sequence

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
from tpu_utils import buckets
from tputrain.api.results import Inspection, Problem, SplitDetails

_SAMPLED_IMAGES = 64  # To a file.
_decode_in_graph = tf.function(decode, [tf.TensorSpec([], tf.string)], autograph=False)


def inspect(config: Config, *, sample: bool = False) -> Inspection:
    """Reads every record and decodes every image.

    With `sample`, it takes only the splits that a run would use, decodes up to 1,024 images of
    each, and reads no more than about 64 MiB of a split that is large or in a bucket.

    Downloads nothing. What keeps the data from being opened at all is a problem like any other.
    """
    try:
        return inspect_or_raise(config, sample=sample)
    except UserError as error:
        cause, _, fix = str(error).partition(". ")
        return _inspection((), {}, [_problem("error", "unusable", cause + "." * bool(fix), fix)])


def inspect_or_raise(config: Config, *, sample: bool = False) -> Inspection:
    """Like `inspect`, but raises a `UserError` if the data cannot be opened at all."""
    catalog = find_catalog(config.data, download=False)
    selections, problems = choose_splits(catalog, config, sample)
    images = {name: _Images(catalog.format, sample) for name in selections}
    found = {name: _read(catalog, selections[name], images[name]) for name in selections}
    format, names = labels.resolve_format_and_classes(
        catalog, [f for findings in found.values() for f in findings]
    )
    catalog.announce(format, names)
    reports = {}
    for name, findings in found.items():
        counts = selections[name].class_counts
        if all(finding.is_read for finding in findings):
            counts = labels.count_classes(findings, format.label_offset, len(names))
        reports[name] = _split_report(findings, counts, images[name])
        problems += _file_problems(catalog, findings, format, len(names), sample)
        problems += images[name].undecodable_problems()
        problems += _empty_classes(name, counts, names)
        if name == (config.train.split or "train"):
            problems += _sorted_by_class(name, findings, counts)
    problems += _identical_images(images)
    return _inspection(names, reports, problems)


def _inspection(
    names: Sequence[str], details: dict[str, SplitDetails], problems: list[Problem]
) -> Inspection:
    return Inspection(
        ok=all(problem.severity != "error" for problem in problems),
        classes=list(names),
        splits={name: split.count for name, split in details.items()},
        details=details,
        problems=sorted(problems, key=lambda problem: problem.severity),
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
        if selection := catalog.select(name):
            if all(selection.files != known.files for known in selections.values()):
                selections[selection.name if selection.name not in selections else name] = selection
        else:
            cause, _, fix = catalog.no_such_split(name).partition(". ")
            is_named = name in (config.train.split, config.eval.split)
            problems.append(_problem("error" if is_named else "warning", "split", f"{cause}.", fix))
    if not selections:
        raise UserError(catalog.no_such_split(asked[0]), code="no_such_split")
    return selections, problems


def _read(catalog: Catalog, selection: Selection, images: _Images) -> list[Finding]:
    findings = reading.stat_files(selection.files)
    if not images.sample:
        return reading.read(findings, catalog, visitor=images.visitor)
    findings = reading.read_sample(findings, catalog, images.visitor)
    return reading.read(findings, catalog) if reading.is_quick(findings) else findings


class _Images:
    """Decodes one split's images as a scan passes them."""

    def __init__(self, format: RecordFormat, sample: bool) -> None:
        self.format, self.sample = format, sample
        self.sizes: list[tuple[int, ...]] = []
        self.undecodable: dict[str, list[int]] = collections.defaultdict(list)
        self.places: dict[bytes, tuple[str, int]] = {}  # By digest.

    def visitor(self, file: RecordFile) -> Visitor:
        part = range(2**62) if file.part is None else file.part
        part = part[:_SAMPLED_IMAGES] if self.sample else part

        def visit(first: int, contents: list[bytes]) -> None:
            for index, content in enumerate(contents, first):
                if index not in part:
                    continue
                self.places.setdefault(hashlib.sha256(content).digest()[:16], (file.path, index))
                if size := self._decoded_size(content):
                    self.sizes.append(size)
                else:
                    self.undecodable[file.path].append(index)

        return visit

    def _decoded_size(self, content: bytes) -> tuple[int, ...] | None:
        if self.format.raw_shape:
            return self.format.raw_shape[1::-1]
        image = layout.open_image(content)
        if image is None or image.width * image.height > limits.MAX_PIXELS:
            return None
        size = image.size
        try:
            image.draft(None, (1, 1))  # Reads all of a JPEG, with an eighth of the arithmetic.
            image.load()
            if image.format not in ("JPEG", "MPO", "PNG"):  # Pillow takes more BMPs than the graph.
                _decode_in_graph(content)
        except Exception:  # Pillow's decoders raise errors of every kind.
            return None
        return size

    def undecodable_problems(self) -> Iterator[Problem]:
        for path, indexes in sorted(self.undecodable.items()):
            yield _problem(
                "error",
                "undecodable",
                f"{path} has images that do not decode as JPEG, PNG, GIF or BMP of at most "
                f"{limits.MAX_PIXELS:,} pixels, in these records: "
                f"{abbreviate([*map(str, indexes)])}.",
                "Write the records again; `tputrain convert` mends or skips such images.",
            )


def _split_report(
    findings: Sequence[Finding], counts: tuple[int, ...] | None, images: _Images
) -> SplitDetails:
    is_known = all(finding.is_read or finding.file.count is not None for finding in findings)
    count = sum(len(finding.shard.records) for finding in findings) if is_known else None
    spans = [[min(s), statistics.median_low(s), max(s)] for s in zip(*images.sizes, strict=True)]
    widths, heights = spans or (None, None)
    return SplitDetails(
        count=count,
        shards=len(findings),
        class_counts=list(counts) if counts else None,
        images_decoded=len(images.sizes),
        widths=widths,
        heights=heights,
    )


def _file_problems(
    catalog: Catalog, findings: Sequence[Finding], format: RecordFormat, classes: int, sample: bool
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
        if fault := labels.first_bad_label(finding, format, classes):
            yield _problem("error", "label", fault, labels.bad_label_advice(catalog))


def _empty_classes(
    split: str, counts: tuple[int, ...] | None, names: Sequence[str]
) -> Iterator[Problem]:
    if counts and any(counts) and (empty := [names[i] for i, n in enumerate(counts) if not n]):
        yield _problem(
            "warning",
            "empty_class",
            f"The {split} split has no image of {len(empty)} of the classes: {abbreviate(empty)}.",
            "Add images of those classes, or check data.num_classes and data.label_offset.",
        )


def _sorted_by_class(
    split: str, findings: Sequence[Finding], counts: tuple[int, ...] | None
) -> Iterator[Problem]:
    """Compares how often neighbours differ with how often they would after a shuffle."""
    runs = [f.labels()[0][np.unique(f.labels()[1], return_index=True)[1]] for f in findings]
    pairs = sum(max(len(run) - 1, 0) for run in runs)
    changes = sum(np.count_nonzero(np.diff(run)) for run in runs)
    sizes = np.array(counts or np.unique(np.concatenate(runs), return_counts=True)[1])
    expected = pairs * (1 - np.sum((sizes / max(sizes.sum(), 1)) ** 2))
    if expected >= 20 and changes < expected / 4:
        yield _problem(
            "warning",
            "sorted",
            f"The {split} split is sorted by class: the label changes {changes} times in "
            f"{pairs + 1} records, and would about {expected:.0f} times if they were shuffled.",
            "Write the records in random order, or raise data.shuffle_mb to hold the whole split.",
        )


def _identical_images(images: dict[str, _Images]) -> Iterator[Problem]:
    for (one, ours), (other, theirs) in itertools.combinations(images.items(), 2):
        if shared := [digest for digest in ours.places if digest in theirs.places]:
            (path, index), (other_path, other_index) = (x.places[shared[0]] for x in (ours, theirs))
            yield _problem(
                "warning",
                "duplicate",
                f"The {one} and {other} splits have {len(shared)} of their images in common, such "
                f"as record {index} of {path} and record {other_index} of {other_path}.",
                "Keep each image in one split, or the scores will flatter the model.",
            )
