"""Local files. test_buckets.py has the remote ones."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT, raises
from tpu_utils import storage

EVERY_CALL = """
import os, sys
from tpu_utils import access, buckets, claim, storage
from tputrain.data import files

top = sys.argv[1]
access.check(top, write=True)
with claim.claimed(top):
    storage.write_json(f"{top}/a[1]/b/one", [1])
    storage.copy(f"{top}/a[1]/b/one", f"{top}/a[1]/two")
    assert storage.read_json(f"{top}/a[1]/two") == [1]
    assert storage.names_in(f"{top}/a[1]") == ["b", "two"] and storage.names_in(f"{top}/no") == []
    assert storage.size(f"{top}/a[1]/two") == 8
    assert [file.read() for file in files.walk(top)] == [b"[\\n  1\\n]\\n"] * 2
    storage.write_bytes(f"{top}/.partial-x", b"123456789")
    assert buckets.crc32c(f"{top}/.partial-x") == "4waSgw=="  # CRC-32C's check value, E3069283.
    storage.remove_partial_files(top)
    storage.remove(f"{top}/a[1]")
assert os.listdir(top) == []
assert "tensorflow" not in sys.modules
"""


def test_local_calls_load_no_tensorflow(tmp_path):
    subprocess.run([sys.executable, "-c", EVERY_CALL, tmp_path], cwd=ROOT, check=True)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyError), storage.atomic(str(tmp_path / "file")) as partial:
        storage.write_bytes(partial, b"new")
        raise KeyError
    with pytest.raises(NotADirectoryError):
        storage.write_bytes(str(tmp_path / "file/below"), b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_removing_a_link_spares_its_folder(tmp_path):
    storage.write_bytes(str(tmp_path / "folder/file"), b"")
    (tmp_path / "link").symlink_to(tmp_path / "folder")
    storage.remove(str(tmp_path / "link"))
    assert os.listdir(tmp_path) == ["folder"] and os.listdir(tmp_path / "folder") == ["file"]


def test_nothing_is_written_where_tensorflow_could_not_read_it(tmp_path):
    with raises("not_utf8"):
        storage.write_bytes(str(tmp_path / os.fsdecode(b"caf\xe9/file")), b"")
    assert os.listdir(tmp_path) == []
