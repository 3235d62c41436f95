"""Exports that are published to one folder at once, locally and in a bucket."""

# ruff: noqa: F811
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tpu_utils import storage
from tputrain.serving import versions

FILES = ("saved_model.pb", "variables/variables.index", versions.DESCRIPTION)


@pytest.fixture(params=["local", "gs"])
def place(request, tmp_path):
    """An export folder, and a function that gives its files' contents."""
    if request.param == "local":
        folder = tmp_path / "export"
        return str(folder), lambda: {
            str(path.relative_to(folder)): path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
        }
    server = request.getfixturevalue("gcs")
    return server.url("export"), lambda: {
        name: server.objects[f"export/{name}"] for name in server.names("export")
    }


def publish(tmp_path, folder, author):
    """Returns the files that the new version must have, each of which holds its author's name."""
    for name in FILES:
        storage.write_bytes(str(tmp_path / author / name), author.encode())
    number = os.path.basename(versions.publish(str(tmp_path / author), folder))
    return {f"{number}/{name}": author.encode() for name in FILES}


def test_exports_at_once_each_get_a_complete_version(place, tmp_path, monkeypatch):
    folder, files = place
    numbers, together = versions._version_numbers, threading.Barrier(4)

    def numbers_seen_together(export_dir):
        """Has all look before any writes, unless a lock keeps them apart."""
        found = numbers(export_dir)
        if not os.path.exists(f"{folder}/.exporting"):
            together.wait(60)
        return found

    monkeypatch.setattr(versions, "_version_numbers", numbers_seen_together)
    with ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(lambda author: publish(tmp_path, folder, author), "abcd"))
    assert files() == {name: content for each in expected for name, content in each.items()}
    assert storage.names_in(folder) == ["1", "2", "3", "4"]


def test_a_number_that_was_taken_since_the_listing_is_passed_over(gcs, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "_version_numbers", lambda _: [])
    expected = publish(tmp_path, gcs.url(), "a") | publish(tmp_path, gcs.url(), "b")
    assert len(expected) == 2 * len(FILES) and gcs.objects == expected


def test_a_failed_export_removes_only_its_own_files(place, tmp_path, monkeypatch):
    folder, files = place
    first, copy = publish(tmp_path, folder, "a"), storage.copy

    def copy_until_full(source, target):
        if source.endswith(".pb"):
            raise OSError("The disk is full.")
        copy(source, target)

    monkeypatch.setattr(storage, "copy", copy_until_full)
    with pytest.raises(OSError, match="full"):
        publish(tmp_path, folder, "b")
    assert files() == first


def test_what_a_killed_export_left_is_cleared_and_a_trainers_file_is_not(tmp_path):
    folder = tmp_path / "export"
    (folder / ".partial-0123abcd/variables").mkdir(parents=True)
    (folder / ".exporting").touch()
    (folder / ".partial-0123abcd-metrics.json").touch()
    publish(tmp_path, str(folder), "a")
    assert sorted(os.listdir(folder)) == [".partial-0123abcd-metrics.json", "1"]
