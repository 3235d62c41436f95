"""From shards to parsed records, in standard ops, so that remote workers can run it too."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from hparams.errors import graph_tags
from input_pipeline.manifest import GROUP_KEY
from input_pipeline.source import RecordFormat, Shard, Source, Split

Dataset: TypeAlias = tf.data.Dataset

_MOST_RECORDS = 2**31  # In a file that nobody counted.
_NO_LABEL = -(2**62)
_ADVICE = "Run `tputrain inspect` on the data to find every such fault."


class Record(NamedTuple):
    image: tf.Tensor  # An encoded file, or uint8 [height, width, 3] where records hold raw pixels.
    labels: tf.Tensor  # int32 [max_labels], from 0, padded with -1.
    weight: tf.Tensor


def shard_table(shards: Sequence[Shard]) -> dict[str, tf.Tensor]:
    """One row to a shard, for `Dataset.from_tensor_slices` and then `read_shard`."""
    table = {"path": tf.constant([shard.path for shard in shards], tf.string)}
    for name in ("start", "stop", "step"):
        table[name] = tf.constant([getattr(shard.records, name) for shard in shards], tf.int64)
    return table


def read_shard(
    row: dict[str, tf.Tensor],
    format: RecordFormat,
    counted: bool = True,
    blank: tf.Tensor | bool = False,
) -> Dataset:
    """A shard's (path, index in the file, serialized record), unparsed.

    A counted shard yields exactly its number of records, so that positions in the stream never
    shift: a damaged or absent record comes as b"", which `parse` refuses. An uncounted one yields
    what its file has, and raises at damage. If `blank`, the file is not opened, and all are b"".
    """
    path, start, step = row["path"], row["start"], row["step"]
    stop = row["stop"] if counted else tf.constant(_MOST_RECORDS, tf.int64)

    def contents(path: tf.Tensor) -> Dataset:
        in_file = tf.data.TFRecordDataset(path, format.compression)
        if not counted:
            return _naming_damage(in_file, path)
        return _despite_errors(in_file, stop).map(lambda _, record: record)

    # Prefetching reads on after an error, so a missing file must never reach `contents`.
    stored = _if_present(path).take(1 - tf.cast(blank, tf.int64)).flat_map(contents)
    if counted:
        stored = stored.concatenate(Dataset.from_tensors(b"").repeat())
    return Dataset.zip(
        Dataset.from_tensors(path).repeat(),
        Dataset.range(start, stop, step),
        stored.skip(start).shard(step, 0),
    )


def _despite_errors(dataset: Dataset, tries: tf.Tensor | int) -> Dataset:
    """(Number of the try, element) for the tries that succeed.

    TensorFlow's errors do not name the file, so we drop them and raise our own. `ignore_errors`
    alone would try for ever to open a missing file; here each failure uses up a try.
    """
    return Dataset.zip(Dataset.range(tries), dataset).ignore_errors()


def _if_present(path: tf.Tensor) -> Dataset:
    """Yields the path, or raises if the file does not open."""
    first_byte = tf.data.FixedLengthRecordDataset(path, 1, buffer_size=1)
    or_nothing = first_byte.concatenate(Dataset.from_tensors(b""))
    failure = Dataset.from_tensors((tf.constant(-1, tf.int64), b""))

    def check(attempt: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        def message() -> tf.Tensor:
            return _message("missing_shard", path, " is missing, or this machine may not read it. ")

        return _checked(attempt >= 0, path, message)

    return _despite_errors(or_nothing, 1).concatenate(failure).take(1).map(check)


def _naming_damage(in_file: Dataset, path: tf.Tensor) -> Dataset:
    """After a failed try, the end marker's number is ahead of its position."""
    marked = in_file.concatenate(Dataset.from_tensors(b""))

    def check(position: tf.Tensor, read: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        attempt, record = read

        def message() -> tf.Tensor:
            return _message("damaged_shard", _where(path, position), " is damaged. ")

        return _checked(tf.equal(attempt, position), record, message)

    checked = _despite_errors(marked, _MOST_RECORDS).enumerate().map(check)
    return checked.filter(_is_record)


def _is_record(content: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(content, b"")  # In Estimator's graphs, `!=` would compare identities.


def parse(path: tf.Tensor, index: tf.Tensor, record: tf.Tensor, source: Source) -> Record:
    format = source.format
    first, last = format.label_offset, format.label_offset + source.num_classes - 1
    features = tf.io.parse_single_example(record, _features(format))
    image, stored = features[format.image_key], features[format.label_key]

    labels = stored - first
    in_range = tf.reduce_all((stored >= first) & (stored <= last))
    size = tf.strings.length(image)
    has_image = (
        size > 0 if format.raw_shape is None else tf.equal(size, math.prod(format.raw_shape))
    )
    sound = in_range & has_image
    if format.max_labels > 1:
        room = format.max_labels - tf.size(labels)
        sound &= room >= 0
        padding = tf.constant(-1, tf.int64, [format.max_labels])
        labels = tf.concat([labels, padding], 0)[: format.max_labels]

    def fault() -> tf.Tensor:
        listed = tf.strings.reduce_join(tf.strings.as_string(stored), separator=", ")
        of_labels = [" has the label ", listed, f", but labels must be {first} to {last}"]
        if format.max_labels > 1:
            of_labels.append(f", and at most {format.max_labels} to a record")
        where = _where(path, index)
        image_message = tf.where(
            size > 0,
            _message("image_shape_mismatch", where, " has pixels of another shape. "),
            _message("damaged_shard", where, " is damaged or missing. "),
        )
        label_message = tf.where(
            tf.equal(listed, str(_NO_LABEL)),
            _message("bad_label", where, " has no label. "),
            _message("bad_label", where, *of_labels, ". "),
        )
        return tf.where(has_image, label_message, image_message)

    # The image passes through the check, so that nothing can decode it first.
    image = _checked(sound, image, fault)
    with tf.control_dependencies([image]):
        labels = tf.ensure_shape(tf.cast(labels, tf.int32), [format.max_labels])
    return Record(
        image if format.raw_shape is None else _raw_pixels(image, format.raw_shape),
        labels,
        features[format.weight_key] if format.weight_key else tf.constant(1.0),
    )


def file_name(
    path: tf.Tensor, index: tf.Tensor, record: tf.Tensor, format: RecordFormat, split: Split
) -> tf.Tensor:
    """The original file's name, else SHARD:INDEX, without the folder that all the shards share."""
    shared = os.path.commonprefix([shard.path for shard in split.shards])
    shard = tf.strings.substr(path, shared.encode().rfind(b"/") + 1, -1)
    place = tf.strings.join([shard, tf.strings.as_string(index)], ":")
    if format.name_key is None:
        return place
    name = _text(record, format.name_key)
    return tf.where(tf.equal(name, b""), place, name)


def group(record: tf.Tensor) -> tf.Tensor:
    """The record's group, or b"" if it has none."""
    return _text(record, GROUP_KEY)


def _text(record: tf.Tensor, key: str) -> tf.Tensor:
    feature = tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True)
    return tf.strings.reduce_join(tf.io.parse_single_example(record, {key: feature})[key][:1])


def _features(format: RecordFormat) -> dict[str, Any]:
    """Every feature has a default, so that a fault reaches our check, which names the file."""
    if format.max_labels == 1:
        label = tf.io.FixedLenFeature([1], tf.int64, [_NO_LABEL])
    else:
        label = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    features = {
        format.image_key: tf.io.FixedLenFeature([], tf.string, b""),
        format.label_key: label,
    }
    if format.weight_key:
        features[format.weight_key] = tf.io.FixedLenFeature([], tf.float32, 1.0)
    return features


def _raw_pixels(content: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    pixels = tf.reshape(tf.io.decode_raw(content, tf.uint8), shape)
    return tf.tile(pixels, [1, 1, 3]) if shape[2] == 1 else pixels


def _where(path: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.strings.join(["Record ", tf.strings.as_string(index), " of ", path])


def _message(code: str, *parts: tf.Tensor | str) -> tf.Tensor:
    """The text of an assertion, tagged so that `errors.from_graph` makes a UserError of it."""
    opening_tag, closing_tag = graph_tags(code)
    return tf.strings.join([opening_tag, *parts, _ADVICE, closing_tag])


def _checked(condition: tf.Tensor, value: tf.Tensor, message: Callable[[], tf.Tensor]) -> tf.Tensor:
    """`value`, or an error whose text is put together only when it is raised."""

    def fail() -> tf.Tensor:
        with tf.control_dependencies([tf.Assert(False, [message()])]):
            return tf.identity(value)

    return tf.cond(condition, lambda: value, fail)
