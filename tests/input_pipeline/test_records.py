import numpy as np
import pytest
import tensorflow as tf

from input_pipeline import records
from input_pipeline.source import RecordFormat, Shard, Source
from tests import shards
from tests.shards import raises_in_graph

pytestmark = pytest.mark.both_stacks
FORMAT = RecordFormat("image", "label")
CONTENT = [b"record %d" % index for index in range(6)]


def source(**format):
    return Source(RecordFormat("image", "label", **format), ("a", "b", "c"), None, None, 8)


def read(path, indexes, counted=True, format=FORMAT):
    dataset = shards.stream([Shard(str(path), indexes, 0)], format, counted)
    return [(index, record) for _, index, record in dataset.as_numpy_iterator()]


def parse(features, source):
    record = features if isinstance(features, bytes) else shards.example(features)
    arguments = tf.constant("a/shard"), tf.constant(7, tf.int64), tf.constant(record)
    return records.parse(*arguments, source)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_shards_yield_their_own_records(tmp_path, compression):
    path = tmp_path / "a [1]"
    shards.write(path, CONTENT, compression)
    parts = [range(6), range(2, 4), range(1, 6, 3), range(0), range(4, 2)]
    format = RecordFormat("image", "label", compression=compression)
    dataset = shards.stream([Shard(str(path), part, 0) for part in parts], format)
    expected = [(bytes(path), index, CONTENT[index]) for part in parts for index in part]
    assert list(dataset.as_numpy_iterator()) == expected


def test_damaged_and_absent_records_come_empty_and_in_place(tmp_path):
    damages = [
        (3, lambda path, at: shards.flip_bit(path, at[3] + 14)),
        (3, lambda path, at: shards.flip_bit(path, at[3] + 1)),
        (4, lambda path, at: shards.cut(path, at[4])),
        (4, lambda path, at: shards.cut(path, at[4] + 5)),
        (4, lambda path, at: shards.cut(path, at[4] + 15)),
        (0, lambda path, at: shards.cut(path, 0)),
    ]
    files = []
    expected = []
    for number, (num_intact, damage) in enumerate(damages):
        path = tmp_path / str(number)
        damage(path, shards.write(path, CONTENT))
        files.append(Shard(str(path), range(6), 0))
        expected += enumerate(CONTENT[:num_intact] + [b""] * (6 - num_intact))
    assert [row[1:] for row in shards.stream(files, FORMAT).as_numpy_iterator()] == expected


@pytest.mark.parametrize("counted", [True, False])
def test_a_missing_file_is_named(tmp_path, counted):
    with raises_in_graph("missing_shard", f"{tmp_path}/gone"):
        read(tmp_path / "gone", range(2, 6), counted)
    past_the_error = shards.stream([Shard(f"{tmp_path}/gone", range(6), 0)], FORMAT, counted)
    # Prefetching continues after an error. It must end, and yield nothing that `parse` accepts.
    assert not any(record for *_, record in past_the_error.ignore_errors().as_numpy_iterator())


def test_an_uncounted_shard_yields_what_it_has_and_raises_at_damage(tmp_path):
    path = tmp_path / "shard"
    offsets = shards.write(path, CONTENT)
    assert read(path, range(1, 3, 2), counted=False) == list(enumerate(CONTENT))[1::2]
    assert read(path, range(50), counted=False) == list(enumerate(CONTENT))
    shards.flip_bit(path, offsets[4] + 14)
    with raises_in_graph("damaged_shard", f"Record 4 of {path}"):
        read(path, range(1, 3, 2), counted=False)


def test_parse_gives_labels_from_zero_and_weights():
    weighted = source(label_offset=1, weight_key="w")
    image, labels, weight = parse({"image": b"x", "label": 3, "w": 0.5}, weighted)
    assert (image.numpy(), labels.numpy().tolist(), weight.numpy()) == (b"x", [2], 0.5)
    assert labels.dtype == tf.int32
    assert parse({"image": b"x", "label": 1}, weighted).weight == 1
    several = source(label_offset=1, max_labels=3)
    assert parse({"image": b"x", "label": [3, 1]}, several).labels.numpy().tolist() == [2, 0, -1]
    assert parse({"image": b"x"}, several).labels.numpy().tolist() == [-1, -1, -1]


@pytest.mark.parametrize("channels", [1, 3])
def test_raw_pixels_become_rgb(channels):
    pixels = np.arange(8 * channels, dtype=np.uint8).reshape(2, 4, channels)
    record = parse({"image": pixels.tobytes(), "label": 0}, source(raw_shape=pixels.shape))
    np.testing.assert_array_equal(record.image, np.broadcast_to(pixels, (2, 4, 3)))


@pytest.mark.parametrize(
    ("features", "format", "code", "detail"),
    [
        (b"", {}, "damaged_shard", ""),
        (b"", {"max_labels": 2}, "damaged_shard", ""),
        ({"image": b"x", "label": 3}, {}, "bad_label", "0 to 2"),
        ({"image": b"x", "label": 0}, {"label_offset": 1}, "bad_label", "1 to 3"),
        ({"image": b"x", "label": 2**32}, {}, "bad_label", "4294967296"),
        ({"image": b"x"}, {}, "bad_label", "no label"),
        ({"image": b"x", "label": [1, -1]}, {"max_labels": 2}, "bad_label", "1, -1"),
        ({"image": b"x", "label": [0, 1, 2]}, {"max_labels": 2}, "bad_label", "at most 2"),
        ({"image": b"x", "label": 0}, {"raw_shape": (2, 2, 3)}, "image_shape_mismatch", ""),
    ],
)
def test_parse_names_the_shard_and_the_record(features, format, code, detail):
    with raises_in_graph(code, "Record 7 of a/shard", detail):
        parse(features, source(**format))


def test_the_pipeline_runs_from_a_serialized_graph(tmp_path):
    shards.write(tmp_path / "shard", shards.rows([2, 0, 5]))
    with tf.Graph().as_default() as graph:
        dataset = shards.stream([Shard(str(tmp_path / "shard"), range(3), 0)], FORMAT)
        dataset = dataset.map(lambda *row: records.parse(*row, source()).labels)
        assert dataset.element_spec.shape == [1]
        name = tf.compat.v1.data.make_one_shot_iterator(dataset).get_next().name
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(graph.as_graph_def(), name="")
        assert [session.run(name)[0] for _ in range(2)] == [2, 0]
        with raises_in_graph("bad_label", f"Record 2 of {tmp_path}/shard", "label 5"):
            session.run(name)
