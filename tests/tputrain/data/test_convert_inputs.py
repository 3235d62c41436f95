"""Archives, arrays, CIFAR's pickles and IDX files."""

import gzip
import io
import os
import pickle
import struct
import tarfile
import zipfile

import numpy as np
import pytest

from hparams.errors import UserError
from tests.conftest import raises
from tests.tputrain.data.converting import picture, records
from tputrain.api.requests import Convert
from tputrain.data.convert import archives
from tputrain.data.convert.pipeline import convert

ALL = Convert(split="100")
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
LABELS = np.array([0, 1, 1, 0])
PHOTOS = {name: picture(name) for name in ("set/chat é/1.jpg", "set/dog/1.jpg")}


@pytest.fixture
def run(tmp_path):
    def run(path, options=Convert()):  # noqa: B008
        data = tmp_path / "data"
        try:
            return convert(str(path), str(data), options), records(data)
        except UserError:
            assert not data.exists()
            raise

    return run


def pack(path, members, links=()):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else f"w:{path.suffix[1:]}") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name, kind, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tar.xz"])
def test_archives_convert_and_no_member_lands_anywhere(tmp_path, run, name):
    (tmp_path / "in").mkdir()
    extra = {"__MACOSX/set/dog/._1.jpg": b"x", "../escaped.jpg": picture(0)}
    members = {f"./{member}": content for member, content in PHOTOS.items()} | extra
    summary, stored = run(pack(tmp_path / "in" / name, members), ALL)
    assert summary.classes == ["chat é", "dog"]
    assert {name: record.image for name, record in stored.items()} == PHOTOS
    assert [entry["path"] for entry in summary.skipped] == ["../escaped.jpg"]
    assert sorted(os.listdir(tmp_path)) == ["data", "in"]


def test_links_reach_only_what_is_in_the_archive(tmp_path, run):
    (tmp_path / "private.jpg").write_bytes(picture(0))
    links = [
        ("set/dog/hard.jpg", tarfile.LNKTYPE, "set/dog/1.jpg"),
        ("set/dog/soft.jpg", tarfile.SYMTYPE, "1.jpg"),
        ("set/dog/out.jpg", tarfile.SYMTYPE, str(tmp_path / "private.jpg")),
    ]
    summary, stored = run(pack(tmp_path / "a.tar", PHOTOS, links), ALL)
    assert stored["set/dog/hard.jpg"] == stored["set/dog/soft.jpg"] == stored["set/dog/1.jpg"]
    assert [entry["path"] for entry in summary.skipped] == ["set/dog/out.jpg"]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_a_cut_archive_is_refused_wherever_the_cut_is(tmp_path, run, name):
    path = pack(tmp_path / name, PHOTOS)
    whole = path.read_bytes()
    for size in range(0, min(len(whole), 4097), 256):
        path.write_bytes(whole[:size])
        with raises("damaged_input"):
            run(path, ALL)


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.npz", "train-images-idx3-ubyte.gz"])
def test_expansion_is_limited(tmp_path, run, monkeypatch, name):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1000)
    path, zeros = tmp_path / name, np.zeros((4, 1000, 1000), np.uint8)
    if "idx" in name:
        path.write_bytes(gzip.compress(idx(zeros)))
        (tmp_path / "train-labels-idx1-ubyte").write_bytes(idx(LABELS))
        path = tmp_path
    elif name.endswith("npz"):
        np.savez_compressed(path, x=zeros, y=LABELS)
    else:
        pack(path, {"a/1.jpg": zeros.tobytes()})
    with raises("archive_too_large"):
        run(path, ALL)


@pytest.mark.parametrize(
    "images", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS.astype(np.int64)]
)
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None] * 1.0, np.eye(2)[LABELS]])
@pytest.mark.both_stacks
def test_npz_arrays_keep_their_pixels_labels_and_weights(tmp_path, run, images, labels):
    weights = [0.5, 1, 2, 0]
    np.savez(tmp_path / "a.npz", x=images, y=labels, sample_weight=weights, classes=["p", "q"])
    _, stored = run(tmp_path / "a.npz", ALL)
    for i in range(4):
        record = stored[f"a.npz/x[{i}]"]
        assert (record.classes, record.weight) == (["pq"[LABELS[i]]], weights[i])
        np.testing.assert_array_equal(record.pixels, PIXELS[i])


@pytest.mark.both_stacks
def test_npz_splits_and_names_as_labels(tmp_path, run):
    grey = PIXELS[..., 0]
    arrays = {"x_train": grey[:3], "y_train": ["b", "a", "b"], "valX": grey[3:], "valY": [b"a"]}
    np.savez(tmp_path / "a.npz", **arrays)
    summary, stored = run(tmp_path / "a.npz")
    assert (summary.classes, summary.splits) == (["a", "b"], {"train": 3, "validation": 1})
    np.testing.assert_array_equal(stored["a.npz/valX[0]"].pixels, grey[3])


