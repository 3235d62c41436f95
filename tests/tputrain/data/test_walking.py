"""A folder's files are listed alike, with workers or without."""

import os

import pytest

from tputrain.data.convert import walking


@pytest.mark.parametrize("task_files", [3, 5, 100])
def test_every_file_comes_once_in_name_order_with_its_size(tmp_path, monkeypatch, task_files):
    names = sorted(f"{folder}/{number}.txt" for folder in "ab" for number in range(5))
    for size, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"x" * size)
    monkeypatch.setattr(walking, "_TASK_FILES", task_files)

    found = list(walking.walk(str(tmp_path), "in/"))
    assert [file.name for file in found] == [f"in/{name}" for name in names]
    for size, (name, file) in enumerate(zip(names, found, strict=True)):
        assert (file.size, file.modified) == (size, os.stat(tmp_path / name).st_mtime_ns)
        assert file.read() == b"x" * size