@pytest.mark.parametrize(
    "arrays, code",
    [
        ({"y": LABELS[:3]}, "length_mismatch"),
        ({"y": LABELS + 0.5}, "bad_array_labels"),
        ({"y": np.array([{}] * 4)}, "damaged_input"),
        ({"x": PIXELS / 127 - 1}, "unknown_pixel_range"),
        ({"x": PIXELS.reshape(4, -1)}, "bad_array_shape"),
        ({"w": [1, 1, np.nan, 1]}, "bad_weight"),
        ({"x": PIXELS * np.nan}, "non_finite_pixels"),
        ({"w": [0, 0, 0, 1e-60]}, "zero_weights"),
        ({"y": list("abab"), "classes": ["a", "c"]}, "unknown_class"),
        ({"x_test": PIXELS}, "ambiguous_arrays"),
        ({"images": PIXELS}, "ambiguous_arrays"),
    ],
)
@pytest.mark.both_stacks
def test_npz_mistakes(tmp_path, run, arrays, code):
    np.savez(tmp_path / "a.npz", **{"x": PIXELS, "y": LABELS} | arrays)
    with raises(code):
        run(tmp_path / "a.npz", ALL)


def test_only_training_weights_count_and_a_class_without_any_is_named(
    tmp_path, run, warned, logged
):
    arrays = {"x": PIXELS, "y": LABELS, "x_test": ~PIXELS, "y_test": LABELS, "w_test": np.ones(4)}
    np.savez(tmp_path / "a.npz", **arrays, w=np.zeros(4))
    with raises("zero_weights"):
        run(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", **arrays, w=LABELS)
    run(tmp_path / "a.npz")
    assert warned == ["zero_weights"]
    assert any(message.endswith(": 0.") for message in logged)


ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(4, -1)


def python2_batch():
    """The opcodes that the published files use, which Python 3 no longer writes."""
    return (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x04M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", ROWS.size)
        + ROWS.tobytes()
        + b"tbU\x06labels](K\x00K\x01K\x01K\x00eu."
    )


def cifar10(tmp_path, **changed):
    batch = {b"data": ~ROWS, b"labels": LABELS}
    members = {f"data_batch_{n}": pickle.dumps(batch, protocol=n) for n in range(1, 6)}
    members["test_batch"] = python2_batch()
    members["batches.meta"] = pickle.dumps({b"label_names": [b"ship", b"frog"]})
    members = {f"cifar-10-batches-py/{k}": v for k, v in (members | changed).items() if v}
    return pack(tmp_path / "cifar.tar.gz", members)


@pytest.mark.both_stacks
def test_cifar10(tmp_path, run):
    summary, stored = run(cifar10(tmp_path))
    assert (summary.classes, summary.splits) == (["ship", "frog"], {"train": 20, "test": 4})
    for name, record in stored.items():
        assert record.classes == [summary.classes[LABELS[int(name[-2])]]]
        expected = PIXELS if record.split == "test" else ~PIXELS
        np.testing.assert_array_equal(record.pixels, expected[int(name[-2])])


def test_cifar_with_code_or_a_missing_batch_is_refused(tmp_path, run):
    with raises("damaged_input") as raised:
        run(cifar10(tmp_path, test_batch=b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran")))
    assert "os.mkdir" in str(raised.value)
    assert not (tmp_path / "ran").exists()
    with raises("incomplete_input") as raised:
        run(cifar10(tmp_path, data_batch_3=None))
    assert "data_batch_3" in str(raised.value)


@pytest.mark.parametrize("coarse, expected", [(False, "oak"), (True, "trees")])
@pytest.mark.both_stacks
def test_cifar100(tmp_path, run, coarse, expected):
    labels = {"fine_labels": [2, 1, 0, 0], "coarse_labels": [1, 0, 0, 0]}
    names = {"fine_label_names": ["bee", "fly", "oak"], "coarse_label_names": ["insects", "trees"]}
    files = {"train": {"data": ~ROWS, **labels}, "test": {"data": ROWS, **labels}, "meta": names}
    members = {name: pickle.dumps(content) for name, content in files.items()}
    _, stored = run(pack(tmp_path / "a.tar", members), Convert(coarse_labels=coarse))
    assert stored["test[0]"].classes == [expected]


def idx(array):
    return (
        struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


@pytest.mark.both_stacks
def test_idx_files_plain_or_gzipped(tmp_path, run):
    grey = PIXELS[:, :, :20, 0]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(grey)))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx(~grey[2:]))
    with raises("incomplete_input") as raised:
        run(tmp_path)
    assert "t10k-labels" in str(raised.value)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(LABELS[2:])[:-1])
    with raises("damaged_input"):
        run(tmp_path)
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(LABELS[2:]))
    summary, stored = run(tmp_path)
    assert summary.splits == {"train": 4, "test": 2}
    assert stored["t10k-images[0]"].classes == ["1"]
    np.testing.assert_array_equal(stored["t10k-images[0]"].pixels, ~grey[2])
